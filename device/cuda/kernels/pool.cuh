// The reduction of each sequence's rows to one.
#pragma once

#include "batch.cuh"

// The values of device.Pooling.
enum { kPoolMean, kPoolFirst, kPoolLast, kPoolMax };

// Grid: (spans, enough for a thread per column).
extern "C" __global__ void pool(float* dst, int64_t dst_stride, const float* x, int64_t x_stride, const Span* spans, int cols,
                                int pooling) {
  take_turn();
  const int col = blockIdx.y * blockDim.x + threadIdx.x;
  if (col >= cols) return;
  const Span span = spans[blockIdx.x];
  x += span.row * x_stride + col;
  float result = x[pooling == kPoolLast ? (span.count - 1) * x_stride : 0];
  if (pooling == kPoolMean || pooling == kPoolMax) {
#pragma unroll 8
    for (int r = 1; r < span.count; r++) {
      const float value = x[r * x_stride];
      result = pooling == kPoolMean ? result + value : value > result || value != value ? value : result;
    }
  }
  dst[blockIdx.x * dst_stride + col] = pooling == kPoolMean ? result / span.count : result;
}
