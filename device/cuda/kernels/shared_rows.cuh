// Rows of 16-bit elements in shared memory, laid out for ldmatrix.
#pragma once

#include "types.cuh"

template <int Rows, int Cols>
struct SharedRows {
  static constexpr int kChunks = Cols / 8;  // of 16 bytes, in a row
  static_assert(kChunks == 2 || kChunks == 4 || kChunks % 8 == 0, "the swizzle permutes 2, 4 or 8 chunks");

  Pack<uint32_t, 4> chunks[Rows * kChunks];

  // The swizzle spreads the 8 rows that ldmatrix reads together over all banks.
  __device__ __forceinline__ void* at(int row, int chunk) {
    return &chunks[row * kChunks + (chunk ^ (kChunks == 2 ? row >> 2 & 1 : kChunks == 4 ? row >> 1 & 3 : row & 7))];
  }
};
