// Split-KV attention for spans of one row. A KV head is read once for up to 16
// query heads. The host cuts long contexts into Pieces, so that even one row fills the GPU.
#pragma once

#include "attention_warp.cuh"

// A partial result is dim unnormalised sums, then their top and total, then padding
// that keeps those of 8 queries in different banks.
constexpr int kPartialExtra = 8;

// The host cuts a row without knowing the layer's window. This moves a cut to its
// like place among the pages that the window leaves, so that all pieces keep a share.
__device__ __forceinline__ int within_window(int cut, int length, int window) {
  const int skipped = greater(length - window, 0) / kPage * kPage;
  if (skipped == 0 || cut == length) return cut;
  return skipped + (int)((int64_t)cut * (length - skipped) / length) / kPage * kPage;
}

// A block takes one Piece for the queries of one KV head. Each warp streams every
// fourth page through stages of its own, so warps meet only at the end.
template <int Dim, bool FP8>
__device__ __forceinline__ void decode(void* dst, int64_t dst_stride, int dst_type, const float* qkv, int64_t qkv_stride,
                                       const uint16_t* cache, const Piece* pieces, const int* page_table, int kv_heads,
                                       int group, int skew, float scale, int window, int heads, float* partials,
                                       float value_scale) {
  constexpr int kStep = kAttentionWarps * kPage, kPartial = Dim + kPartialExtra;
  constexpr int kWarpFloats = kAttentionStages * sizeof(SharedPage<Dim>) / sizeof(float);
  static_assert(kQueries * kPartial <= kWarpFloats, "a warp's results reuse its stages");

  let_next_start();
  if (FP8) scale *= kE4M3PerHalf;
  Piece piece = pieces[blockIdx.y];
  const int kv_head = blockIdx.x % kv_heads, warp = threadIdx.x / kWarp;
  const int head = greater(kv_head * group - skew, 0) + (int)blockIdx.x / kv_heads * kQueries;
  const int count = lesser(lesser((kv_head + 1) * group - skew, heads) - head, kQueries);
  if (piece.begin == piece.end || count <= 0) return await_previous();
  piece.begin = within_window(piece.begin, piece.length, window);
  piece.end = within_window(piece.end, piece.length, window);

  // FP8 pages fill only half of a warp's memory, but its results need more than that.
  SharedPage<Dim>* memory = reinterpret_cast<SharedPage<Dim>*>(dynamic_shared()) + warp * kAttentionStages;
  SharedPage<Dim, FP8>* stages = reinterpret_cast<SharedPage<Dim, FP8>*>(memory);
  const Sequence<Dim, FP8> sequence = {cache, page_table + piece.pages, kv_heads, kv_head, piece.end};
  const int begin = piece.begin + warp * kPage;
  const int first_pages[kAttentionStages] = {sequence.page(begin), sequence.page(begin + kStep)};
  int next_page = sequence.page(begin + kAttentionStages * kStep);
  await_previous();
#pragma unroll
  for (int s = 0; s < kAttentionStages; s++) {
    if (begin + s * kStep < piece.end) sequence.fetch(stages[s], first_pages[s], begin + s * kStep);
    cp_async_commit();
  }
  WarpAttention<Dim> a;
  a.start(qkv + piece.row * qkv_stride + head * Dim, Dim, count);

  for (int first = begin, stage = 0; first < piece.end; first += kStep, stage ^= 1) {
    cp_async_wait<kAttentionStages - 1>();
    __syncwarp();
    const Visible visible = {piece.length - window - first, piece.end - first};
    a.template attend<1>(stages + stage, visible, visible, scale);
    __syncwarp();
    const int ahead = first + kAttentionStages * kStep;
    if (ahead < piece.end) sequence.fetch(stages[stage], next_page, ahead);
    cp_async_commit();
    next_page = sequence.page(ahead + kStep);
  }
  a.finish();

  float* results = reinterpret_cast<float*>(dynamic_shared());
#pragma unroll
  for (int i = 0; i < 2; i++) {
    if (a.query(i) >= count) continue;
    const int start = warp * kWarpFloats + a.query(i) * kPartial;
#pragma unroll
    for (int n = 0; n < Dim / 8; n++) store_as<2>(kF32, results, start + a.column(n), {{a.sums[n][2 * i], a.sums[n][2 * i + 1]}});
    if (a.column(0) == 0) store_as<2>(kF32, results, start + Dim, {{a.top[i], a.total[i]}});
  }
  __syncthreads();

  for (int at = threadIdx.x; at < count * Dim; at += kAttentionThreads) {
    const int query = at / Dim, col = at % Dim;
    const float* result = results + query * kPartial;
    float top = -FLT_MAX, total = 0, sum = 0;
#pragma unroll
    for (int w = 0; w < kAttentionWarps; w++) top = fmaxf(top, result[w * kWarpFloats + Dim]);
#pragma unroll
    for (int w = 0; w < kAttentionWarps; w++) {
      const float weight = exp2f(result[w * kWarpFloats + Dim] - top);
      total += weight * result[w * kWarpFloats + Dim + 1];
      sum += weight * result[w * kWarpFloats + col];
    }
    if (FP8) sum *= value_scale * kE4M3PerHalf;
    if (piece.slot < 0) {
      store_as(dst_type, dst, piece.row * dst_stride + head * Dim + at, sum / total);
    } else {
      float* partial = partials + ((int64_t)piece.slot * heads + head + query) * kPartial;
      partial[col] = sum;
      if (col == 0) store_as<2>(kF32, partial, Dim, {{top, total}});
    }
  }
}

// Grid: (kv_heads for every 16 query heads of a group, pieces). Dynamic shared memory: kAttentionStages float16 pages
// for each warp. skew, scale, window and value_scale are as for prefill. partials is [slot][heads] partial results.
#define DECODE_KERNEL(name, dim, fp8)                                                                                  \
  extern "C" __global__ void __launch_bounds__(kAttentionThreads, 3)                                                   \
      name(void* dst, int64_t dst_stride, int dst_type, const float* qkv, int64_t qkv_stride, const uint16_t* cache,   \
           const Piece* pieces, const int* page_table, int kv_heads, int group, int skew, float scale, int window,     \
           int heads, float* partials, float value_scale) {                                                            \
    decode<dim, fp8>(dst, dst_stride, dst_type, qkv, qkv_stride, cache, pieces, page_table, kv_heads, group, skew,     \
                     scale, window, heads, partials, value_scale);                                                     \
  }

DECODE_KERNEL(attend_decode_32, 32, false)
DECODE_KERNEL(attend_decode_64, 64, false)
DECODE_KERNEL(attend_decode_128, 128, false)
DECODE_KERNEL(attend_decode_32_fp8, 32, true)
DECODE_KERNEL(attend_decode_64_fp8, 64, true)
DECODE_KERNEL(attend_decode_128_fp8, 128, true)

// Grid: (heads, merges), with a thread for each dimension.
extern "C" __global__ void attend_merge(void* dst, int64_t dst_stride, int dst_type, const float* partials, const Merge* merges) {
  let_next_start();
  const Merge merge = merges[blockIdx.y];
  await_previous();
  if (merge.count == 0) return;
  const int dim = blockDim.x, head = blockIdx.x, col = threadIdx.x;
  const int64_t step = (int64_t)gridDim.x * (dim + kPartialExtra);
  partials += merge.slot * step + head * (dim + kPartialExtra);

  float top = -FLT_MAX, total = 0, sum = 0;
  for (int i = col; i < merge.count; i += dim) top = fmaxf(top, partials[i * step + dim]);
  top = block_reduce(top, Max());
#pragma unroll 8
  for (int i = 0; i < merge.count; i++) {
    const Pack<float, 2> top_and_total = load_floats<2>(partials + i * step + dim);
    const float weight = exp2f(top_and_total.at[0] - top);
    total += weight * top_and_total.at[1];
    sum += weight * partials[i * step + col];
  }
  store_as(dst_type, dst, merge.row * dst_stride + head * dim + col, sum / total);
}
