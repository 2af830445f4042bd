// The product of each slot's input with its expert's matrix, on tensor cores.
#pragma once

#include <ptx.cuh>

#include "activation.cuh"
#include "route.cuh"
#include "shared_rows.cuh"

constexpr int kMoeThreads = 4 * kWarp;
constexpr int kMoeDepth = 64;  // inputs in a stage
constexpr int kMoeBand = 8;    // bundles whose blocks run together, and so find each other's weights in L2

// A block multiplies one Bundle by kCols rows of its expert's matrix. Its warps lie Down by 4/Down, and each has
// M by N squares of 16. In a gated product each square has 8 gates and then their 8 ups, so a lane ends with both.
template <int Type, int Down, int M, int N, int Stages>
struct MoeGemm {
  static constexpr int kRows = Down * M * 16, kCols = 4 / Down * N * 16;

  struct Stage {
    SharedRows<kRows, kMoeDepth> x;
    SharedRows<kCols, kMoeDepth> w;
  };

  static __device__ __forceinline__ void multiply(float (&sums)[M][N][2][4], Stage& stage, int top, int left) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int k = 0; k < kMoeDepth / 16; k++) {
      uint32_t x[M][4], w[N][4];
#pragma unroll
      for (int m = 0; m < M; m++) ldmatrix_x4(x[m], stage.x.at(top + 16 * m + lane % 16, 2 * k + lane / 16));
#pragma unroll
      for (int n = 0; n < N; n++) ldmatrix_x4(w[n], stage.w.at(left + 16 * n + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
#pragma unroll
      for (int i = 0; i < M * N * 2; i++) {
        const int m = i / (2 * N), n = i / 2 % N, half = i % 2;
        mma<Type>(sums[m][n][half], x[m], w[n][2 * half], w[n][2 * half + 1]);
      }
    }
  }

  // bias is the expert's. The warp's first square starts at first_output. Sums past the last output are never stored.
  static __device__ __forceinline__ void add_biases(float (&sums)[M][N][2][4], const float* bias, int first_output, int outputs, bool gated) {
#pragma unroll
    for (int i = 0; i < 2 * N; i++) {
      const int n = i / 2, half = i % 2, output = first_output + (gated ? 8 * n : 8 * i) + threadIdx.x % 4 * 2;
      const float* pair = bias + (gated ? half * outputs : 0) + lesser(output, outputs - 2);
#pragma unroll
      for (int j = 0; j < 4 * M; j++) sums[j / 4][n][half][j % 4] += pair[j % 2];
    }
  }

  static __device__ __forceinline__ void run(void* dst, int64_t dst_stride, int dst_type, const uint16_t* x, int x_stride,
                                             int slots_per_row, const uint16_t* w, int w_stride, int inputs, int outputs,
                                             const float* bias, int activation, const Bundle* bundles, const int* order) {
    take_turn();
    const bool gated = is_gated(activation);
    const Bundle bundle = bundles[blockIdx.y * kMoeBand + blockIdx.x % kMoeBand];
    if (bundle.count == 0) return;
    order += bundle.first;
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
    const int per_square = gated ? 8 : 16, first_output = blockIdx.x / kMoeBand * (kCols / 16) * per_square;

    // A thread fetches one chunk of one line of every square.
    const int chunk = threadIdx.x % 8, line = threadIdx.x / 8, my_output = first_output + line % per_square;
    w += ((int64_t)bundle.expert * (gated ? 2 : 1) * outputs + line / per_square * outputs + my_output) * w_stride;
    // Loads of order have no branch around them, so that all are in flight at once.
    const auto slot = [&](int row) { return order[lesser(row, bundle.count - 1)]; };
    const uint16_t* x_rows[kRows / 16];
#pragma unroll
    for (int i = 0; i < kRows / 16; i++) x_rows[i] = x + (int64_t)((unsigned)slot(16 * i + line) / slots_per_row) * x_stride;
    Stage* stages = reinterpret_cast<Stage*>(dynamic_shared());
    const auto fetch = [&](Stage& into, int first) {
      const int input = first + 8 * chunk;
      if (first < inputs) {
        const int outputs_left = input < inputs ? outputs - my_output : 0, rows_left = input < inputs ? bundle.count - line : 0;
        const uint16_t* from = w + input;
#pragma unroll
        for (int i = 0; i < kCols / 16; i++, from += per_square * w_stride) {
          cp_async_16(into.w.at(16 * i + line, chunk), from, i * per_square < outputs_left);
        }
#pragma unroll
        for (int i = 0; i < kRows / 16; i++) cp_async_16(into.x.at(16 * i + line, chunk), x_rows[i] + input, 16 * i < rows_left);
      }
      cp_async_commit();
    };

    const int top = warp % Down * M * 16, left = warp / Down * N * 16;
    float sums[M][N][2][4] = {};
#pragma unroll 1
    for (int s = 0; s < Stages - 1; s++) fetch(stages[s], s * kMoeDepth);
#pragma unroll 1
    for (int first = 0, stage = 0; first < inputs; first += kMoeDepth, stage = stage + 1 == Stages ? 0 : stage + 1) {
      cp_async_wait<Stages - 2>();
      __syncthreads();  // this stage is complete, and no warp still reads the one before
      fetch(stages[stage == 0 ? Stages - 1 : stage - 1], first + (Stages - 1) * kMoeDepth);
      if (top < bundle.count) multiply(sums, stages[stage], top, left);
    }

    if (bias) add_biases(sums, bias + bundle.expert * (gated ? 2 : 1) * outputs, first_output + left / 16 * per_square, outputs, gated);
    const Gating gating(activation);
    const auto store = [&](int64_t index, const Pack<float, 2>& pair) { store_as<2>(dst_type == kF32 ? kF32 : Type, dst, index, pair); };
    int slots[2 * M];
#pragma unroll
    for (int i = 0; i < 2 * M; i++) slots[i] = slot(top + 8 * i + lane / 4);
#pragma unroll
    for (int i = 0; i < 2 * M; i++) {
      if (top + 8 * i + lane / 4 >= bundle.count) continue;
      const int64_t start = slots[i] * dst_stride;
      const int at = i % 2 * 2;
#pragma unroll
      for (int n = 0; n < N; n++) {
        const float(&low)[4] = sums[i / 2][n][0], (&high)[4] = sums[i / 2][n][1];
        const int output = first_output + (left / 16 + n) * per_square + lane % 4 * 2;
        Pack<float, 2> result = {{low[at], low[at + 1]}};
        if (gated) result = {{gating(low[at], high[at]), gating(low[at + 1], high[at + 1])}};
        if (output < outputs) store(start + output, result);
        if (!gated && output + 8 < outputs) store(start + output + 8, {{high[at], high[at + 1]}});
      }
    }
  }
};

// Grid: (kMoeBand for each kCols rows of a matrix, bands of bundles). Dynamic shared memory: the stages. The other
// arguments are as for moe_plain, but inputs and both its strides are multiples of 8, outputs and its stride
// of 2, and dst is of float32 or the weights' type.
#define MOE_KERNEL(name, blocks, ...)                                                                                       \
  extern "C" __global__ void __launch_bounds__(kMoeThreads, blocks)                                                         \
      name(void* dst, int64_t dst_stride, int dst_type, const uint16_t* x, int x_stride, int slots_per_row,                 \
           const uint16_t* w, int w_stride, int inputs, int outputs, const float* bias, int activation,                     \
           const Bundle* bundles, const int* order) {                                                                       \
    MoeGemm<__VA_ARGS__>::run(dst, dst_stride, dst_type, x, x_stride, slots_per_row, w, w_stride, inputs, outputs,          \
                              bias, activation, bundles, order);                                                            \
  }

// With few slots for each expert the time goes into reading weights, so blocks are small and many, and fetch far ahead.
MOE_KERNEL(moe_narrow_float16, 3, kF16, 1, 2, 1, 5)
MOE_KERNEL(moe_narrow_bfloat16, 3, kBF16, 1, 2, 1, 5)
// With many it goes into arithmetic, so each warp has 64 by 64 sums.
MOE_KERNEL(moe_wide_float16, 2, kF16, 2, 4, 4, 3)
MOE_KERNEL(moe_wide_bfloat16, 2, kBF16, 2, 4, 4, 3)
