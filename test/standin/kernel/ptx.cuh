// The twin of the kernels' ptx.cuh, written from the PTX ISA manual.
#pragma once

#include <immintrin.h>

#include <cstring>

#include "kernel/races.h"
#include "kernel/wgmma.cuh"

namespace standin::simt {

inline void require_aligned(const void* pointer, const char* what, Site site) {
  if (reinterpret_cast<uintptr_t>(pointer) % 16) fail(Fault::kMisaligned, "misaligned %s at line %d", what, site);
}

inline void require_shared(const void* pointer, const char* what, Site site) {
  require_aligned(pointer, what, site);
  if (!is_shared(pointer, 16)) fail(Fault::kAddress, "%s at line %d is outside shared memory", what, site);
}

struct MatrixLoad {
  uint32_t* registers;
  const uint16_t* row;
};

// "ldmatrix": lanes 8m to 8m+7 give the rows of 8x8 matrix m. Register m of lane l receives
// elements 2(l%4) and 2(l%4)+1 of its row l/4, or with .trans of its column l/4.
template <bool kTransposed>
STANDIN_UNCHECKED inline void apply_ldmatrix(void* const* lanes, uint32_t) {
  uint16_t matrices[4][8][8];
  for (int l = 0; l < 32; l++) memcpy(matrices[l / 8][l % 8], static_cast<MatrixLoad*>(lanes[l])->row, 16);
  for (int l = 0; l < 32; l++) {
    for (int m = 0; m < 4; m++) {
      int line = l / 4, i = l % 4 * 2;
      uint32_t low = kTransposed ? matrices[m][i][line] : matrices[m][line][i];
      uint32_t high = kTransposed ? matrices[m][i + 1][line] : matrices[m][line][i + 1];
      static_cast<MatrixLoad*>(lanes[l])->registers[m] = low | high << 16;
    }
  }
}

struct Fragments {
  float* d;
  uint32_t a[4], b[2];
};

template <bool kBrain>
STANDIN_UNCHECKED inline __m256 widen_eight(__m128i halves) {
  return kBrain ? _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16)) : _mm256_cvtph_ps(halves);
}

// "Matrix Fragments for mma.m16n8k16 with floating point type", where group = lane/4 and
// t = lane%4, and element i is the low (even i) or high half of register i/2:
//
//   a[i]  row group, +8 for i in 2,3,6,7;  column 2t + (i&1), +8 for i >= 4
//   b[i]  row 2t + (i&1), +8 for i >= 2;   column group
//   d[i]  row group, +8 for i >= 2;        column 2t + (i&1)
template <bool kBrain>
STANDIN_UNCHECKED inline void apply_mma(void* const* lanes, uint32_t) {
  float a[16][16], b[16][8], d[16][8];
  for (int l = 0; l < 32; l++) {
    const Fragments& f = *static_cast<Fragments*>(lanes[l]);
    int group = l / 4, t = l % 4;
    __m256 of_a = widen_eight<kBrain>(_mm_loadu_si128(reinterpret_cast<const __m128i*>(f.a)));
    __m256 of_b = widen_eight<kBrain>(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(f.b)));
    for (int i = 0; i < 8; i++) a[group + (i & 2 ? 8 : 0)][2 * t + (i & 1) + (i >= 4 ? 8 : 0)] = of_a[i];
    for (int i = 0; i < 4; i++) b[2 * t + (i & 1) + (i >= 2 ? 8 : 0)][group] = of_b[i];
    for (int i = 0; i < 4; i++) d[group + (i >= 2 ? 8 : 0)][2 * t + (i & 1)] = f.d[i];
  }
  for (int k = 0; k < 16; k++) {
    for (int row = 0; row < 16; row++) {
      _mm256_storeu_ps(d[row], _mm256_fmadd_ps(_mm256_set1_ps(a[row][k]), _mm256_loadu_ps(b[k]), _mm256_loadu_ps(d[row])));
    }
  }
  for (int l = 0; l < 32; l++) {
    for (int i = 0; i < 4; i++) static_cast<Fragments*>(lanes[l])->d[i] = d[l / 4 + (i >= 2 ? 8 : 0)][l % 4 * 2 + (i & 1)];
  }
}

// "cvt.rn" to .f16x2 or .bf16x2, of the two lowest floats.
template <bool kBrain>
STANDIN_UNCHECKED inline uint32_t narrow_pair(__m128 floats) {
  if (!kBrain) return _mm_cvtsi128_si32(_mm_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
  uint32_t pair = 0;
  for (int i = 0; i < 2; i++) {
    uint32_t bits = reinterpret_cast<__v4su>(floats)[i];
    pair |= (floats[i] != floats[i] ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16) << 16 * i;
  }
  return pair;
}

// "Half Precision Floating Point Instructions: fma", which supports subnormal numbers. This rounds to float32 on the way.
template <bool kBrain>
STANDIN_UNCHECKED inline uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  __m256 result = _mm256_fmadd_ps(widen_eight<kBrain>(_mm_cvtsi32_si128(a)), widen_eight<kBrain>(_mm_cvtsi32_si128(b)),
                                  widen_eight<kBrain>(_mm_cvtsi32_si128(c)));
  return narrow_pair<kBrain>(_mm256_castps256_ps128(result));
}

constexpr WarpOp kLdmatrix = {"ldmatrix", true, apply_ldmatrix<false>};
constexpr WarpOp kLdmatrixTrans = {"ldmatrix.trans", true, apply_ldmatrix<true>};
constexpr WarpOp kMma = {"mma.f16", true, apply_mma<false>};
constexpr WarpOp kMmaBrain = {"mma.bf16", true, apply_mma<true>};

inline void load_matrices(const WarpOp& op, uint32_t* registers, const void* row, Site site) {
  require_shared(row, "ldmatrix row", site);
  accessed(row, 16, false);
  MatrixLoad mine = {registers, static_cast<const uint16_t*>(row)};
  converge(op, ~0u, site, &mine);
}

namespace intrinsics {

using simt::await_previous;
using simt::dynamic_shared;

inline void let_next_start() {}

inline void load_once(uint32_t (&r)[4], const void* gmem, Site site = __builtin_LINE()) {
  require_aligned(gmem, "load", site);
  accessed(gmem, 16, false);
  memcpy(r, gmem, 16);
}

inline float quick_exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }

inline uint32_t and_or(uint32_t a, uint32_t mask, uint32_t bits) { return (a & mask) | bits; }

inline uint32_t pair_f16(float low, float high) { return narrow_pair<false>(_mm_setr_ps(low, high, 0, 0)); }
inline uint32_t pair_bf16(float low, float high) { return narrow_pair<true>(_mm_setr_ps(low, high, 0, 0)); }
inline uint32_t fma_f16x2(uint32_t a, uint32_t b, uint32_t c) { return fma_pairs<false>(a, b, c); }
inline uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) { return fma_pairs<true>(a, b, c); }

inline void cp_async_16(void* smem, const void* gmem, bool valid, Site site = __builtin_LINE()) {
  require_shared(smem, "cp.async destination", site);
  if (valid) require_aligned(gmem, "cp.async source", site);
  if (valid && (!gmem || is_shared(gmem, 1))) fail(Fault::kAddress, "cp.async source at line %d is not global", site);
  if (valid) accessed(gmem, 16, false);
  accessed(smem, 16, true);
  start_copy(smem, valid ? gmem : nullptr);
}

inline void cp_async_commit() { commit_copies(); }

template <int N>
void cp_async_wait() {
  finish_copies(N, [](void* to) { accessed(to, 16, true); });
}

inline void ldmatrix_x4(uint32_t (&r)[4], const void* smem, Site site = __builtin_LINE()) {
  load_matrices(kLdmatrix, r, smem, site);
}

inline void ldmatrix_x4_trans(uint32_t (&r)[4], const void* smem, Site site = __builtin_LINE()) {
  load_matrices(kLdmatrixTrans, r, smem, site);
}

inline void mma_f16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Site site = __builtin_LINE()) {
  Fragments mine = {d, {a[0], a[1], a[2], a[3]}, {b0, b1}};
  converge(kMma, ~0u, site, &mine);
}

inline void mma_bf16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Site site = __builtin_LINE()) {
  Fragments mine = {d, {a[0], a[1], a[2], a[3]}, {b0, b1}};
  converge(kMmaBrain, ~0u, site, &mine);
}

}  // namespace intrinsics
}  // namespace standin::simt
