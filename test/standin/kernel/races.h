// Hands the accesses that g++'s -fsanitize=thread reports to simt/races.cc.
#pragma once

#include "simt/kernel.h"

namespace standin::simt {

#ifdef __SANITIZE_THREAD__

__attribute__((noinline, no_sanitize("thread"))) inline void accessed(const void* p, size_t bytes, bool writes) {
  note_access(p, bytes, writes, __builtin_return_address(0));
}

#define STANDIN_HOOK(name, parameters, bytes, writes)                       \
  extern "C" __attribute__((no_sanitize("thread"))) void name parameters { \
    note_access(p, bytes, writes, __builtin_return_address(0));             \
  }
#define STANDIN_HOOKS(bytes)                                 \
  STANDIN_HOOK(__tsan_read##bytes, (void* p), bytes, false) \
  STANDIN_HOOK(__tsan_write##bytes, (void* p), bytes, true)

STANDIN_HOOKS(1)
STANDIN_HOOKS(2)
STANDIN_HOOKS(4)
STANDIN_HOOKS(8)
STANDIN_HOOKS(16)
STANDIN_HOOK(__tsan_read_range, (void* p, long bytes), bytes, false)
STANDIN_HOOK(__tsan_write_range, (void* p, long bytes), bytes, true)
extern "C" void __tsan_init() {}

#else

inline void accessed(const void*, size_t, bool) {}

#endif

}  // namespace standin::simt
