// A matrix multiplication of a few rows (GEMV), with its bias and activation. Its time goes into reading the
// weights, so they pass straight from memory through registers into the tensor cores.
#pragma once

#include <ptx.cuh>

#include "activation.cuh"
#include "reduce.cuh"

constexpr int kGemvRows = 8, kGemvLines = 16;  // of x at most, and of the matrix in a block
constexpr int kGemvWarps = 8;
constexpr int kGemvSteps = 4;                              // of 32 inputs, whose loads a warp has in flight
constexpr int kGemvRound = kGemvWarps * kGemvSteps * 32;  // inputs that a block takes at once

typedef Pack<uint32_t, 4> Eight;  // 16-bit elements

// Adds the product of 16 lines and 8 rows over 32 inputs. A lane holds 8 consecutive inputs of each. That
// is not the order which the instruction documents, but it is the same on both sides, so the sum is too.
template <int Type>
__device__ __forceinline__ void gemv_step(float (&sums)[4], const Eight& low, const Eight& high, const Eight& x) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    const uint32_t lines[4] = {low.at[i], high.at[i], low.at[i + 1], high.at[i + 1]};
    mma<Type>(sums, lines, x.at[i], x.at[i + 1]);
  }
}

// A block has 16 outputs, or the gates and then the ups of 8. Its warps share out the inputs.
template <int Type>
__device__ __forceinline__ void gemv(void* dst, int64_t dst_stride, int dst_type, const uint16_t* x, int x_stride, int rows,
                                     const uint16_t* w, int w_stride, int inputs, int outputs, const float* bias,
                                     int activation) {
  __shared__ float of_warp[kGemvWarps][kGemvRows][kGemvLines];
  const bool gated = is_gated(activation);
  const int each = gated ? kGemvLines / 2 : kGemvLines, lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const auto matrix_row = [&](int line) {
    return (line < each ? 0 : outputs) + lesser((int)blockIdx.x * each + (line < each ? line : line - each), outputs - 1);
  };
  const int group = lane / 4, mine = warp * kGemvSteps * 32 + lane % 4 * 8;
  const uint16_t *low_line = w + (int64_t)matrix_row(group) * w_stride, *high_line = w + (int64_t)matrix_row(group + 8) * w_stride;

  Eight low[kGemvSteps], high[kGemvSteps], of_x[kGemvSteps];
  const auto fetch_weights = [&](int first, int s) {
    low[s] = high[s] = {};
    if (const int input = first + mine + 32 * s; input < inputs) {
      load_once(low[s].at, low_line + input);
      load_once(high[s].at, high_line + input);
    }
  };
  const auto fetch_x = [&](int first, int s) {
    of_x[s] = {};
    if (const int input = first + mine + 32 * s; input < inputs && group < rows) {
      of_x[s] = *reinterpret_cast<const Eight*>(x + group * x_stride + input);
    }
  };

  // Memory would idle during the small kernels before this one, and the weights do not depend on them.
  let_next_start();
#pragma unroll
  for (int s = 0; s < kGemvSteps; s++) fetch_weights(0, s);
  await_previous();
#pragma unroll
  for (int s = 0; s < kGemvSteps; s++) fetch_x(0, s);

  float sums[4] = {};
#pragma unroll 1
  for (int first = 0; first < inputs; first += kGemvRound) {
#pragma unroll
    for (int s = 0; s < kGemvSteps; s++) {
      gemv_step<Type>(sums, low[s], high[s], of_x[s]);
      fetch_weights(first + kGemvRound, s);
      fetch_x(first + kGemvRound, s);
    }
  }

#pragma unroll
  for (int i = 0; i < 4; i++) of_warp[warp][lane % 4 * 2 + i % 2][group + i / 2 * 8] = sums[i];
  __syncthreads();

  const int row = threadIdx.x / kGemvLines, line = threadIdx.x % kGemvLines, output = blockIdx.x * each + line;
  if (row >= rows || line >= each || output >= outputs) return;
  const auto total = [&](int of_line) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kGemvWarps; i++) sum += of_warp[i][row][of_line];
    return bias ? sum + bias[matrix_row(of_line)] : sum;
  };
  store_as(dst_type, dst, row * dst_stride + output, activated(activation, total(line), gated ? total(line + each) : 0.0f));
}

// Grid: one block for each kGemvLines rows of the matrix. inputs and the strides of x and w are multiples of 8.
// bias may be null.
#define GEMV_KERNEL(name, type)                                                                                          \
  extern "C" __global__ void __launch_bounds__(kGemvWarps* kWarp, 3)                                                     \
      name(void* dst, int64_t dst_stride, int dst_type, const uint16_t* x, int x_stride, int rows, const uint16_t* w,    \
           int w_stride, int inputs, int outputs, const float* bias, int activation) {                                   \
    gemv<type>(dst, dst_stride, dst_type, x, x_stride, rows, w, w_stride, inputs, outputs, bias, activation);            \
  }

GEMV_KERNEL(gemv_float16, kF16)
GEMV_KERNEL(gemv_bfloat16, kBF16)
