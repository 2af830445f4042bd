// Operands in shared memory for Hopper's wgmma, which a warpgroup of 4 warps issues together.
#pragma once

#include <ptx.cuh>

#include "reduce.cuh"

constexpr int kWgmmaThreads = 8 * kWarp;  // two warpgroups, of 64 rows each
// SharedRows of 128 bytes have the swizzle that wgmma expects if they start at a multiple of this. A launch adds room for that.
constexpr int kWgmmaAlign = 1024;

// Begins a kernel whose body needs wgmma. Other code of it, such as what a driver makes of the PTX, must not pass for having run.
__device__ __forceinline__ void take_turn_on_hopper() {
  take_turn();
  if (!kHasWgmma) __trap();
}

template <typename T>
__device__ __forceinline__ T* aligned_shared() {
  return reinterpret_cast<T*>(dynamic_shared() + (0u - shared_address(dynamic_shared())) % kWgmmaAlign);
}

// Describes such rows from a row that is a multiple of 8, and from a byte within it. If the rows are
// the product's inputs, and not its outputs, the next 64 outputs lie a further so many bytes on.
__device__ __forceinline__ uint64_t describe_rows(const void* rows, int row, int byte, int next_outputs = 16) {
  constexpr uint64_t kSwizzle128 = 1, kEightRows = 1024;
  const uint32_t start = (shared_address(rows) + row * 128 + byte) & 0x3ffff;
  return kSwizzle128 << 62 | kEightRows >> 4 << 32 | (uint64_t)(next_outputs >> 4) << 16 | start >> 4;
}
