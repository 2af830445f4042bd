// Attention in ordinary float32 arithmetic, for any head size, cache type and scoring.
// It shares no loops with the tensor-core kernels, whose fallback it is.
#pragma once

#include <ptx.cuh>

#include "cache.cuh"
#include "reduce.cuh"

constexpr int kPlainKeys = 64;  // in a step, and threads in a block

template <bool FP8>
__device__ __forceinline__ void attend_plainly(void* dst, int64_t dst_stride, int dst_type, const void* qkv, int64_t qkv_stride,
                                               int qkv_type, const void* cache, int cache_type, const Row* rows,
                                               const int* page_table, int kv_heads, int group, int skew, int dim,
                                               bool latent, float scale, float soft_cap, const float* sinks, int window,
                                               const uint32_t* chosen, int64_t chosen_stride, float value_scale,
                                               const float* bias, int64_t bias_stride, int bias_reach) {
  take_turn();
  __shared__ float weights[kPlainKeys];
  __shared__ int64_t value_starts[kPlainKeys];
  float* query = reinterpret_cast<float*>(dynamic_shared());
  float* sums = query + dim;

  const Row row = rows[blockIdx.x];
  if (row.position < 0) return;
  const int thread = threadIdx.x, head = blockIdx.y, kv_head = (head + skew) / group;
  for (int i = thread; i < dim; i += kPlainKeys) {
    query[i] = load_as(qkv_type, qkv, blockIdx.x * qkv_stride + head * dim + i);
    sums[i] = 0;
  }
  __syncthreads();

  float top = -FLT_MAX, total = 0;
  if (sinks) {
    // A sink is a position that has been taken in already, with a value of zero.
    top = sinks[head] * kLog2E;
    total = 1;
  }
  const int end = lesser(row.end, row.position + window);
  for (int first = greater(row.position + 1 - window, 0); first < end; first += kPlainKeys) {
    const int keys = lesser(kPlainKeys, end - first), position = first + thread;
    float score = -INFINITY;
    if (thread < keys) {
      const int page = page_table[row.pages + position / kPage];
      const int64_t key = page_start(page, kv_heads, kv_head, dim, latent) + position % kPage * dim;
      value_starts[thread] = key + (latent ? 0 : kPage * dim);
      score = 0;
      for (int i = 0; i < dim; i++) score += query[i] * load_cached<FP8>(cache_type, cache, key + i);
      score *= scale;
      if (soft_cap != 0) score = soft_cap * tanhf(score / soft_cap);
      if (bias) score += kLog2E * bias[head * bias_stride + lesser(greater(position - row.position + bias_reach, 0), 2 * bias_reach)];
      const int block = position / kIndexBlock;
      if (chosen && (chosen[blockIdx.x * chosen_stride + block / 32] >> block % 32 & 1) == 0) score = -INFINITY;
    }
    const float new_top = fmaxf(top, block_reduce(score, Max())), shrink = exp2f(top - new_top);
    top = new_top;
    weights[thread] = exp2f(score - top);
    __syncthreads();

    total *= shrink;
    for (int k = 0; k < keys; k++) total += weights[k];
    for (int i = thread; i < dim; i += kPlainKeys) {
      float sum = 0;
      for (int k = 0; k < keys; k++) sum += weights[k] * load_cached<FP8>(cache_type, cache, value_starts[k] + i);
      sums[i] = sums[i] * shrink + sum;
    }
    __syncthreads();
  }
  for (int i = thread; i < dim; i += kPlainKeys) {
    if (FP8) sums[i] *= value_scale;
    store_as(dst_type, dst, blockIdx.x * dst_stride + head * dim + i, sums[i] / total);
  }
}

// Grid: (rows, heads). Dynamic shared memory: 2*dim floats. Query head h reads KV
// head (h+skew)/group. The parameters from scale on are those of device.Scoring, except that
//   - scale and soft_cap are multiplied by log2(e), so that a weight is 2 to the power of its score;
//   - scale is also multiplied by the scale of an FP8 cache's keys, and value_scale is that of its values;
//   - sinks, chosen and bias are null if there are none, and a row of bias has 2*bias_reach+1 entries;
//   - no window is one that is longer than any sequence.
#define ATTEND_PLAIN_KERNEL(name, fp8)                                                                                 \
  extern "C" __global__ void __launch_bounds__(kPlainKeys, 16)                                                         \
      name(void* dst, int64_t dst_stride, int dst_type, const void* qkv, int64_t qkv_stride, int qkv_type,             \
           const void* cache, int cache_type, const Row* rows, const int* page_table, int kv_heads, int group,         \
           int skew, int dim, int latent, float scale, float soft_cap, const float* sinks, int window,                 \
           const uint32_t* chosen, int64_t chosen_stride, float value_scale, const float* bias, int64_t bias_stride,   \
           int bias_reach) {                                                                                           \
    attend_plainly<fp8>(dst, dst_stride, dst_type, qkv, qkv_stride, qkv_type, cache, cache_type, rows, page_table,     \
                        kv_heads, group, skew, dim, latent, scale, soft_cap, sinks, window, chosen, chosen_stride,     \
                        value_scale, bias, bias_stride, bias_reach);                                                   \
  }

ATTEND_PLAIN_KERNEL(attend_plain, false)
ATTEND_PLAIN_KERNEL(attend_plain_fp8, true)
