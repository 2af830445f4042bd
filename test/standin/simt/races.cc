#include "simt/races.h"

#include <dlfcn.h>

#include <array>
#include <unordered_map>

#include "driver/fault.h"
#include "driver/memory.h"
#include "simt/kernel.h"

namespace standin::simt {
namespace {

constexpr size_t kPage = 1024;

// Time advances at each block, barrier and __syncwarp of a launch. 0 is never.
uint32_t now, block_began, barrier_passed, warp_synced[kMaxThreads / 32];
bool fenced;

struct Access {
  uint32_t time = 0;
  int32_t code = 0;  // from code_base
  uint16_t thread = 0;
};

// Of the reads since the last write, a later write is least likely to be ordered with these: the
// first, the last, and the last by a thread or a warp other than the last's.
struct History {
  Access write, first_read, last_read, other_read;
};

auto& pages = *new std::unordered_map<uintptr_t, std::array<History, kPage>>;
uintptr_t cached_page;
History* cached;
const char* code_base;

History& history_of(uintptr_t address) {
  if (address / kPage != cached_page) cached = pages[cached_page = address / kPage].data();
  return cached[address % kPage];
}

bool ordered(const Access& before, const Access& mine, bool shared) {
  if (!before.time) return true;
  if (before.time < block_began) return shared || fenced;
  return before.time < barrier_passed || before.thread == mine.thread ||
         (before.thread / 32 == mine.thread / 32 && before.time < warp_synced[mine.thread / 32]);
}

[[noreturn]] void race(const Access& before, bool wrote, const Access& mine, bool writes, bool shared) {
  Dl_info library = {};
  dladdr(code_base, &library);
  auto offset = [&](const Access& a) { return code_base + a.code - 1 - static_cast<const char*>(library.dli_fbase); };
  raise_fault(CUDA_ERROR_LAUNCH_FAILED,
              format("race in %s memory: a %s after a %s by thread %d%s; for their lines: addr2line -i -e %s %#lx %#lx",
                     shared ? "shared" : "global", writes ? "write" : "read", wrote ? "write" : "read", before.thread,
                     before.time < block_began ? " of another block" : "", library.dli_fname, offset(mine),
                     offset(before)));
}

void note_read(History& h, const Access& mine) {
  if (!h.first_read.time) h.first_read = mine;
  bool other_warp_kept = h.other_read.time >= barrier_passed && h.other_read.thread / 32 != mine.thread / 32;
  if (h.last_read.thread != mine.thread && !other_warp_kept) h.other_read = h.last_read;
  h.last_read = mine;
}

}  // namespace

void races::begin_grid() {
  if (!pages.empty()) pages = {};
  cached_page = now = 0;
  fenced = false;
}

void races::begin_block() { block_began = ++now; }
void races::pass_barrier() { barrier_passed = ++now; }

void note_warp_sync() { warp_synced[thread_number() / 32] = ++now; }
void note_fence() { fenced = true; }

void note_access(const void* pointer, size_t bytes, bool writes, const void* code) {
  bool shared = !is_backing_address(pointer);
  if (shared && !is_shared(pointer, 1)) return;
  if (!code_base) code_base = static_cast<const char*>(code);
  Access mine = {now, static_cast<int32_t>(static_cast<const char*>(code) - code_base),
                 static_cast<uint16_t>(thread_number())};
  for (size_t i = 0; i < bytes; i++) {
    History& h = history_of(reinterpret_cast<uintptr_t>(pointer) + i);
    if (!ordered(h.write, mine, shared)) race(h.write, true, mine, writes, shared);
    if (!writes) {
      note_read(h, mine);
      continue;
    }
    for (const Access& read : {h.first_read, h.last_read, h.other_read}) {
      if (!ordered(read, mine, shared)) race(read, false, mine, true, shared);
    }
    h = {mine, {}, {}, {}};
  }
}

}  // namespace standin::simt
