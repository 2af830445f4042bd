// The bias and the activation that follow a matrix multiplication.
#pragma once

#include "types.cuh"

// The values of device.Activation.
enum { kIdentity, kGELU, kGELUTanh, kGatedSiLU, kGatedGELUTanh, kGatedClampedSiLU, kGatedGELU };

__device__ __forceinline__ bool is_gated(int activation) { return activation >= kGatedSiLU; }

// The fast division is within 2 ulp, and has no branch.
__device__ __forceinline__ float silu(float x) { return __fdividef(x, 1.0f + expf(-x)); }

__device__ __forceinline__ float gelu_tanh(float x) {
  return x * (0.5f * (1.0f + tanhf(0.79788456080286536f * (x + 0.044715f * x * x * x))));
}

// Every gated activation but kGatedGELU is g * sigmoid(slope*g + cubic*g^3) * (u + shift), of a gate and an up that are clamped.
// So a kernel that ends with many outputs needs no branch for each. For GELU, (1 + tanh t) / 2 is sigmoid 2t.
struct Gating {
  float limit, slope, cubic, shift;

  __device__ __forceinline__ explicit Gating(int activation) {
    const bool clamped = activation == kGatedClampedSiLU, gelu = activation == kGatedGELUTanh;
    limit = clamped ? 7.0f : INFINITY;
    slope = clamped ? 1.702f : gelu ? 1.5957691216057308f : 1.0f;
    cubic = gelu ? 1.5957691216057308f * 0.044715f : 0.0f;
    shift = clamped ? 1.0f : 0.0f;
  }

  // The comparisons keep a NaN, which fminf would not.
  __device__ __forceinline__ float operator()(float gate, float up) const {
    const float g = gate > limit ? limit : gate, u = up > limit ? limit : up < -limit ? -limit : up;
    return __fdividef(g, 1.0f + expf(-(slope + cubic * g * g) * g)) * (u + shift);
  }
};

// up counts only if the activation is gated.
__device__ __forceinline__ float activated(int activation, float x, float up) {
  if (is_gated(activation) && activation != kGatedGELU) return Gating(activation)(x, up);
  if (activation == kGELU || activation == kGatedGELU) {
    return x * (0.5f * (1.0f + erff(x * 0.70710678118654752f))) * (activation == kGELU ? 1.0f : up);
  }
  if (activation == kGELUTanh) return gelu_tanh(x);
  return x;
}

template <int W>
__device__ __forceinline__ Pack<float, W> load_biased(const void* src, int src_type, const float* bias, int col) {
  const Pack<float, W> sums = load_pack<W>(src_type, src, col);
  return bias ? plus(sums, load_floats<W>(bias + col)) : sums;
}

template <int W>
__device__ __forceinline__ void activate_row(void* dst, int64_t dst_start, int dst_type, const void* src, int src_type,
                                             const float* bias, int cols, int activation) {
  const int col = (blockIdx.y * blockDim.x + threadIdx.x) * W;
  if (col >= cols) return;
  Pack<float, W> values = load_biased<W>(src, src_type, bias, col), ups = {};
  if (is_gated(activation)) ups = load_biased<W>(src, src_type, bias, cols + col);
#pragma unroll
  for (int i = 0; i < W; i++) values.at[i] = activated(activation, values.at[i], ups.at[i]);
  store_as<W>(dst_type, dst, dst_start + col, values);
}

// Grid: (rows, enough for a thread per width columns). A gated row of src holds cols gates and then cols ups;
// any other may be that of dst. bias may be null. width is 4 if every row is aligned for it, else 1.
extern "C" __global__ void activate(void* dst, int64_t dst_stride, int dst_type, const void* src, int64_t src_stride, int src_type,
                                    const float* bias, int cols, int activation, int width) {
  take_turn();
  src = element(src_type, src, blockIdx.x * src_stride);
  if (width == 4) {
    activate_row<4>(dst, blockIdx.x * dst_stride, dst_type, src, sum_type(src_type), bias, cols, activation);
  } else {
    activate_row<1>(dst, blockIdx.x * dst_stride, dst_type, src, sum_type(src_type), bias, cols, activation);
  }
}
