// The product of each slot's input with its expert's matrix, in ordinary float32 arithmetic,
// for any type and size. It shares no code with the tensor-core kernels, whose fallback it is.
#pragma once

#include "activation.cuh"
#include "route.cuh"

constexpr int kPlainSlots = 32;  // of a block
constexpr int kPlainWarps = 4;

// w gives the number at a row and a column. type is that of x.
template <typename Matrix>
__device__ __forceinline__ void plain_experts(const Matrix& w, void* dst, int64_t dst_stride, int dst_type, const void* x,
                                              int x_stride, int slots_per_row, int inputs, int outputs, const float* bias,
                                              int activation, const Bundle* bundles, const int* order, int rows, int type,
                                              int parts) {
  take_turn();
  const bool gated = is_gated(activation);
  constexpr int kMine = kPlainSlots / kPlainWarps;
  __shared__ float of_x[kPlainSlots][kWarp], of_w[2][kWarp][kWarp + 1];
  const BlockSlots bundle(bundles, order, blockIdx.y, parts * kPlainSlots, rows);
  const int skipped = blockIdx.x % parts * kPlainSlots, count = lesser(bundle.count - skipped, kPlainSlots);
  if (count <= 0) return;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int first_output = blockIdx.x / parts * kWarp, matrices = gated ? 2 : 1;

  float sums[kMine][2] = {};
  for (int first = 0; first < inputs; first += kWarp) {
    const int depth = lesser(kWarp, inputs - first);
    for (int i = warp; i < count && lane < depth; i += kPlainWarps) {
      of_x[i][lane] = load_as(type, x, (int64_t)(bundle[skipped + i] / slots_per_row) * x_stride + first + lane);
    }
    for (int i = warp; i < matrices * kWarp && lane < depth; i += kPlainWarps) {
      const int64_t row = ((int64_t)bundle.expert * matrices + i / kWarp) * outputs + lesser(first_output + i % kWarp, outputs - 1);
      of_w[i / kWarp][i % kWarp][lane] = w(row, (int64_t)first + lane);
    }
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kMine; j++) {
      const int i = j * kPlainWarps + warp;
#pragma unroll 2
      for (int k = 0; k < depth && i < count; k++) {
        sums[j][0] += of_x[i][k] * of_w[0][lane][k];
        if (gated) sums[j][1] += of_x[i][k] * of_w[1][lane][k];
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int j = 0; j < kMine; j++) {
    const int i = j * kPlainWarps + warp;
    if (i >= count || first_output + lane >= outputs) continue;
    const int output = first_output + lane, row = bundle.expert * matrices * outputs + output;
    if (bias) sums[j][0] += bias[row];
    if (bias && gated) sums[j][1] += bias[row + outputs];
    store_as(dst_type, dst, bundle[skipped + i] * dst_stride + output, activated(activation, sums[j][0], sums[j][1]));
  }
}

// Grid: (parts for each kWarp outputs, bundles), where a bundle has at most parts*kPlainSlots slots. Slot s reads row
// s/slots_per_row of x, and writes row s of dst. w holds the experts' matrices in turn. A gated one has its gates and then its ups.
// bias is null, or has a number for each row of w. rows counts only in a dense layer: see BlockSlots.
extern "C" __global__ void __launch_bounds__(kPlainWarps* kWarp, 4)
    moe_plain(void* dst, int64_t dst_stride, int dst_type, const void* x, int x_stride, int slots_per_row, const void* w,
              int w_stride, int inputs, int outputs, const float* bias, int activation, const Bundle* bundles, const int* order,
              int rows, int type, int parts) {
  const auto at = [&](int64_t row, int64_t col) { return load_as(type, w, row * w_stride + col); };
  plain_experts(at, dst, dst_stride, dst_type, x, x_stride, slots_per_row, inputs, outputs, bias, activation, bundles, order, rows, type, parts);
}
