// What the kernels of Gated DeltaNet share. In both, a block takes one head through one span. See device.DeltaNet.
#pragma once

#include "activation.cuh"
#include "batch.cuh"
#include "reduce.cuh"

constexpr int kConvTaps = 4, kPastRows = kConvTaps - 1;
constexpr int kDeltaDim = 128;   // the most dimensions of a key or value
constexpr int kDeltaStrip = 16;  // the rows or columns of a head's matrix that a warp holds
constexpr int kDeltaWarps = kDeltaDim / kDeltaStrip, kDeltaThreads = kDeltaWarps * kWarp;
constexpr float kDeltaEps = 1e-6f;

// Four neighbouring channels or columns. A warp takes a query, key or value at once, with a Quad in each lane.
using Quad = Pack<float, 4>;

// The parts of a head's input that pass through the convolution.
enum DeltaPart { kQueryPart, kKeyPart, kValuePart, kDeltaParts };

// Rows count from the span's first. A head's state is its inputs at the last kPastRows positions,
// each a query, a key and a value, and then its matrix, with a row for each dimension of a key.
struct DeltaHead {
  void* dst;
  int64_t dst_stride;
  int dst_type;
  const float* x;
  int64_t x_stride;
  float* states;
  int64_t state_stride;
  const float* conv;
  int64_t conv_stride;
  const float *rates, *step_biases, *gain;
  float eps;
  int sigmoid_gate, key_heads, group, skew, key_dim, value_dim;
  Span span;

  __device__ __forceinline__ int head() const { return blockIdx.x; }
  __device__ __forceinline__ int heads() const { return gridDim.x; }
  __device__ __forceinline__ int channels() const { return 2 * key_dim + value_dim; }
  __device__ __forceinline__ int width(int part) const { return part == kValuePart ? value_dim : key_dim; }
  __device__ __forceinline__ int first_column() const { return 4 * (threadIdx.x % kWarp); }

  __device__ __forceinline__ const float* row_of_x(int row) const { return x + (span.row + row) * x_stride; }
  __device__ __forceinline__ float* state(int slot) const {
    return states + slot * state_stride + head() * (kPastRows * channels() + key_dim * value_dim);
  }
  __device__ __forceinline__ float* matrix(int slot) const { return state(slot) + kPastRows * channels(); }

  // These follow device.DeltaHeads.Columns.
  __device__ __forceinline__ int column(int part) const {
    return part * key_heads * key_dim + (part == kValuePart ? head() * value_dim : (head() + skew) / group * key_dim);
  }
  __device__ __forceinline__ int gate_column() const { return column(kValuePart) + heads() * value_dim; }
  __device__ __forceinline__ int beta_column() const { return 2 * (key_heads * key_dim + heads() * value_dim) + head(); }

  // Is this lane's input at a row, which may lie before the span.
  __device__ __forceinline__ Quad input(int part, int row) const {
    if (row >= 0) return load_floats<4>(row_of_x(row) + column(part) + first_column());
    if (span.position == 0) return {};
    return load_floats<4>(state(span.from) + (kPastRows + row) * channels() + part * key_dim + first_column());
  }

  __device__ __forceinline__ void load_taps(Quad (&taps)[kConvTaps], int part) const {
#pragma unroll
    for (int tap = 0; tap < kConvTaps; tap++) taps[tap] = load_floats<4>(conv + tap * conv_stride + column(part) + first_column());
  }

  __device__ __forceinline__ float beta(int row) const { return logistic(row_of_x(row)[beta_column()]); }

  // It has a floor, far below any that matters, so that sums of these stay exact enough to subtract.
  __device__ __forceinline__ float log_decay(int row) const {
    const float step = row_of_x(row)[beta_column() + heads()] + step_biases[head()];
    return greater(-rates[head()] * (greater(step, 0.0f) + log1pf(expf(-fabsf(step)))), -64.0f);
  }

  // Is what a query or key with that sum of squares is multiplied by.
  __device__ __forceinline__ float key_scale(float squares) const { return rsqrtf(squares + kDeltaEps); }
  __device__ __forceinline__ float query_scale(float squares) const { return rsqrtf((squares + kDeltaEps) * key_dim); }

  // A whole warp calls this with a row's result, which is zero in lanes past the value's end.
  __device__ __forceinline__ void finish(int row, Quad result) const {
    const int col = first_column();
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) squares += result.at[i] * result.at[i];
    const float scale = rsqrtf(warp_reduce(squares, Sum()) / value_dim + eps);
    if (col >= value_dim) return;
    const Quad gains = load_floats<4>(gain + col), gates = load_floats<4>(row_of_x(row) + gate_column() + col);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float gate = __fdividef(sigmoid_gate ? 1.0f : gates.at[i], 1.0f + expf(-gates.at[i]));
      result.at[i] *= scale * gains.at[i] * gate;
    }
    store_as<4>(dst_type, dst, (span.row + row) * dst_stride + head() * value_dim + col, result);
  }

  // Stores the span's last inputs. The slot may be the one that it started from, so a barrier comes first.
  __device__ __forceinline__ void keep_past() const {
    for (int part = threadIdx.x / kWarp; part < kDeltaParts; part += blockDim.x / kWarp) {
      for (int i = 0; i < kPastRows && first_column() < width(part); i++) {
        store_as<4>(kF32, state(span.to), i * channels() + part * key_dim + first_column(), input(part, span.count - kPastRows + i));
      }
    }
  }
};

// inputs has a Quad for each tap.
__device__ __forceinline__ Quad convolved(const Quad* inputs, const Quad (&taps)[kConvTaps]) {
  Quad sums = {};
#pragma unroll
  for (int i = 0; i < 4; i++) {
#pragma unroll
    for (int tap = 0; tap < kConvTaps; tap++) sums.at[i] += inputs[tap].at[i] * taps[tap].at[i];
    sums.at[i] = silu(sums.at[i]);
  }
  return sums;
}
