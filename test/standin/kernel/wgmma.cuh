// The twin of the kernels' wgmma.cuh.
#pragma once

#include "simt/wgmma.h"

namespace standin::simt::intrinsics {

using simt::shared_address;

constexpr bool kHasWgmma = true;

inline void fence_for_wgmma() { wgmma::fence_proxy(); }
inline void wgmma_begin(Site site = __builtin_LINE()) { wgmma::fence(site); }
inline void wgmma_commit(Site site = __builtin_LINE()) { wgmma::commit(site); }

template <int N>
void wgmma_wait(Site site = __builtin_LINE()) {
  wgmma::wait(N, site);
}

template <class T, int N>
void hold_registers(T (&)[N]) {}

template <bool kBrain>
void wgmma_256(float (&d)[128], uint64_t a, uint64_t b, Site site = __builtin_LINE()) {
  wgmma::multiply({kBrain ? wgmma::Type::kBF16 : wgmma::Type::kF16, 256, d, nullptr, a, b, true, false}, site);
}

inline void wgmma_128_e4m3(float (&d)[64], uint64_t a, uint64_t b, bool adds, Site site = __builtin_LINE()) {
  wgmma::multiply({wgmma::Type::kE4M3, 128, d, nullptr, a, b, adds, false}, site);
}

template <bool kTransposed>
void wgmma_128_f16(float (&d)[64], const uint32_t (&a)[4], uint64_t b, bool adds, Site site = __builtin_LINE()) {
  wgmma::multiply({wgmma::Type::kF16, 128, d, a, 0, b, adds, kTransposed}, site);
}

}  // namespace standin::simt::intrinsics
