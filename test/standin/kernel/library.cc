// libstandin-kernels.so: the product's kernels, compiled for the CPU. The build lists their names.
#include <link.h>

#include <utility>

#include "kernel/language.h"

// Their own compiler's warnings are the ones that bind them.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#pragma GCC diagnostic ignored "-Wunused-but-set-parameter"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wsign-compare"
#pragma GCC diagnostic ignored "-Wparentheses"
#pragma GCC diagnostic ignored "-Wclass-memaccess"
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
#include <kernels.cu>
#pragma GCC diagnostic pop

namespace standin::simt {
namespace {

thread_local unsigned char anchor;

int find_block(dl_phdr_info* library, size_t, void* found) {
  auto* start = static_cast<unsigned char*>(library->dlpi_tls_data);
  for (int i = 0; start && i < library->dlpi_phnum; i++) {
    const auto& segment = library->dlpi_phdr[i];
    if (segment.p_type == PT_TLS && &anchor >= start && &anchor < start + segment.p_memsz) {
      *static_cast<Range*>(found) = {start, segment.p_memsz};
    }
  }
  return 0;
}

STANDIN_UNCHECKED Range static_shared() {
  static Range range = {&anchor, 0};  // the first use makes the block
  if (!range.bytes) dl_iterate_phdr(find_block, &range);
  return range;
}

template <auto kFunction>
struct Entry;

template <class... Args, void (*kFunction)(Args...)>
struct Entry<kFunction> {
  static_assert(((std::is_scalar_v<Args> && sizeof(Args) <= 8) && ...), "kernels take scalars and pointers only");

  template <size_t... kIndex>
  static void call(const uint64_t* arguments [[maybe_unused]], std::index_sequence<kIndex...>) {
    kFunction(*reinterpret_cast<const Args*>(&arguments[kIndex])...);
  }
  static void call(const uint64_t* arguments) { call(arguments, std::index_sequence_for<Args...>{}); }

  static constexpr Parameter parameters[] = {{sizeof(Args), std::is_pointer_v<Args>}..., {}};
  static constexpr Kernel kernel = {call, static_shared, parameters, sizeof...(Args)};
};

struct Source {
  const char* file;
  uint32_t line, column;
};

}  // namespace

#define STANDIN_KERNEL(name) \
  extern "C" __attribute__((visibility("default"))) const Kernel standin_kernel_##name = Entry<::name>::kernel;
#include "kernels.inc"

// g++ calls these from the checks that -fsanitize=alignment,bounds puts into the kernels.
extern "C" void __ubsan_handle_type_mismatch_v1_abort(void* source, void*) {
  auto* at = static_cast<Source*>(source);
  fail(Fault::kMisaligned, "misaligned access at %s:%u", at->file, at->line);
}

extern "C" void __ubsan_handle_out_of_bounds_abort(void* source, void*) {
  auto* at = static_cast<Source*>(source);
  fail(Fault::kAddress, "array index out of bounds at %s:%u", at->file, at->line);
}

}  // namespace standin::simt
