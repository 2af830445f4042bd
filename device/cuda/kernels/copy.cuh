// Copies between strided matrices: Copy, Select, Spread, and filling with zeros.
#pragma once

#include "batch.cuh"

template <typename Unit>
__device__ __forceinline__ void copy_row(char* dst, const char* src, int64_t bytes) {
  const int64_t units = bytes / sizeof(Unit), step = (int64_t)gridDim.y * blockDim.x;
  for (int64_t i = blockIdx.y * blockDim.x + threadIdx.x; i < units; i += step) {
    Unit value = {};
    if (src) value = reinterpret_cast<const Unit*>(src)[i];
    reinterpret_cast<Unit*>(dst)[i] = value;
  }
}

// Grid: (rows, any). Block r copies row r, but on a side whose draws are not null, it takes row draws[r].row.
// It writes zeros if src is null. unit is 16, 4 or 2, and divides every address and size.
extern "C" __global__ void copy_rows(char* dst, int64_t dst_pitch, const Draw* dst_draws, const char* src, int64_t src_pitch,
                                     const Draw* src_draws, int64_t bytes, int unit) {
  take_turn();
  dst += (dst_draws ? dst_draws[blockIdx.x].row : (int)blockIdx.x) * dst_pitch;
  if (src) src += (src_draws ? src_draws[blockIdx.x].row : (int)blockIdx.x) * src_pitch;
  if (unit == 16) {
    copy_row<Pack<uint32_t, 4>>(dst, src, bytes);
  } else if (unit == 4) {
    copy_row<uint32_t>(dst, src, bytes);
  } else {
    copy_row<uint16_t>(dst, src, bytes);
  }
}
