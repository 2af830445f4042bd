// Gated DeltaNet in float32, position by position. For a decoding row it reads and writes the matrix once.
#pragma once

#include "delta_head.cuh"

struct RecurrentShared {
  Quad parts[kDeltaParts][kWarp];  // a row's query, key and value, before their norms
  // Each warp's share of the products of the matrix with the key, and with the query.
  Quad recalled[kDeltaWarps][kWarp], answered[kDeltaWarps][kWarp];
};

__device__ __forceinline__ float warp_dot(const Quad& a, const Quad& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 4; i++) sum += a.at[i] * b.at[i];
  return warp_reduce(sum, Sum());
}

__device__ __forceinline__ void convolve_row(const DeltaHead& h, int row, RecurrentShared& shared) {
  for (int part = threadIdx.x / kWarp; part < kDeltaParts; part += blockDim.x / kWarp) {
    Quad inputs[kConvTaps] = {}, taps[kConvTaps] = {};
    if (h.first_column() < h.width(part)) {
      h.load_taps(taps, part);
#pragma unroll
      for (int tap = 0; tap < kConvTaps; tap++) inputs[tap] = h.input(part, row - kPastRows + tap);
    }
    shared.parts[part][threadIdx.x % kWarp] = convolved(inputs, taps);
  }
}

// A warp holds kDeltaStrip rows of the matrix in registers, and each of its lanes four of their columns.
// The query meets the matrix before the update, so that one sum over the warps serves for both products.
__device__ __forceinline__ void delta_recurrent_span(const DeltaHead& h) {
  __shared__ RecurrentShared shared;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, warps = blockDim.x / kWarp;
  const int corner = warp * kDeltaStrip * h.value_dim + h.first_column();
  const bool holds = h.first_column() < h.value_dim;
  const float* queries = reinterpret_cast<const float*>(shared.parts[kQueryPart]) + warp * kDeltaStrip;
  const float* keys = reinterpret_cast<const float*>(shared.parts[kKeyPart]) + warp * kDeltaStrip;

  Quad strip[kDeltaStrip] = {};
  if (holds && h.span.position > 0) {
#pragma unroll
    for (int r = 0; r < kDeltaStrip; r++) strip[r] = load_floats<4>(h.matrix(h.span.from) + corner + r * h.value_dim);
  }
  for (int row = 0; row < h.span.count; row++) {
    const float decay = expf(h.log_decay(row)), beta = h.beta(row);
    convolve_row(h, row, shared);
    __syncthreads();

    Quad recalled = {}, answered = {};
#pragma unroll
    for (int r = 0; r < kDeltaStrip; r++) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        recalled.at[i] += keys[r] * strip[r].at[i];
        answered.at[i] += queries[r] * strip[r].at[i];
      }
    }
    shared.recalled[warp][lane] = recalled;
    shared.answered[warp][lane] = answered;
    __syncthreads();

    const Quad key = shared.parts[kKeyPart][lane];
    const float key_scale = h.key_scale(warp_dot(key, key));
    recalled = {};
    for (int w = 0; w < warps; w++) recalled = plus(recalled, shared.recalled[w][lane]);
    Quad change = shared.parts[kValuePart][lane];
#pragma unroll
    for (int i = 0; i < 4; i++) change.at[i] = (change.at[i] - decay * key_scale * recalled.at[i]) * beta * key_scale;
#pragma unroll
    for (int r = 0; r < kDeltaStrip; r++) {
#pragma unroll
      for (int i = 0; i < 4; i++) strip[r].at[i] = strip[r].at[i] * decay + keys[r] * change.at[i];
    }

    if (warp == 0) {
      const Quad query = shared.parts[kQueryPart][lane];
      const float query_scale = h.query_scale(warp_dot(query, query)), overlap = warp_dot(query, key);
      answered = {};
      for (int w = 0; w < warps; w++) answered = plus(answered, shared.answered[w][lane]);
#pragma unroll
      for (int i = 0; i < 4; i++) answered.at[i] = (answered.at[i] * decay + overlap * change.at[i]) * query_scale;
      h.finish(row, answered);
    }
    if (row + 1 < h.span.count) __syncthreads();
  }

  if (holds) {
#pragma unroll
    for (int r = 0; r < kDeltaStrip; r++) store_as<4>(kF32, h.matrix(h.span.to), corner + r * h.value_dim, strip[r]);
  }
  h.keep_past();
}
