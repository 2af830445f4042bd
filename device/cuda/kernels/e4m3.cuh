// Conversions of E4M3, the float of one byte. GPUs before Ada have no instructions for them, so these work on bits.
#pragma once

#include "types.cuh"

constexpr float kMaxE4M3 = 448;

// An E4M3's bits, moved to their places in a float16, make a number that is this many times smaller.
constexpr float kE4M3PerHalf = 256;

// Rounds to nearest even, as device.Narrow does. Past the largest number it gives that, and NaN stays NaN.
__device__ __forceinline__ uint8_t to_e4m3(float value) {
  const uint32_t sign = __float_as_uint(value) >> 24 & 0x80;
  if (value != value) return sign | 0x7f;
  const float size = fminf(fabsf(value), kMaxE4M3);
  // Float32s near 2^14 lie as far apart as E4M3's subnormals, so the sum rounds.
  if (size < 0x1p-6f) return sign | (__float_as_uint(size + 0x1p14f) & 0xf);
  const uint32_t bits = __float_as_uint(size), rounded = (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
  return sign | (rounded - ((127 - 7) << 3));
}

// Two pairs of float16s: from bytes 0 and 2 of a word, and from bytes 1 and 3.
struct HalfPairs {
  uint32_t even, odd;
};

// Widens four E4M3s exactly, each to its value / kE4M3PerHalf. NaN stays NaN.
__device__ __forceinline__ HalfPairs e4m3_to_halves(uint32_t codes) {
  // Each byte becomes a float16's five bits of exponent and its next three. Only NaN carries into the highest.
  const uint32_t sizes = codes & 0x7f7f7f7f, fields = sizes | ((sizes + 0x01010101) & 0x80808080);
  return {(codes << 8 & 0x80008000) | (fields << 7 & 0x7f807f80), (codes & 0x80008000) | (fields >> 1 & 0x7f807f80)};
}

__device__ __forceinline__ float from_e4m3(uint8_t code) {
  return __half2float(__ushort_as_half(e4m3_to_halves(code).even)) * kE4M3PerHalf;
}
