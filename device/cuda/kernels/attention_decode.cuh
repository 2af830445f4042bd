// Split-KV attention for spans of one row. A KV head is read once for up to 16
// query heads. The host cuts long contexts into Pieces, so that even one row fills the GPU.
#pragma once

#include "attention_warp.cuh"

// The host cuts a row without knowing the layer's window. This moves a cut to its
// like place among the pages that the window leaves, so that all pieces keep a share.
__device__ __forceinline__ int within_window(int cut, int length, int window) {
  const int skipped = greater(length - window, 0) / kPage * kPage;
  if (skipped == 0 || cut == length) return cut;
  return skipped + (int)((int64_t)cut * (length - skipped) / length) / kPage * kPage;
}

// A block takes one Piece for the queries of one KV head. Each warp streams its part of every kPages-th page through
// stages of its own. Warps meet only to add the scores of a head's parts, and at the end.
template <typename H>
__device__ __forceinline__ void decode(void* dst, int64_t dst_stride, int dst_type, const void* qkv, int64_t qkv_stride, int qkv_type,
                                       const uint16_t* cache, const Piece* pieces, const int* page_table, int kv_heads,
                                       int group, int skew, float scale, float soft_cap, const float* sinks, int window,
                                       const uint32_t* chosen, int64_t chosen_stride, int heads, float* partials,
                                       float value_scale) {
  constexpr int kDim = H::kDim, kPart = H::kPart, kStep = H::kStep, kResult = kPart + kPartialExtra;
  constexpr int kWarpFloats = kAttentionStages * sizeof(Slab<H, false>) / sizeof(float);
  static_assert(kQueries * kResult <= kWarpFloats, "a warp's results reuse its stages");

  let_next_start();
  if (H::kFP8) scale *= kE4M3PerHalf;
  Piece piece = pieces[blockIdx.y];
  const int kv_head = blockIdx.x % kv_heads, warp = threadIdx.x / kWarp, part = warp % H::kParts;
  const int head = greater(kv_head * group - skew, 0) + (int)blockIdx.x / kv_heads * kQueries;
  const int count = lesser(lesser((kv_head + 1) * group - skew, heads) - head, kQueries);
  if (piece.begin == piece.end || count <= 0) return await_previous();
  const bool has_sinks = sinks && piece.begin == 0 && warp < H::kParts;
  piece.begin = within_window(piece.begin, piece.length, window);
  piece.end = within_window(piece.end, piece.length, window);

  // FP8 slabs fill only half of a warp's memory, but its results need more than that.
  Slab<H, false>* memory = reinterpret_cast<Slab<H, false>*>(dynamic_shared());
  Slab<H>* stages = reinterpret_cast<Slab<H>*>(memory + warp * kAttentionStages);
  Exchange<1>* exchange = reinterpret_cast<Exchange<1>*>(memory + kAttentionWarps * kAttentionStages) + (warp - part);
  const Sequence<H> sequence = {cache, page_table + piece.pages, kv_heads, kv_head, part, piece.end};
  const int lead = warp / H::kParts * kPage, begin = piece.begin + lead;
  const int first_pages[kAttentionStages] = {sequence.page(begin), sequence.page(begin + kStep)};
  int next_page = sequence.page(begin + kAttentionStages * kStep);
  await_previous();

  chosen = H::kSparse && chosen ? chosen + piece.row * chosen_stride : nullptr;
  constexpr uint32_t kPageBlocks = (1 << kPage / kIndexBlock) - 1;
  const auto fetch = [&](int stage, int page, int position) {
    if (position < piece.end) sequence.fetch(stages[stage], page, position, chosen_blocks(chosen, position) & kPageBlocks);
    cp_async_commit();
  };
#pragma unroll
  for (int s = 0; s < kAttentionStages; s++) fetch(s, first_pages[s], begin + s * kStep);
  WarpAttention<H> a;
  a.start(qkv, qkv_type, count, [&](int query) { return piece.row * qkv_stride + (head + query) * kDim + part * kPart; });
#pragma unroll
  for (int i = 0; i < 2; i++) {
    if (has_sinks && a.query(i) < count) a.add_sink(i, sinks[head + a.query(i)]);
  }

  // The warps of a head with parts share a barrier, so all take as many steps as the first.
  for (int first = begin, stage = 0; first - (H::kParts > 1 ? lead : 0) < piece.end; first += kStep, stage ^= 1) {
    const Visible visible = {piece.length - window - first, piece.end - first, first < piece.end ? chosen_blocks(chosen, first) : 0};
    const bool idle = (visible.blocks & kPageBlocks) == 0;
    cp_async_wait<kAttentionStages - 1>();
    __syncwarp();
    a.template attend<1>(idle, stages + stage, exchange + stage * kAttentionWarps, part, visible, visible, scale, soft_cap);
    __syncwarp();
    const int ahead = first + kAttentionStages * kStep;
    fetch(stage, next_page, ahead);
    next_page = sequence.page(ahead + kStep);
  }
  a.finish();

  float* results = reinterpret_cast<float*>(dynamic_shared());
#pragma unroll
  for (int i = 0; i < 2; i++) {
    if (a.query(i) >= count) continue;
    const int start = warp * kWarpFloats + a.query(i) * kResult;
    a.store(i, 1.0f, results, kF32, start);
    if (a.column(0) == 0) store_as<2>(kF32, results, start + kPart, {{a.top[i], a.total[i]}});
  }
  __syncthreads();

  for (int at = threadIdx.x; at < count * kDim; at += kAttentionThreads) {
    constexpr int kApart = H::kParts * kWarpFloats;  // the results of the warps that have the same part
    const int query = at / kDim, col = at % kDim;
    const float* result = results + col / kPart * kWarpFloats + query * kResult;
    float top = -FLT_MAX, total = 0, sum = 0;
#pragma unroll
    for (int w = 0; w < H::kPages; w++) top = fmaxf(top, result[w * kApart + kPart]);
#pragma unroll
    for (int w = 0; w < H::kPages; w++) {
      const float weight = exp2f(result[w * kApart + kPart] - top);
      total += weight * result[w * kApart + kPart + 1];
      sum += weight * result[w * kApart + col % kPart];
    }
    if (H::kFP8) sum *= value_scale * kE4M3PerHalf;
    if (piece.slot < 0) {
      store_as(dst_type, dst, piece.row * dst_stride + head * kDim + at, sum / total);
    } else {
      float* partial = partials + ((int64_t)piece.slot * heads + head + query) * (kDim + kPartialExtra);
      partial[col] = sum;
      if (col == 0) store_as<2>(kF32, partial, kDim, {{top, total}});
    }
  }
}

// Grid: (kv_heads for every 16 query heads of a group, pieces). Dynamic shared memory: kAttentionStages 16-bit slabs for each
// warp; then as many Exchanges, if the head has parts. partials is [slot][heads] partial results. The rest is as for prefill.
#define DECODE_KERNEL(name, dim, type, blocks)                                                                         \
  extern "C" __global__ void __launch_bounds__(kAttentionThreads, blocks)                                              \
      name(void* dst, int64_t dst_stride, int dst_type, const void* qkv, int64_t qkv_stride, int qkv_type,             \
           const uint16_t* cache, const Piece* pieces, const int* page_table, int kv_heads, int group, int skew,       \
           float scale, float soft_cap, const float* sinks, int window, const uint32_t* chosen, int64_t chosen_stride, \
           int heads, float* partials, float value_scale) {                                                            \
    decode<Head<dim, type>>(dst, dst_stride, dst_type, qkv, qkv_stride, qkv_type, cache, pieces, page_table, kv_heads, \
                            group, skew, scale, soft_cap, sinks, window, chosen, chosen_stride, heads, partials,       \
                            value_scale);                                                                              \
  }

DECODE_KERNEL(attend_decode_32, 32, kF16, 3)
DECODE_KERNEL(attend_decode_64, 64, kF16, 3)
DECODE_KERNEL(attend_decode_80, 80, kF16, 3)
DECODE_KERNEL(attend_decode_96, 96, kF16, 3)
DECODE_KERNEL(attend_decode_128, 128, kF16, 3)
DECODE_KERNEL(attend_decode_256, 256, kF16, 3)
DECODE_KERNEL(attend_decode_512, 512, kF16, 2)
DECODE_KERNEL(attend_decode_576, 576, kF16, 2)
DECODE_KERNEL(attend_decode_128_bf16, 128, kBF16, 3)
DECODE_KERNEL(attend_decode_256_bf16, 256, kBF16, 3)
DECODE_KERNEL(attend_decode_512_bf16, 512, kBF16, 2)
DECODE_KERNEL(attend_decode_32_fp8, 32, kE4M3, 3)
DECODE_KERNEL(attend_decode_64_fp8, 64, kE4M3, 3)
DECODE_KERNEL(attend_decode_80_fp8, 80, kE4M3, 3)
DECODE_KERNEL(attend_decode_96_fp8, 96, kE4M3, 3)
DECODE_KERNEL(attend_decode_128_fp8, 128, kE4M3, 3)
DECODE_KERNEL(attend_decode_256_fp8, 256, kE4M3, 3)
DECODE_KERNEL(attend_decode_512_fp8, 512, kE4M3, 2)
DECODE_KERNEL(attend_decode_576_fp8, 576, kE4M3, 2)

// Grid: (heads, merges), with whole warps that have a thread for each dimension.
extern "C" __global__ void __launch_bounds__(1024)
    attend_merge(void* dst, int64_t dst_stride, int dst_type, const float* partials, const Merge* merges, int dim) {
  let_next_start();
  const Merge merge = merges[blockIdx.y];
  await_previous();
  if (merge.count == 0) return;
  const int head = blockIdx.x, col = threadIdx.x;
  const int64_t step = (int64_t)gridDim.x * (dim + kPartialExtra);
  partials += merge.slot * step + head * (dim + kPartialExtra);

  float top = -FLT_MAX, total = 0, sum = 0;
  for (int i = col; i < merge.count; i += blockDim.x) top = fmaxf(top, partials[i * step + dim]);
  top = block_reduce(top, Max());
  if (col >= dim) return;
#pragma unroll 8
  for (int i = 0; i < merge.count; i++) {
    const Pack<float, 2> top_and_total = load_floats<2>(partials + i * step + dim);
    const float weight = exp2f(top_and_total.at[0] - top);
    total += weight * top_and_total.at[1];
    sum += weight * partials[i * step + col];
  }
  store_as(dst_type, dst, merge.row * dst_stride + head * dim + col, sum / total);
}
