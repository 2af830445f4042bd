// Single keys and values of the KV cache. An index counts elements, as page_start does.
#pragma once

#include "batch.cuh"
#include "e4m3.cuh"

// In an FP8 cache, each 16 elements lie in the order 0, 8, 1, 9 and so on. ldmatrix moves pairs
// of bytes, and a pair then holds an element of each of the two matrices that float16s would make.
__device__ __forceinline__ int64_t fp8_place(int64_t index) { return (index & ~15) | (index & 7) << 1 | (index >> 3 & 1); }

// Leaves it to the caller to multiply an FP8 element by its scale.
template <bool FP8>
__device__ __forceinline__ float load_cached(int type, const void* cache, int64_t index) {
  return FP8 ? from_e4m3(static_cast<const uint8_t*>(cache)[fp8_place(index)]) : load_as(type, cache, index);
}

// Only an FP8 cache has a scale.
template <bool FP8>
__device__ __forceinline__ void store_cached(int type, void* cache, int64_t index, float value, float scale) {
  if (FP8) {
    static_cast<uint8_t*>(cache)[fp8_place(index)] = to_e4m3(value / scale);
  } else {
    store_as(type, cache, index, value);
  }
}
