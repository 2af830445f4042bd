// Atomics, fences and cache hints. Threads switch only where they wait, so plain accesses will do.
#pragma once

#include <type_traits>

#include "kernel/races.h"

#define STANDIN_ATOMIC __attribute__((no_sanitize("thread")))

namespace standin::simt {

// Same<T> takes no part in deducing T, so that an operand converts as it does for CUDA's overloads.
template <class T>
using Same = std::enable_if_t<true, T>;

template <class T>
STANDIN_ATOMIC T replace(T* address, Same<T> value) {
  accessed(address, sizeof(T), false);  // as reads do, atomics race with plain writes and not with each other
  T old = *address;
  *address = value;
  return old;
}

namespace intrinsics {

template <class T> STANDIN_ATOMIC T atomicExch(T* p, Same<T> x) { return replace(p, x); }
template <class T> STANDIN_ATOMIC T atomicAdd(T* p, Same<T> x) { return replace(p, *p + x); }
template <class T> STANDIN_ATOMIC T atomicSub(T* p, Same<T> x) { return replace(p, *p - x); }
template <class T> STANDIN_ATOMIC T atomicMin(T* p, Same<T> x) { return replace(p, x < *p ? x : *p); }
template <class T> STANDIN_ATOMIC T atomicMax(T* p, Same<T> x) { return replace(p, x > *p ? x : *p); }
template <class T> STANDIN_ATOMIC T atomicAnd(T* p, Same<T> x) { return replace(p, *p & x); }
template <class T> STANDIN_ATOMIC T atomicOr(T* p, Same<T> x) { return replace(p, *p | x); }
template <class T> STANDIN_ATOMIC T atomicXor(T* p, Same<T> x) { return replace(p, *p ^ x); }
template <class T> STANDIN_ATOMIC T atomicCAS(T* p, Same<T> expected, Same<T> x) { return replace(p, *p == expected ? x : *p); }
inline STANDIN_ATOMIC unsigned atomicInc(unsigned* p, unsigned last) { return replace(p, *p >= last ? 0 : *p + 1); }
inline STANDIN_ATOMIC unsigned atomicDec(unsigned* p, unsigned last) { return replace(p, *p == 0 || *p > last ? last : *p - 1); }

template <class T> T __ldg(const T* p) { return *p; }
template <class T> T __ldcg(const T* p) { return *p; }
template <class T> T __ldcs(const T* p) { return *p; }
template <class T> T __ldcv(const T* p) { return *p; }
template <class T> void __stcg(T* p, Same<T> x) { *p = x; }
template <class T> void __stcs(T* p, Same<T> x) { *p = x; }

inline void __threadfence() { note_fence(); }
inline void __threadfence_block() {}
inline void __threadfence_system() { note_fence(); }

}  // namespace intrinsics
}  // namespace standin::simt
