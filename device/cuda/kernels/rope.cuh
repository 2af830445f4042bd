// The norm and the rotation of queries and keys, fused with the write of keys and values.
#pragma once

#include "cache.cuh"
#include "reduce.cuh"

constexpr int kRopeHeads = 4;  // that share a warp, and so its sines and cosines

// Two dimensions of a head that one lane takes together. high is past the head if low has no partner.
struct Pair {
  int low, high;
};

// A head's first pairs are the rotary ones. The others only share out the remaining dimensions.
__device__ __forceinline__ Pair pair_at(int index, int pairs, int rotary_pairs, bool interleaved) {
  if (index >= rotary_pairs) return {rotary_pairs + index, pairs + index};
  return interleaved ? Pair{2 * index, 2 * index + 1} : Pair{index, index + rotary_pairs};
}

// Type is that of qkv.
template <bool FP8, int Type>
__device__ __forceinline__ void rotate_and_store(void* qkv, int64_t qkv_stride, void* cache, int cache_type,
                                                 const float* inv_freq, int rotary_pairs, int interleaved,
                                                 float rotary_scale, const float* query_gain, const float* key_gain,
                                                 float eps, int norm_values, const Row* rows, const int* page_table,
                                                 int heads, int kv_heads, int dim, bool latent, float key_scale, float value_scale) {
  const int lane = threadIdx.x % kWarp, first = (blockIdx.y * blockDim.x + threadIdx.x) / kWarp * kRopeHeads;
  const int pairs = (dim + 1) / 2, first_value = heads + kv_heads, all_heads = first_value + (latent ? 0 : kv_heads);
  let_next_start();
  const int position = rows[blockIdx.x].position;
  const int page = position < 0 ? 0 : page_table[rows[blockIdx.x].pages + position / kPage];
  await_previous();
  if (first >= all_heads || position < 0) return;
  void* mine = element(Type, qkv, blockIdx.x * qkv_stride + first * dim);

  float scales[kRopeHeads] = {};
  const int normed_heads = norm_values ? all_heads : first_value;
  if (query_gain && first < normed_heads) {
    for (int col = lane; col < dim; col += kWarp) {
#pragma unroll
      for (int i = 0; i < kRopeHeads; i++) {
        const float value = first + i < normed_heads ? load_as(Type, mine, i * dim + col) : 0.0f;
        scales[i] = fmaf(value, value, scales[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kRopeHeads; i++) scales[i] = 1.0f / sqrtf(warp_reduce(scales[i], Sum()) / dim + eps);
    __syncwarp();  // lanes go on to write what others have read
  }

  for (int index = lane; index < pairs; index += kWarp) {
    const Pair pair = pair_at(index, pairs, rotary_pairs, interleaved);
    const int low = pair.low, high = lesser(pair.high, dim - 1);
    const bool paired = pair.high < dim, rotated = index < rotary_pairs;
    float re[kRopeHeads], im[kRopeHeads];
#pragma unroll
    for (int i = 0; i < kRopeHeads; i++) {
      const bool exists = first + i < all_heads;
      re[i] = exists ? load_as(Type, mine, i * dim + low) : 0.0f;
      im[i] = exists && paired ? load_as(Type, mine, i * dim + high) : 0.0f;
    }
    float sine = 0, cosine = 1;
    if (rotated) {
      // The angle is rounded to float32, as it was in training.
      sincosf((float)position * inv_freq[index], &sine, &cosine);
      sine *= rotary_scale;
      cosine *= rotary_scale;
    }

#pragma unroll
    for (int i = 0; i < kRopeHeads; i++) {
      const int head = first + i;
      float a = re[i], b = im[i];
      if (head < first_value && (query_gain || rotated)) {
        if (query_gain) {
          const float* gain = head < heads ? query_gain : key_gain;
          re[i] = re[i] * scales[i] * gain[low];
          im[i] = im[i] * scales[i] * gain[high];
        }
        // These are fused by hand, so that a head rounds alike in each of a warp's places.
        a = fmaf(re[i], cosine, -(im[i] * sine));
        b = fmaf(im[i], cosine, re[i] * sine);
        if (head < heads) store_as(Type, mine, i * dim + low, a);
        if (head < heads && paired) store_as(Type, mine, i * dim + high, b);
      }
      if (head >= heads && head < all_heads) {
        const bool is_value = head >= first_value;
        const int64_t at = page_start(page, kv_heads, head - (is_value ? first_value : heads), dim, latent) +
                           ((is_value ? kPage : 0) + position % kPage) * dim;
        if (is_value && norm_values) {
          a *= scales[i];
          b *= scales[i];
        }
        const float scale = is_value ? value_scale : key_scale;
        store_cached<FP8>(cache_type, cache, at + low, a, scale);
        if (paired) store_cached<FP8>(cache_type, cache, at + high, b, scale);
      }
    }
  }
}

// Grid: (rows, enough for a warp per kRopeHeads heads of qkv). Both gains are null if nothing is
// normalised. kv_heads is 0 if qkv has only queries.
// inv_freq has rotary_pairs entries, which may be none. The last two scales are an FP8 cache's.
#define ROPE_KERNEL(name, fp8, type)                                                                                   \
  extern "C" __global__ void __launch_bounds__(256, 4)                                                                 \
      name(void* qkv, int64_t qkv_stride, void* cache, int cache_type, const float* inv_freq, int rotary_pairs,        \
           int interleaved, float rotary_scale, const float* query_gain, const float* key_gain, float eps,             \
           int norm_values, const Row* rows, const int* page_table, int heads, int kv_heads, int dim, int latent,      \
           float key_scale, float value_scale) {                                                                       \
    rotate_and_store<fp8, type>(qkv, qkv_stride, cache, cache_type, inv_freq, rotary_pairs, interleaved, rotary_scale, \
                                query_gain, key_gain, eps, norm_values, rows, page_table, heads, kv_heads, dim,        \
                                latent, key_scale, value_scale);                                                       \
  }

ROPE_KERNEL(rope, false, kF32)
ROPE_KERNEL(rope_fp8, true, kF32)
ROPE_KERNEL(rope_bfloat16, false, kBF16)
ROPE_KERNEL(rope_fp8_bfloat16, true, kBF16)
