// The products of experts and of dense layers through Hopper's wgmma, with the bias and the gate in their epilogue.
#pragma once

#include "moe_tile.cuh"
#include "quantized.cuh"
#include "warpgroup.cuh"

constexpr int kWgmmaRows = 128;
constexpr int kWgmmaLines = 256, kWgmmaStages = 4;        // of 16-bit weights
constexpr int kWgmmaLinesFP8 = 128, kWgmmaStagesFP8 = 5;  // whose sums take twice the registers

template <int Type>
struct WgmmaGemm {
  static __device__ __forceinline__ void run(const Product& p) {
    take_turn_on_hopper();
    if constexpr (kHasWgmma) {
      const ProductTile<kWgmmaRows, kWgmmaLines> tile(p);
      if (tile.slots.count <= 0) return;
      const TileFetcher<kWgmmaRows, kWgmmaLines, kWgmmaThreads> fetcher(p, tile, p.inputs * 2, p.x_stride * 2, p.w_stride * 2);
      auto* stages = aligned_shared<ProductStage<kWgmmaRows, kWgmmaLines>>();
      const int warp = threadIdx.x / kWarp;
      float sums[1][kWgmmaLines / 16][2][4] = {};
      auto& all = reinterpret_cast<float(&)[kWgmmaLines / 2]>(sums);

      // One step's products are still in flight when the next begins, so copies run only two steps ahead.
      fetcher.fetch(stages[0], 0);
      fetcher.fetch(stages[1], 1);
      hold_registers(all);
#pragma unroll 1
      for (int step = 0; step * kStageBytes < p.inputs * 2; step++) {
        cp_async_wait<1>();
        fence_for_wgmma();
        __syncthreads();  // this stage is complete, and no product still reads that of two steps ago
        auto& stage = stages[step % kWgmmaStages];
        wgmma_begin();
#pragma unroll
        for (int byte = 0; byte < kStageBytes; byte += 32) {
          wgmma_256<Type == kBF16>(all, describe_rows(&stage.x, warp / 4 * 64, byte), describe_rows(&stage.w, 0, byte));
        }
        wgmma_commit();
        fetcher.fetch(stages[(step + 2) % kWgmmaStages], step + 2);
        wgmma_wait<1>();
      }
      wgmma_wait<0>();
      hold_registers(all);
      tile.template finish<Type>(p, sums, warp * 16, 0);
    }
  }
};

// Tensor cores sum FP8 products in few bits, so each step's sums are scaled and added in float32.
template <int Type>
__device__ __forceinline__ void wgmma_fp8(const Product& p, const float* x_scales, const QuantizedMatrix& w) {
  take_turn_on_hopper();
  if constexpr (kHasWgmma) {
    const ProductTile<kWgmmaRows, kWgmmaLinesFP8> tile(p);
    if (tile.slots.count <= 0) return;
    const TileFetcher<kWgmmaRows, kWgmmaLinesFP8, kWgmmaThreads> fetcher(p, tile, p.inputs, p.x_stride, p.w_stride);
    auto* stages = aligned_shared<ProductStage<kWgmmaRows, kWgmmaLinesFP8>>();
    // For two steps in turn: the scale of each row, and then of each line.
    auto* scales = reinterpret_cast<float(*)[kWgmmaThreads]>(stages + kWgmmaStagesFP8);
    const int thread = threadIdx.x, warp = thread / kWarp, lane = thread % kWarp, steps = p.inputs / kStageBytes;

    const bool of_x = thread < kWgmmaRows;
    const int64_t row = of_x ? tile.input_row_of(p, thread) : tile.row_of(p, thread - kWgmmaRows);
    const float global = of_x ? 1.0f : w.scaling_of(row)[kRowGlobal];
    const auto my_scale = [&](int step) {
      return of_x ? x_scales[row * steps + step] : w.scale(row, w.group == kStageBytes ? step : 0);
    };

    float sums[1][kWgmmaLinesFP8 / 16][2][4] = {}, of_step[kWgmmaLinesFP8 / 2] = {};
#pragma unroll 1
    for (int s = 0; s < kWgmmaStagesFP8 - 1; s++) fetcher.fetch(stages[s], s);
    float scale = my_scale(0);
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
      scales[step % 2][thread] = scale * global;
      cp_async_wait<kWgmmaStagesFP8 - 2>();
      fence_for_wgmma();
      __syncthreads();  // this stage and its scales are complete, and no warp still reads those before
      auto& stage = stages[step % kWgmmaStagesFP8];
      hold_registers(of_step);
      wgmma_begin();
#pragma unroll
      for (int byte = 0; byte < kStageBytes; byte += 32) {
        wgmma_128_e4m3(of_step, describe_rows(&stage.x, warp / 4 * 64, byte), describe_rows(&stage.w, 0, byte), byte > 0);
      }
      wgmma_commit();
      fetcher.fetch(stages[(step + kWgmmaStagesFP8 - 1) % kWgmmaStagesFP8], step + kWgmmaStagesFP8 - 1);
      scale = my_scale(lesser(step + 1, steps - 1));
      wgmma_wait<0>();
      hold_registers(of_step);

      const float* of_rows = scales[step % 2] + warp * 16 + lane / 4;
#pragma unroll
      for (int n = 0; n < kWgmmaLinesFP8 / 8; n++) {
        const Pack<float, 2> of_lines = load_floats<2>(scales[step % 2] + kWgmmaRows + 8 * n + lane % 4 * 2);
#pragma unroll
        for (int j = 0; j < 4; j++) sums[0][n / 2][n % 2][j] += of_step[4 * n + j] * (of_rows[j / 2 * 8] * of_lines.at[j % 2]);
      }
    }
    tile.template finish<Type>(p, sums, warp * 16, 0);
  }
}

// Is moe_wide for E4M3 experts, whose groups are of 128 inputs or whole rows, and whose inputs are a multiple of 128. x is E4M3 too, with a
// scale for each 128 of a row. Dynamic shared memory: the stages, two floats for each thread, and kWgmmaAlign.
#define EXPERTS_FP8_KERNEL(name, type)                                                                                  \
  extern "C" __global__ void __launch_bounds__(kWgmmaThreads, 1)                                                        \
      name(void* dst, int64_t dst_stride, int dst_type, const uint8_t* x, int x_stride, const float* x_scales,          \
           int slots_per_row, const uint8_t* codes, int code_pitch, const uint8_t* scaling, int scaling_pitch,          \
           int scale_type, int group, int inputs, int outputs, const float* bias, int activation, const Bundle* bundles, \
           const int* order) {                                                                                          \
    wgmma_fp8<type>({dst, dst_stride, dst_type, x, x_stride, slots_per_row, codes, code_pitch, inputs, outputs, bias,   \
                     activation, bundles, order, 0},                                                                    \
                    x_scales, {codes, code_pitch, scaling, scaling_pitch, 0, kFP8, scale_type, group});                 \
  }

EXPERTS_FP8_KERNEL(wgmma_experts_fp8_float16, kF16)
EXPERTS_FP8_KERNEL(wgmma_experts_fp8_bfloat16, kBF16)
