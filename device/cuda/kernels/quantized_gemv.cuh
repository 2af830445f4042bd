// The product of a few rows with a quantised matrix. As in gemv.cuh, the weights pass from memory
// through registers into the tensor cores, a block has one square, and its warps share out the inputs.
#pragma once

#include "quantized_block.cuh"

constexpr int kGemvChunks = 2;  // of each of its two lines, whose loads a lane has in flight

// Grid: (squares, 1 or bundles). x, or each bundle, has at most kGemvRows rows. inputs and the stride of x are multiples of 8.
template <int Code, int Type>
__device__ __forceinline__ void quantized_gemv(const QuantizedProduct& p) {
  using U = Unpacker<Code, Type>;
  constexpr int kStep = 4 * U::kPerChunk, kRound = kGemvWarps * kGemvChunks * kStep;  // inputs of a warp's load, and of all a block's
  __shared__ float of_warp[kGemvWarps][kGemvRows][kGemvLines];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, group = lane / 4;

  // Outside an MoE layer the weights do not depend on the kernels before, so their loads start ahead of this one's turn.
  let_next_start();
  if (p.bundles) await_previous();
  const BlockRows rows(p, 0, kGemvRows);
  if (p.bundles && rows.count == 0) return;
  const U unpacker(p.w);
  const QuantizedLine lines[2] = {rows.line(p, blockIdx.x, group), rows.line(p, blockIdx.x, group + 8)};
  // Lanes past the last row repeat it, and their sums are dropped.
  const uint16_t* x = static_cast<const uint16_t*>(p.x) + (int64_t)rows.of_x(p, group) * p.x_stride;

  Eight codes[kGemvChunks][2];
  StoredScale stored[kGemvChunks][2];
  const auto fetch = [&](int c, int input) {
#pragma unroll
    for (int l = 0; l < 2; l++) {
      codes[c][l] = {};
      stored[c][l] = {};
      if (input < p.inputs) {
        load_once(codes[c][l].at, U::codes_at(lines[l], input));
        stored[c][l] = unpacker.fetch_scale(lines[l], input);
      }
    }
  };
  const int start = warp * kGemvChunks * kStep, mine = lane % 4 * U::kPerChunk;
#pragma unroll
  for (int c = 0; c < kGemvChunks; c++) fetch(c, start + c * kStep + mine);
  await_previous();

  float sums[4] = {};
#pragma unroll 1
  for (int first = start; first < p.inputs; first += kRound) {
#pragma unroll
    for (int c = 0; c < kGemvChunks; c++) {
      const int input = first + c * kStep + mine;
      Eight of_x[U::kEights] = {};
#pragma unroll
      for (int e = 0; e < U::kEights; e++) {
        if (input + 8 * e < p.inputs) of_x[e] = *reinterpret_cast<const Eight*>(x + input + 8 * e);
      }
      PairScale scales[2];
#pragma unroll
      for (int e = 0; e < U::kEights; e++) {
        Eight numbers[2];
#pragma unroll
        for (int l = 0; l < 2; l++) {
          if (e % U::kEightsPerScale == 0) scales[l] = unpacker.scale_at(lines[l], stored[c][l], input + 8 * e);
          numbers[l] = U::unpack(&codes[c][l].at[e * U::kBits / 4], scales[l]);
        }
        gemv_step<Type>(sums, numbers[0], numbers[1], of_x[e]);
      }
      fetch(c, input + kRound);
    }
  }

#pragma unroll
  for (int i = 0; i < 4; i++) of_warp[warp][lane % 4 * 2 + i % 2][group + i / 2 * 8] = sums[i] * lines[i / 2].factor();
  __syncthreads();

  const int each = outputs_per_square(p), row = threadIdx.x / kGemvLines, line = threadIdx.x % kGemvLines;
  const int output = blockIdx.x * each + line;
  if (row >= rows.count || line >= each || output >= p.outputs) return;
  float sum = 0, up = 0;
#pragma unroll
  for (int i = 0; i < kGemvWarps; i++) {
    sum += of_warp[i][row][line];
    up += of_warp[i][row][line | 8];
  }
  store_output(p, rows.of_dst(p, row), output, sum, up);
}
