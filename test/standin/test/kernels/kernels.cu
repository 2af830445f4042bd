// Kernels that keep or, when told to, break one rule each.
#include <cuda_fp16.h>
#include <stdint.h>

#include <ptx.cuh>

#define KERNEL extern "C" __global__ void

constexpr unsigned kAll = 0xffffffff;

KERNEL store(float* p, int at, float value) { p[at] = value; }
KERNEL load(float* out, const float* p, int at) { *out = p[at]; }
KERNEL increment(float* p) { p[blockIdx.x * blockDim.x + threadIdx.x] += 1; }
KERNEL load_vector(float4* out, const float* p, int at) { *out = *reinterpret_cast<const float4*>(p + at); }
KERNEL spin(const volatile int* word) { while (*word) continue; }
KERNEL await_below(unsigned threads) { if (threadIdx.x < threads) await_previous(); }
KERNEL __launch_bounds__(2 * 32) bounded() {}

KERNEL number_blocks(int* order, int* next) {
  order[(blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x] = atomicAdd(next, 1);
}

// Thread t takes the number of thread t ^ distance. sync is 0 for none, 1 for the warp, 2 for the block.
KERNEL exchange(float* out, int distance, int sync) {
  __shared__ float numbers[128];
  numbers[threadIdx.x] = threadIdx.x;
  if (sync == 1) __syncwarp();
  if (sync == 2) __syncthreads();
  out[threadIdx.x] = numbers[threadIdx.x ^ distance];
}

// All read what one thread wrote, so without the barrier only some orders of warps go wrong.
KERNEL announce(float* out, int writer, int sync) {
  __shared__ float word;
  if (threadIdx.x == writer) word = 1;
  if (sync) __syncthreads();
  out[blockIdx.x * blockDim.x + threadIdx.x] = word;
}

// A second round overwrites the word with the same value, so no result can show a missing barrier.
KERNEL reuse(float* out, int sync) {
  __shared__ volatile float word;
  for (int round = 0; round < 2; round++) {
    if (threadIdx.x == 0) word = 1;
    __syncthreads();
    out[threadIdx.x] = word;
    if (sync) __syncthreads();
  }
}

KERNEL count(int* out, int sync) {
  __shared__ int total;
  if (threadIdx.x == 0) total = 0;
  if (sync) __syncthreads();
  out[threadIdx.x] = atomicAdd(&total, 1);
}

KERNEL touch_shared(float* out, int at, int dynamic) {
  __shared__ float fixed[256];
  if (dynamic) {
    out[blockIdx.x] = reinterpret_cast<float*>(dynamic_shared())[at];
    reinterpret_cast<float*>(dynamic_shared())[at] = 1;
  } else {
    out[blockIdx.x] = fixed[at];
    fixed[at + threadIdx.x] = 1;
  }
}

KERNEL diverge(int* out, int how) {
  bool low = threadIdx.x % 32 < 16;
  if (how == 0) {
    if (threadIdx.x < 32) return;
    out[0] = __syncthreads_count(low);
  } else if (how == 1 && threadIdx.x < 32) {
    __syncthreads();
  } else if (how == 1) {
    __syncthreads();
  } else if (how == 2) {
    if (low) out[0] = __shfl_xor_sync(kAll, 1, 1);
    __syncthreads();
  } else if (how == 3) {
    out[0] = __shfl_xor_sync(0xffff, 1, 1);
  } else if (low) {
    float d[4] = {};
    mma_f16(d, {0, 0, 0, 0}, 0, 0);
    out[0] = d[0];
  }
}

KERNEL shuffles(int* out) {
  int lane = threadIdx.x;
  out[lane] = __shfl_sync(kAll, lane, 10, 8);
  out[32 + lane] = __shfl_up_sync(kAll, lane, 3, 16);
  out[64 + lane] = __shfl_down_sync(kAll, lane, 3, 16);
  out[96 + lane] = __shfl_xor_sync(kAll, lane, 5);
  out[128 + lane] = __ballot_sync(kAll, lane % 4 == 0);
  if (lane < 16) out[160 + lane] = __shfl_xor_sync(0xffff, lane, 16);
}

// Three copies, of which the first is not valid and the last not committed. out gets a word of
// each, after waits that leave two groups, one and none.
KERNEL copy_async(float* out, const float* in, int to, int from) {
  float* tile = reinterpret_cast<float*>(dynamic_shared());
  for (int i = 0; i < 12; i++) tile[i] = 5;
  cp_async_16(tile, nullptr, false);
  cp_async_commit();
  cp_async_16(tile + to, in + from, true);
  cp_async_commit();
  cp_async_16(tile + 8, in, true);
  cp_async_wait<2>();
  for (int i = 0; i < 3; i++) out[i] = tile[4 * i];
  cp_async_wait<1>();
  for (int i = 0; i < 3; i++) out[3 + i] = tile[4 * i];
  cp_async_wait<0>();
  for (int i = 0; i < 3; i++) out[6 + i] = tile[4 * i];
}

// c = a * b, all 16 x 16 and row-major. A skew misaligns the rows.
KERNEL multiply(float* c, const float* a, const float* b, int skew) {
  __shared__ __align__(16) __half tiles[2][16 * 16 + 8];
  int lane = threadIdx.x;
  for (int i = lane; i < 256; i += 32) tiles[0][i] = __float2half(a[i]), tiles[1][i] = __float2half(b[i]);
  __syncwarp();
  uint32_t left[4], right[4];
  int row = lane % 16 * 16 + lane / 16 * 8 + skew;
  ldmatrix_x4(left, &tiles[0][row]);
  ldmatrix_x4_trans(right, &tiles[1][row]);
  for (int half = 0; half < 2; half++) {
    float d[4] = {1, 1, 1, 1};
    mma_f16(d, left, right[2 * half], right[2 * half + 1]);
    for (int i = 0; i < 4; i++) c[(lane / 4 + i / 2 * 8) * 16 + half * 8 + lane % 4 * 2 + i % 2] = d[i] - 1;
  }
}

// It needs more registers than 1,024 threads can have.
KERNEL hungry(float* p, int rounds) {
  float kept[96];
#pragma unroll
  for (int i = 0; i < 96; i++) kept[i] = p[i];
  for (int round = 0; round < rounds; round++) {
#pragma unroll
    for (int i = 0; i < 96; i++) kept[i] = kept[i] * kept[(i + 1) % 96] + 1;
  }
#pragma unroll
  for (int i = 0; i < 96; i++) p[i] = kept[i];
}
