// The ops of an embedding of n-grams. See device.NGramOps.
#pragma once

#include "activation.cuh"
#include "batch.cuh"
#include "e4m3.cuh"
#include "reduce.cuh"

constexpr int kConvolveThreads = 256;

// Is device.NGramHead.
struct NGramHead {
  int length, first, rows;
};

// Grid: spans. A slot has the past tokens before the span, the latest last. multipliers has one more entry than that.
extern "C" __global__ void __launch_bounds__(1024)
    hash_ngrams(int* ids, int64_t id_stride, int* states, int64_t state_stride, int past, const uint64_t* multipliers,
                const NGramHead* heads, int head_count, int eos, const Row* rows, const Span* spans) {
  take_turn();
  const Span span = spans[blockIdx.x];
  if (span.count == 0) return;
  // Counts from the span's first row.
  const auto token_at = [&](int i) {
    if (i < 0) return span.position == 0 ? eos : states[span.from * state_stride + past + i];
    const Row& row = rows[span.row + i];
    return row.token < 0 ? row.picked : row.token;
  };

  for (int at = threadIdx.x; at < span.count * head_count; at += blockDim.x) {
    const int i = at / head_count;
    const NGramHead head = heads[at % head_count];
    uint64_t hash = (uint32_t)token_at(i) * multipliers[0];
    bool ended = false;
    for (int back = 1; back < head.length; back++) {
      const int token = ended ? eos : token_at(i - back);
      ended = token == eos;
      hash ^= (uint32_t)token * multipliers[back];
    }
    ids[(span.row + i) * id_stride + at % head_count] = head.first + (int)(hash % (uint32_t)head.rows);
  }

  const int kept = (int)threadIdx.x < past ? token_at(span.count - past + (int)threadIdx.x) : 0;
  __syncthreads();
  if ((int)threadIdx.x < past) states[span.to * state_stride + threadIdx.x] = kept;
}

// Grid: (rows, enough for a thread per column of dst). The table, of count rows of dim numbers, is in the host's memory.
extern "C" __global__ void gather(void* dst, int64_t dst_stride, int dst_type, int cols, const int* ids, int64_t id_stride,
                                  const void* table, int table_type, int count, int dim, float scale) {
  take_turn();
  const int64_t row = blockIdx.x;
  const int col = blockIdx.y * blockDim.x + threadIdx.x;
  if (col >= cols) return;
  const int id = ids[row * id_stride + col / dim];
  float value = 0;
  if (id >= 0 && id < count) {  // a row that only pads the batch has a stale one
    const int64_t at = (int64_t)id * dim + col % dim;
    value = table_type == kE4M3 ? from_e4m3(static_cast<const uint8_t*>(table)[at]) : load_as(table_type, table, at);
  }
  store_as(dst_type, dst, row * dst_stride + col, value * scale);
}

// Grid: (spans, enough for a lane per column). A block's warps share the rows. A slot has the rows before the span, the latest last.
extern "C" __global__ void __launch_bounds__(kConvolveThreads, 4)
    convolve(float* dst, int64_t dst_stride, const float* x, int64_t x_stride, float* states, int64_t state_stride,
             const float* taps, int64_t tap_stride, int tap_count, int dilation, int cols, const Span* spans) {
  take_turn();
  const Span span = spans[blockIdx.x];
  if (span.count == 0) return;
  const int col = blockIdx.y * kWarp + threadIdx.x % kWarp, warp = threadIdx.x / kWarp, past = (tap_count - 1) * dilation;
  // Counts from the span's first row.
  const auto input = [&](int i) {
    if (i < 0) return span.position == 0 ? 0.0f : states[span.from * state_stride + (int64_t)(past + i) * cols + col];
    return x[(span.row + i) * x_stride + col];
  };

  for (int i = warp; col < cols && i < span.count; i += blockDim.x / kWarp) {
    float sum = 0;
    for (int tap = 0; tap < tap_count; tap++) sum += taps[tap * tap_stride + col] * input(i - past + tap * dilation);
    dst[(span.row + i) * dst_stride + col] += silu(sum);
  }
  __syncthreads();
  // In this order, a slot that moves on in place is read before it is written.
  for (int i = 0; warp == 0 && col < cols && i < past; i++) {
    states[span.to * state_stride + (int64_t)i * cols + col] = input(span.count - past + i);
  }
}
