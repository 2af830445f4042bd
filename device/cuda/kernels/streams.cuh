// The ops on a residual stream that has several parts. See device.StreamOps.
#pragma once

#include "reduce.cuh"

// Grid: (rows, streams). delta and logits may be null.
extern "C" __global__ void __launch_bounds__(1024)
    norm_streams(void* dst, int64_t dst_stride, int dst_type, float* x, int64_t x_stride, const float* delta,
                 int64_t delta_stride, const float* logits, int64_t logit_stride, const float* gain, int64_t gain_stride,
                 int cols, float eps) {
  take_turn();
  const int64_t row = blockIdx.x, stream = blockIdx.y;
  x += row * x_stride + stream * cols;
  const float share = delta ? 2 * logistic(logits[row * logit_stride + stream]) : 0;
  float squares = 0;
  for (int col = threadIdx.x; col < cols; col += blockDim.x) {
    float value = x[col];
    if (delta) x[col] = value += share * delta[row * delta_stride + col];
    squares += value * value;
  }
  const float scale = 1.0f / sqrtf(block_reduce(squares, Sum()) / cols + eps);
  for (int col = threadIdx.x; col < cols; col += blockDim.x) {
    store_as(dst_type, dst, row * dst_stride + stream * cols + col, x[col] * scale * gain[stream * gain_stride + col]);
  }
}

// Grid: (rows, enough for a thread per column of dst).
extern "C" __global__ void mix_streams(float* dst, int64_t dst_stride, const void* x, int64_t x_stride, int x_type,
                                       const float* gates, int64_t gate_stride, int streams, int cols) {
  take_turn();
  const int64_t row = blockIdx.x;
  const int col = blockIdx.y * blockDim.x + threadIdx.x;
  if (col >= cols) return;
  float sum = 0;
  for (int at = col; at < streams * cols; at += cols) sum += load_as(x_type, x, row * x_stride + at) * logistic(gates[row * gate_stride + at]);
  dst[row * dst_stride + col] = sum / streams;
}

// Grid: (rows, streams).
extern "C" __global__ void __launch_bounds__(1024)
    gate_streams(float* dst, int64_t dst_stride, const float* queries, int64_t query_stride, const float* keys,
                 int64_t key_stride, const float* value, int64_t value_stride, int cols, float least) {
  take_turn();
  const int64_t row = blockIdx.x, start = (int64_t)blockIdx.y * cols;
  float score = 0;
  for (int col = threadIdx.x; col < cols; col += blockDim.x) {
    score += queries[row * query_stride + start + col] * keys[row * key_stride + start + col];
  }
  score = block_reduce(score, Sum()) / sqrtf(cols);
  const float root = sqrtf(fabsf(score) < least ? least : fabsf(score));
  const float share = logistic(score < 0 ? -root : score == 0 ? 0 : root);
  for (int col = threadIdx.x; col < cols; col += blockDim.x) dst[row * dst_stride + start + col] = share * value[row * value_stride + col];
}
