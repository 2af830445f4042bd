// What the tensor-core products share: a block's part of the result, how its operands reach shared memory, and its epilogue.
#pragma once

#include <ptx.cuh>

#include "activation.cuh"
#include "route.cuh"
#include "shared_rows.cuh"

constexpr int kMoeBand = 8;       // bundles whose blocks run together, and so find each other's weights in L2
constexpr int kStageBytes = 128;  // of each line, in a stage

// The arguments of moe_plain.
struct Product {
  void* dst;
  int64_t dst_stride;
  int dst_type;
  const void* x;
  int x_stride, slots_per_row;
  const void* w;
  int w_stride, inputs, outputs;
  const float* bias;
  int activation;
  const Bundle* bundles;
  const int* order;
  int rows;
};

template <int Rows, int Cols>
struct ProductStage {
  SharedRows<Rows, kStageBytes / 2> x;
  SharedRows<Cols, kStageBytes / 2> w;
};

// One bundle by Cols lines of its expert's matrix. The lines come in squares of 16. In a
// gated product each square has 8 gates and then their 8 ups, so a lane ends with both.
template <int Rows, int Cols>
struct ProductTile {
  BlockSlots slots;
  bool gated;
  int per_square, first_output;

  // A dense layer with few rows has a narrower band, so that no block is empty.
  __device__ __forceinline__ explicit ProductTile(const Product& p)
      : ProductTile(p, p.bundles ? kMoeBand : lesser(kMoeBand, (p.rows + Rows - 1) / Rows)) {}

  __device__ __forceinline__ ProductTile(const Product& p, int band)
      : slots(p.bundles, p.order, blockIdx.y * band + blockIdx.x % band, Rows, p.rows),
        gated(is_gated(p.activation)),
        per_square(gated ? 8 : 16),
        first_output(blockIdx.x / band * (Cols / 16) * per_square) {}

  __device__ __forceinline__ int output_of(int line) const { return first_output + line / 16 * per_square + (line & (per_square - 1)); }

  // Is the row of w for a line. Past the last output it repeats that.
  __device__ __forceinline__ int row_of(const Product& p, int line) const {
    return (gated ? 2 * slots.expert + line / 8 % 2 : slots.expert) * p.outputs + lesser(output_of(line), p.outputs - 1);
  }

  __device__ __forceinline__ int input_row_of(const Product& p, int i) const { return (unsigned)slots[i] / p.slots_per_row; }

  // Has a warp add the bias to its M by N squares, which start at a slot and a line, activate them and store them.
  template <int Type, int M, int N>
  __device__ __forceinline__ void finish(const Product& p, float (&sums)[M][N][2][4], int top, int left) const {
    const int lane = threadIdx.x % kWarp, line = left + lane % 4 * 2;
    if (p.bias) {
#pragma unroll
      for (int i = 0; i < 4 * N; i++) {
        const float bias = p.bias[row_of(p, line + i / 2 * 8 + i % 2)];
#pragma unroll
        for (int j = 0; j < 2 * M; j++) sums[j / 2][i / 4][i / 2 % 2][j % 2 * 2 + i % 2] += bias;
      }
    }
    const Gating gating(p.activation);
    const int type = p.dst_type == kF32 ? kF32 : Type;
    const bool paired = ((uintptr_t)p.dst / (type == kF32 ? 4 : 2) | p.dst_stride | p.outputs) % 2 == 0;
    const auto store = [&](int64_t start, int output, const Pack<float, 2>& pair) {
      if (output >= p.outputs) return;
      if (paired) return store_as<2>(type, p.dst, start + output, pair);
      store_as(type, p.dst, start + output, pair.at[0]);
      if (output + 1 < p.outputs) store_as(type, p.dst, start + output + 1, pair.at[1]);
    };
    int rows[2 * M];
#pragma unroll
    for (int i = 0; i < 2 * M; i++) rows[i] = slots[top + 8 * i + lane / 4];
#pragma unroll
    for (int i = 0; i < 2 * M; i++) {
      if (top + 8 * i + lane / 4 >= slots.count) continue;
      const int64_t start = rows[i] * p.dst_stride;
      const int at = i % 2 * 2;
#pragma unroll
      for (int n = 0; n < N; n++) {
        const float(&low)[4] = sums[i / 2][n][0], (&high)[4] = sums[i / 2][n][1];
        const int output = output_of(line) + n * per_square;
        Pack<float, 2> result = {{low[at], low[at + 1]}};
        if (gated) result = {{gating(low[at], high[at]), gating(low[at + 1], high[at + 1])}};
        store(start, output, result);
        if (!gated) store(start, output + 8, {{high[at], high[at + 1]}});
      }
    }
  }
};

// A thread fetches one chunk of 16 bytes of every kApart-th line. All sizes are in bytes.
template <int Rows, int Cols, int Threads>
struct TileFetcher {
  static constexpr int kApart = Threads / 8;
  const char* x_rows[Rows / kApart];
  const char* w;
  int chunk, line, bytes, rows_left, outputs_left, outputs_apart, w_apart;

  __device__ __forceinline__ TileFetcher(const Product& p, const ProductTile<Rows, Cols>& tile, int bytes, int x_pitch, int w_pitch)
      : chunk(threadIdx.x % 8), line(threadIdx.x / 8), bytes(bytes) {
    rows_left = tile.slots.count - line;
    outputs_left = p.outputs - tile.output_of(line);
    outputs_apart = kApart / 16 * tile.per_square;
    w_apart = outputs_apart * w_pitch;
    w = static_cast<const char*>(p.w) + (int64_t)tile.row_of(p, line) * w_pitch;
#pragma unroll
    for (int i = 0; i < Rows / kApart; i++) {
      x_rows[i] = static_cast<const char*>(p.x) + (int64_t)tile.input_row_of(p, kApart * i + line) * x_pitch;
    }
  }

  // Starts the copies of a step, as one group. What lies outside the operands becomes zeros.
  __device__ __forceinline__ void fetch(ProductStage<Rows, Cols>& into, int step) const {
    const int at = step * kStageBytes + 16 * chunk;
    if (step * kStageBytes < bytes) {
      const int outputs = at < bytes ? outputs_left : 0, rows = at < bytes ? rows_left : 0;
      const char* from = w + at;
#pragma unroll
      for (int i = 0; i < Cols / kApart; i++, from += w_apart) {
        cp_async_16(into.w.at(kApart * i + line, chunk), from, i * outputs_apart < outputs);
      }
#pragma unroll
      for (int i = 0; i < Rows / kApart; i++) cp_async_16(into.x.at(kApart * i + line, chunk), x_rows[i] + at, kApart * i < rows);
    }
    cp_async_commit();
  }
};
