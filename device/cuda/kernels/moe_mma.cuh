// The product of each slot's input with its expert's matrix, on tensor cores. Each sum runs over
// the inputs in order whatever the tiling, so a deterministic device multiplies its dense layers here too.
#pragma once

#include <ptx.cuh>

#include "moe_tile.cuh"
#include "moe_wgmma.cuh"

constexpr int kMoeThreads = 4 * kWarp;
constexpr int kMoeDepth = 64;  // inputs in a stage

// A block multiplies one Bundle by kCols rows of its expert's matrix. Its warps lie Down by 4/Down, and each has
// M by N squares of 16.
template <int Type, int Down, int M, int N, int Stages>
struct MoeGemm {
  static constexpr int kRows = Down * M * 16, kCols = 4 / Down * N * 16;

  using Stage = ProductStage<kRows, kCols>;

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

  static __device__ __forceinline__ void run(const Product& p) {
    take_turn();
    const ProductTile<kRows, kCols> tile(p);
    if (tile.slots.count <= 0) return;
    const TileFetcher<kRows, kCols, kMoeThreads> fetcher(p, tile, p.inputs * 2, p.x_stride * 2, p.w_stride * 2);
    Stage* stages = reinterpret_cast<Stage*>(dynamic_shared());

    const int warp = threadIdx.x / kWarp, top = warp % Down * M * 16, left = warp / Down * N * 16;
    float sums[M][N][2][4] = {};
#pragma unroll 1
    for (int s = 0; s < Stages - 1; s++) fetcher.fetch(stages[s], s);
#pragma unroll 1
    for (int step = 0, stage = 0; step * kMoeDepth < p.inputs; step++, stage = stage + 1 == Stages ? 0 : stage + 1) {
      cp_async_wait<Stages - 2>();
      __syncthreads();  // this stage is complete, and no warp still reads the one before
      fetcher.fetch(stages[stage == 0 ? Stages - 1 : stage - 1], step + Stages - 1);
      if (top < tile.slots.count) multiply(sums, stages[stage], top, left);
    }
    tile.template finish<Type>(p, sums, top, left);
  }
};

// Grid: (a band for each kCols rows of a matrix, bands of bundles). Dynamic shared memory: the stages. The other
// arguments are as for moe_plain, but inputs and both its strides are multiples of 8, and dst is of float32 or the weights' type.
#define MOE_KERNEL(name, threads, blocks, ...)                                                                    \
  extern "C" __global__ void __launch_bounds__(threads, blocks)                                                   \
      name(void* dst, int64_t dst_stride, int dst_type, const uint16_t* x, int x_stride, int slots_per_row,       \
           const uint16_t* w, int w_stride, int inputs, int outputs, const float* bias, int activation,           \
           const Bundle* bundles, const int* order, int rows) {                                                   \
    __VA_ARGS__::run({dst, dst_stride, dst_type, x, x_stride, slots_per_row, w, w_stride, inputs, outputs, bias,  \
                      activation, bundles, order, rows});                                                         \
  }

// With few slots for each expert the time goes into reading weights, so blocks are small and many, and fetch far ahead.
MOE_KERNEL(moe_narrow_float16, kMoeThreads, 3, MoeGemm<kF16, 1, 2, 1, 5>)
MOE_KERNEL(moe_narrow_bfloat16, kMoeThreads, 3, MoeGemm<kBF16, 1, 2, 1, 5>)
// With many it goes into arithmetic, so each warp has 64 by 64 sums.
MOE_KERNEL(moe_wide_float16, kMoeThreads, 2, MoeGemm<kF16, 2, 4, 4, 3>)
MOE_KERNEL(moe_wide_bfloat16, kMoeThreads, 2, MoeGemm<kBF16, 2, 4, 4, 3>)
MOE_KERNEL(wgmma_product_float16, kWgmmaThreads, 1, WgmmaGemm<kF16>)
MOE_KERNEL(wgmma_product_bfloat16, kWgmmaThreads, 1, WgmmaGemm<kBF16>)
