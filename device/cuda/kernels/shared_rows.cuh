// Rows of 16-bit elements in shared memory, laid out for ldmatrix.
#pragma once

#include "types.cuh"

template <int Rows, int Cols>
struct SharedRows {
  static constexpr int kChunks = Cols / 8;  // of 16 bytes, in a row
  // The 8 rows that ldmatrix reads together must spread over all banks: by a swizzle, or else by an odd pitch.
  static constexpr bool kSwizzled = kChunks == 2 || kChunks == 4 || kChunks % 8 == 0;
  static constexpr int kChunkPitch = kSwizzled ? kChunks : kChunks | 1;

  Pack<uint32_t, 4> chunks[Rows * kChunkPitch];

  __device__ __forceinline__ void* at(int row, int chunk) {
    const int swizzle = !kSwizzled ? 0 : kChunks == 2 ? row >> 2 & 1 : kChunks == 4 ? row >> 1 & 3 : row & 7;
    return &chunks[row * kChunkPitch + (chunk ^ swizzle)];
  }
};
