// The entry points of Gated DeltaNet.
#pragma once

#include "delta_chunked.cuh"
#include "delta_recurrent.cuh"

// Grid: (heads, spans), with a warp for each kDeltaStrip dimensions of a key. A kernel takes the spans of least_rows
// to most_rows rows. skew is the first head's place in its group. delta_chunked needs kChunkedSharedBytes.
#define DELTA_KERNEL(name, take_span, blocks)                                                                            \
  extern "C" __global__ void __launch_bounds__(kDeltaThreads, blocks)                                                    \
      name(void* dst, int64_t dst_stride, int dst_type, const float* x, int64_t x_stride, float* states,                 \
           int64_t state_stride, const float* conv, int64_t conv_stride, const float* rates, const float* step_biases,   \
           const float* gain, float eps, int sigmoid_gate, int key_heads, int group, int skew, int key_dim,              \
           int value_dim, const Span* spans, int least_rows, int most_rows) {                                            \
    take_turn();                                                                                                         \
    const Span span = spans[blockIdx.y];                                                                                 \
    if (span.count < least_rows || span.count > most_rows) return;                                                       \
    take_span(DeltaHead{dst, dst_stride, dst_type, x, x_stride, states, state_stride, conv, conv_stride, rates,          \
                        step_biases, gain, eps, sigmoid_gate, key_heads, group, skew, key_dim, value_dim, span});        \
  }

DELTA_KERNEL(delta_recurrent, delta_recurrent_span, 2)
DELTA_KERNEL(delta_chunked, delta_chunked_span, 1)
