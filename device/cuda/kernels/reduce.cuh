// Reductions in a fixed order. Blocks are one-dimensional and made of whole
// warps. Every thread takes part, and every thread gets the same bits.
#pragma once

#include "types.cuh"

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

struct Sum {
  template <typename T>
  __device__ __forceinline__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <typename T>
  __device__ __forceinline__ T operator()(T a, T b) const {
    return greater(a, b);
  }
};

// Reduces over each aligned group of Lanes lanes.
template <int Lanes = kWarp, typename T, typename Op>
__device__ __forceinline__ T warp_reduce(T value, Op op) {
#pragma unroll
  for (int step = Lanes / 2; step > 0; step /= 2) value = op(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

// Is also a barrier for the block.
template <typename T, typename Op>
__device__ __forceinline__ T block_reduce(T value, Op op) {
  __shared__ T of_warp[kWarp];
  value = warp_reduce(value, op);
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  if (blockDim.x == kWarp * kWarp) {
    value = warp_reduce(of_warp[threadIdx.x % kWarp], op);
  } else {
    value = of_warp[0];
    for (unsigned w = 1; w < blockDim.x / kWarp; w++) value = op(value, of_warp[w]);
  }
  __syncthreads();
  return value;
}

// Is the sum of the values of the threads below this one.
template <typename T>
__device__ __forceinline__ T block_prefix(T value) {
  __shared__ T of_warp[kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  for (int step = 1; step < kWarp; step *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, step);
    if (lane >= step) value += below;
  }
  if (lane == kWarp - 1) of_warp[warp] = value;
  value = __shfl_up_sync(kAllLanes, value, 1);
  if (lane == 0) value = 0;
  __syncthreads();
  for (int w = 0; w < warp; w++) value += of_warp[w];
  __syncthreads();
  return value;
}
