#include "simt/shared.h"

#include <sys/mman.h>

#include <cstring>
#include <vector>

#include "common/gpus.h"
#include "simt/wgmma.h"

namespace standin::simt {
namespace {

constexpr size_t kCopyBytes = 16;
constexpr uint32_t kDynamicAddress = 1024 + 128;

struct Copy {
  void* to;
  size_t group;
  unsigned char bytes[kCopyBytes];
};

struct Copies {
  std::vector<Copy> pending;
  size_t groups = 0;
};

Copies* const copies = new Copies[kMaxThreads];
Range fixed, dynamic;

// Dynamic shared memory ends at a guard page.
unsigned char* dynamic_end() {
  constexpr size_t kRoom = 256 << 10;
  static unsigned char* const end = [] {
    auto* low = static_cast<unsigned char*>(mmap(nullptr, 3 * kRoom, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    if (low == MAP_FAILED || mprotect(low + kRoom, kRoom, PROT_READ | PROT_WRITE)) die("mmap", "no room");
    return low + 2 * kRoom;
  }();
  return end;
}

bool holds(Range range, const void* pointer, size_t bytes) {
  auto* start = static_cast<const unsigned char*>(pointer);
  return start >= range.start && start + bytes <= range.start + range.bytes;
}

}  // namespace

void set_shared(Range static_shared, size_t dynamic_bytes) {
  fixed = static_shared;
  dynamic = {dynamic_end() - (dynamic_bytes + 15) / 16 * 16, dynamic_bytes};
}

void poison_shared() {
  memset(fixed.start, kPoison, fixed.bytes);
  memset(dynamic.start, kPoison, dynamic_end() - dynamic.start);
}

unsigned char* dynamic_shared() { return dynamic.start; }

uint32_t shared_address(const void* pointer) { return kDynamicAddress + (static_cast<const unsigned char*>(pointer) - dynamic.start); }

unsigned char* shared_at(uint32_t address) { return dynamic.start - kDynamicAddress + address; }

bool is_shared(const void* pointer, size_t bytes) {
  return holds(dynamic, pointer, bytes) || holds(fixed, pointer, bytes);
}

void forget_copies() { copies[thread_number()].pending.clear(); }

// The copy may land at any time until its wait, so until then the old bytes are lost too.
void start_copy(void* to, const void* from) {
  Copy copy = {to, copies[thread_number()].groups, {}};
  if (from) memcpy(copy.bytes, from, kCopyBytes);
  memset(to, kPoison, kCopyBytes);
  copies[thread_number()].pending.push_back(copy);
}

void commit_copies() { copies[thread_number()].groups++; }

// A wait covers committed groups only.
void finish_copies(size_t groups_left, void (*landed)(void* to)) {
  auto& [pending, groups] = copies[thread_number()];
  auto copy = pending.begin();
  for (; copy != pending.end() && copy->group + groups_left < groups; ++copy) {
    memcpy(copy->to, copy->bytes, kCopyBytes);
    landed(copy->to);
    wgmma::note_copy_landed();
  }
  pending.erase(pending.begin(), copy);
}

}  // namespace standin::simt
