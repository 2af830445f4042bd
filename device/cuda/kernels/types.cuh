// What every kernel needs: its turn, and loads and stores of elements whose type is known only at run time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <float.h>
#include <math.h>
#include <ptx.cuh>
#include <stdint.h>

// The values of device.DType.
enum { kF32 = 1, kF16 = 2, kBF16 = 3, kE4M3 = 4 };

constexpr float kLog2E = 1.44269504088896340736f;

// Begins a kernel that has nothing to do ahead of its turn.
__device__ __forceinline__ void take_turn() {
  let_next_start();
  await_previous();
}

// W elements that move in one access, so their address is a multiple of their size.
template <typename T, int W>
struct alignas(sizeof(T) * W) Pack {
  T at[W];
};

template <int W>
__device__ __forceinline__ Pack<float, W> load_floats(const float* from) {
  return *reinterpret_cast<const Pack<float, W>*>(from);
}

template <int W>
__device__ __forceinline__ Pack<float, W> plus(Pack<float, W> a, const Pack<float, W>& b) {
#pragma unroll
  for (int i = 0; i < W; i++) a.at[i] += b.at[i];
  return a;
}

__device__ __forceinline__ float load_as(int type, const void* base, int64_t index) {
  if (type == kF32) return static_cast<const float*>(base)[index];
  if (type == kF16) return __half2float(static_cast<const __half*>(base)[index]);
  return __bfloat162float(static_cast<const __nv_bfloat16*>(base)[index]);
}

template <int W>
__device__ __forceinline__ Pack<float, W> load_pack(int type, const void* base, int64_t index) {
  if (type == kF32) return load_floats<W>(static_cast<const float*>(base) + index);
  const Pack<uint16_t, W> bits = *reinterpret_cast<const Pack<uint16_t, W>*>(static_cast<const uint16_t*>(base) + index);
  Pack<float, W> values;
#pragma unroll
  for (int i = 0; i < W; i++) {
    values.at[i] = type == kF16 ? __half2float(__ushort_as_half(bits.at[i])) : __uint_as_float((uint32_t)bits.at[i] << 16);
  }
  return values;
}

// Is the type of a tensor of sums, which device.Device's SumType keeps to these two.
__device__ __forceinline__ int sum_type(int type) { return type == kF32 ? kF32 : kBF16; }

// Is the address of an element.
template <typename Void>
__device__ __forceinline__ Void* element(int type, Void* base, int64_t index) {
  return (Void*)((const char*)base + index * (type == kF32 ? 4 : 2));
}

// Rounds to nearest even.
template <int W>
__device__ __forceinline__ void store_as(int type, void* base, int64_t index, const Pack<float, W>& values) {
  if (type == kF32) {
    *reinterpret_cast<Pack<float, W>*>(static_cast<float*>(base) + index) = values;
    return;
  }
  Pack<uint16_t, W> bits;
#pragma unroll
  for (int i = 0; i < W; i++) {
    bits.at[i] = type == kF16 ? __half_as_ushort(__float2half_rn(values.at[i]))
                              : __bfloat16_as_ushort(__float2bfloat16_rn(values.at[i]));
  }
  *reinterpret_cast<Pack<uint16_t, W>*>(static_cast<uint16_t*>(base) + index) = bits;
}

__device__ __forceinline__ void store_as(int type, void* base, int64_t index, float value) {
  store_as<1>(type, base, index, Pack<float, 1>{{value}});
}

// Is pair_f16 or pair_bf16.
template <int Type>
__device__ __forceinline__ uint32_t pair_as(float low, float high) {
  return Type == kF16 ? pair_f16(low, high) : pair_bf16(low, high);
}

// Is mma_f16 or mma_bf16.
template <int Type>
__device__ __forceinline__ void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if (Type == kF16) {
    mma_f16(d, a, b0, b1);
  } else {
    mma_bf16(d, a, b0, b1);
  }
}

__device__ __forceinline__ float logistic(float x) { return 1.0f / (1.0f + expf(-x)); }

template <typename T>
__device__ __forceinline__ T lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
__device__ __forceinline__ T greater(T a, T b) {
  return b > a ? b : a;
}
