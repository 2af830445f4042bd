// A formula of each element of one or two tensors.
#pragma once

#include "types.cuh"

// The values of device.Formula.
enum { kScaled, kScaledSum, kProduct, kSigmoidGate, kSoftCap };

__device__ __forceinline__ float formula_of(int formula, float x, float y, float by) {
  if (formula == kScaledSum) return (x + y) * by;
  if (formula == kProduct) return x * y;
  if (formula == kSigmoidGate) return x / (1.0f + expf(-y));
  if (formula == kSoftCap) return by * tanhf(x / by);
  return x * by;
}

template <int W>
__device__ __forceinline__ void elementwise_row(void* dst, int64_t dst_start, int dst_type, const void* x, int x_type,
                                                const void* y, int y_type, int cols, int formula, float by) {
  const int col = (blockIdx.y * blockDim.x + threadIdx.x) * W;
  if (col >= cols) return;
  Pack<float, W> values = load_pack<W>(sum_type(x_type), x, col), others = {};
  if (y) others = load_pack<W>(sum_type(y_type), y, col);
#pragma unroll
  for (int i = 0; i < W; i++) values.at[i] = formula_of(formula, values.at[i], others.at[i], by);
  store_as<W>(dst_type, dst, dst_start + col, values);
}

// Grid: (rows, enough for a thread per width columns). y may be null. width is 4 if every row is aligned for it, else 1.
extern "C" __global__ void elementwise(void* dst, int64_t dst_stride, int dst_type, const void* x, int64_t x_stride, int x_type,
                                       const void* y, int64_t y_stride, int y_type, int cols, int formula, float by, int width) {
  take_turn();
  x = element(x_type, x, blockIdx.x * x_stride);
  if (y) y = element(y_type, y, blockIdx.x * y_stride);
  if (width == 4) {
    elementwise_row<4>(dst, blockIdx.x * dst_stride, dst_type, x, x_type, y, y_type, cols, formula, by);
  } else {
    elementwise_row<1>(dst, blockIdx.x * dst_stride, dst_type, x, x_type, y, y_type, cols, formula, by);
  }
}
