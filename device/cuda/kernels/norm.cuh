// The residual sum, fused with RMS or layer normalisation.
#pragma once

#include "reduce.cuh"

template <int W>
__device__ __forceinline__ void add_norm_row(void* dst, int64_t dst_start, int dst_type, void* x, int x_type,
                                             const void* delta, int delta_type, const float* gain, const float* bias,
                                             int cols, float eps, bool centered, bool replace) {
  const int first = threadIdx.x * W, step = blockDim.x * W;
  // A thread's first columns, usually its only ones, stay in registers across the reductions.
  Pack<float, W> kept = {}, gains = {};
  let_next_start();
  if (first < cols) gains = load_floats<W>(gain + first);
  await_previous();

  float sum = 0, squares = 0, mean = 0;
  for (int col = first; col < cols; col += step) {
    Pack<float, W> values = load_pack<W>(sum_type(x_type), x, col);
    if (delta) {
      values = plus(values, load_pack<W>(sum_type(delta_type), delta, col));
      store_as<W>(kF32, x, col, values);
    }
#pragma unroll
    for (int i = 0; i < W; i++) {
      sum += values.at[i];
      squares += values.at[i] * values.at[i];
    }
    if (col == first) kept = values;
  }
  if (centered) {
    // The squares are summed anew, since subtracting that of a large mean would cancel their digits.
    mean = block_reduce(sum, Sum()) / cols;
    squares = 0;
    for (int col = first; col < cols; col += step) {
      const Pack<float, W> values = col == first ? kept : load_pack<W>(sum_type(x_type), x, col);
#pragma unroll
      for (int i = 0; i < W; i++) squares += (values.at[i] - mean) * (values.at[i] - mean);
    }
  }
  const float scale = 1.0f / sqrtf(block_reduce(squares, Sum()) / cols + eps);

  for (int col = first; col < cols; col += step) {
    if (col != first) {
      kept = load_pack<W>(sum_type(x_type), x, col);
      gains = load_floats<W>(gain + col);
    }
#pragma unroll
    for (int i = 0; i < W; i++) kept.at[i] = (kept.at[i] - mean) * scale * gains.at[i];
    if (bias) kept = plus(kept, load_floats<W>(bias + col));
    if (replace) store_as<W>(kF32, x, col, kept);
    store_as<W>(dst_type, dst, dst_start + col, kept);
  }
}

// Grid: rows. delta and bias may be null. x is float32 if it is written. width is 4 if every row is aligned for it, else 1.
extern "C" __global__ void __launch_bounds__(1024)
    add_norm(void* dst, int64_t dst_stride, int dst_type, void* x, int64_t x_stride, int x_type, const void* delta,
             int64_t delta_stride, int delta_type, const float* gain, const float* bias, int cols, float eps, int centered,
             int replace, int width) {
  x = element(x_type, x, blockIdx.x * x_stride);
  if (delta) delta = element(delta_type, delta, blockIdx.x * delta_stride);
  if (width == 4) {
    add_norm_row<4>(dst, blockIdx.x * dst_stride, dst_type, x, x_type, delta, delta_type, gain, bias, cols, eps, centered, replace);
  } else {
    add_norm_row<1>(dst, blockIdx.x * dst_stride, dst_type, x, x_type, delta, delta_type, gain, bias, cols, eps, centered, replace);
  }
}
