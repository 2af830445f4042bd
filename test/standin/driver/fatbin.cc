// NVIDIA does not document these layouts. They are what nvcc 12.9 writes and `cuobjdump -elf` prints.
#include "driver/fatbin.h"

#include <cuda.h>
#include <elf.h>

#include <cstring>
#include <string_view>

#include "common/gpus.h"

namespace standin {
namespace {

struct Header {
  uint32_t magic;
  uint16_t version, header_bytes;
  uint64_t body_bytes;
};

struct Entry {
  uint16_t kind, version;
  uint32_t header_bytes;
  uint64_t body_bytes;
  uint32_t compressed_bytes, unknown, code_version, arch;
};

constexpr uint32_t kMagic = 0xba55ed50;
constexpr uint16_t kCubin = 2;
enum Attribute : uint8_t { kMaxThreadsAttribute = 0x05, kArgumentAttribute = 0x17, kRegistersAttribute = 0x2f };

std::string_view slice(std::string_view bytes, size_t at, size_t count) {
  REQUIRE(at <= bytes.size() && count <= bytes.size() - at, CUDA_ERROR_INVALID_IMAGE, "the fatbin is damaged");
  return bytes.substr(at, count);
}

template <class T>
T read(std::string_view bytes, size_t at) {
  T value;
  memcpy(&value, slice(bytes, at, sizeof value).data(), sizeof value);
  return value;
}

std::string text_at(std::string_view table, size_t at) {
  return std::string(slice(table, at, table.find('\0', at) - at));
}

std::string_view find_cubin(const char* image) {
  REQUIRE(read<uint32_t>({image, 4}, 0) == kMagic, CUDA_ERROR_INVALID_IMAGE, "the image is not a fatbin");
  auto header = read<Header>({image, sizeof(Header)}, 0);
  std::string_view body(image + header.header_bytes, header.body_bytes);
  for (size_t at = 0; at < body.size();) {
    auto entry = read<Entry>(body, at);
    REQUIRE(entry.header_bytes >= sizeof entry, CUDA_ERROR_INVALID_IMAGE, "the fatbin is damaged");
    std::string_view code = slice(body, at + entry.header_bytes, entry.body_bytes);
    if (entry.kind == kCubin && entry.arch == 90) {
      if (entry.compressed_bytes) die("cuModuleLoadData", "compressed sm_90 code is not implemented");
      return code;
    }
    at += entry.header_bytes + entry.body_bytes;
  }
  throw Refusal{CUDA_ERROR_NO_BINARY_FOR_GPU, "the fatbin has no sm_90 code"};
}

// A .nv.info section is records of format, attribute and 16 bits; in format 4 those count further bytes.
template <class Visit>
void each_attribute(std::string_view info, Visit visit) {
  for (size_t at = 0; at < info.size();) {
    size_t bytes = read<uint8_t>(info, at) == 4 ? read<uint16_t>(info, at + 2) : 0;
    visit(read<uint8_t>(info, at + 1), slice(info, at + 4, bytes));
    at += 4 + bytes;
  }
}

void read_info(std::string_view info, KernelFacts& facts) {
  each_attribute(info, [&](uint8_t attribute, std::string_view value) {
    if (attribute == kMaxThreadsAttribute) facts.max_threads = read<int>(value, 0);
    if (attribute != kArgumentAttribute) return;
    size_t ordinal = read<uint16_t>(value, 4);
    if (facts.argument_bytes.size() <= ordinal) facts.argument_bytes.resize(ordinal + 1);
    facts.argument_bytes[ordinal] = read<uint32_t>(value, 8) >> 18;
  });
}

}  // namespace

std::map<std::string, KernelFacts> read_fatbin(const void* image) {
  std::string_view elf = find_cubin(static_cast<const char*>(image));
  auto header = read<Elf64_Ehdr>(elf, 0);
  REQUIRE(!memcmp(header.e_ident, ELFMAG, SELFMAG), CUDA_ERROR_INVALID_IMAGE, "the fatbin is damaged");
  auto nth = [&](size_t i) { return read<Elf64_Shdr>(elf, header.e_shoff + i * header.e_shentsize); };
  auto content = [&](const Elf64_Shdr& s) { return slice(elf, s.sh_offset, s.sh_size); };
  std::map<std::string, Elf64_Shdr> sections;
  for (size_t i = 0; i < header.e_shnum; i++) sections[text_at(content(nth(header.e_shstrndx)), nth(i).sh_name)] = nth(i);

  std::map<std::string, KernelFacts> kernels;
  each_attribute(content(sections[".nv.info"]), [&](uint8_t attribute, std::string_view value) {
    if (attribute != kRegistersAttribute) return;
    auto symbol = read<Elf64_Sym>(content(sections[".symtab"]), read<uint32_t>(value, 0) * sizeof(Elf64_Sym));
    std::string name = text_at(content(sections[".strtab"]), symbol.st_name);
    KernelFacts& facts = kernels[name];
    facts.registers = read<int>(value, 4);
    facts.static_shared = std::max<int>(0, sections[".nv.shared." + name].sh_size - kSharedReserved);
    read_info(content(sections[".nv.info." + name]), facts);
  });
  return kernels;
}

}  // namespace standin
