// Flash-style attention for spans of several rows.
#pragma once

#include "attention_warp.cuh"

// A block takes one head of a Tile. Each warp has 16 of its rows, and fetches one
// of the pages of each step, which all warps then read. An FP8 page arrives in a
// place of its own, from which that warp widens it once for all of them.
template <int Dim, bool FP8>
__device__ __forceinline__ void prefill(void* dst, int64_t dst_stride, int dst_type, const float* qkv, int64_t qkv_stride,
                                        const uint16_t* cache, const Tile* tiles, const int* page_table, int kv_heads,
                                        int group, int skew, float scale, int window, bool bidirectional, float value_scale) {
  take_turn();
  if (FP8) scale *= kE4M3PerHalf;
  constexpr int kStep = kAttentionWarps * kPage;
  SharedPage<Dim>* shared = reinterpret_cast<SharedPage<Dim>*>(dynamic_shared());
  const Tile tile = tiles[blockIdx.y];
  const int head = blockIdx.x, warp = threadIdx.x / kWarp;
  const int begin = greater(tile.position + 1 - window, 0) / kPage * kPage;
  const int end = bidirectional ? tile.span_end : tile.position + tile.count;
  const Sequence<Dim, FP8> sequence = {cache, page_table + tile.pages, kv_heads, (head + skew) / group, end};
  const int row = tile.row + warp * kQueries, position = tile.position + warp * kQueries;
  const int count = tile.count - warp * kQueries, mine = warp * kPage;
  const auto arrival = [&](int stage) -> SharedPage<Dim, FP8>& {
    return reinterpret_cast<SharedPage<Dim, FP8>*>(shared + (FP8 ? kAttentionStages : stage) * kAttentionWarps)[warp];
  };

  sequence.fetch(arrival(0), sequence.page(begin + mine), begin + mine);
  cp_async_commit();
  int next_page = sequence.page(begin + kStep + mine);
  WarpAttention<Dim> a;
  a.start(qkv + row * qkv_stride + head * Dim, qkv_stride, count);

  for (int first = begin, stage = 0; first < end; first += kStep, stage ^= 1) {
    cp_async_wait<0>();
    if constexpr (FP8) arrival(stage).widen(shared[stage * kAttentionWarps + warp]);
    __syncthreads();  // this stage is complete, and no warp still reads the other
    if (first + kStep < end) {
      sequence.fetch(arrival(stage ^ 1), next_page, first + kStep + mine);
      cp_async_commit();
      next_page = sequence.page(first + 2 * kStep + mine);
    }
    const auto visible = [&](int query) {
      const int next = position + query + 1 - first;
      return Visible{next - window, bidirectional ? end - first : next};
    };
    if (count > 0 && visible(0).from < kStep && visible(kQueries - 1).to > 0) {
      a.template attend<kAttentionWarps>(shared + stage * kAttentionWarps, visible(a.query(0)), visible(a.query(1)), scale);
    }
  }

  a.finish();
#pragma unroll
  for (int i = 0; i < 2; i++) {
    if (a.query(i) >= count) continue;
    const float by = (FP8 ? value_scale * kE4M3PerHalf : 1.0f) / a.total[i];
    const int64_t start = (row + a.query(i)) * dst_stride + head * Dim;
#pragma unroll
    for (int n = 0; n < Dim / 8; n++) {
      store_as<2>(dst_type, dst, start + a.column(n), {{a.sums[n][2 * i] * by, a.sums[n][2 * i + 1] * by}});
    }
  }
}

// Grid: (heads, tiles). Dynamic shared memory: kAttentionStages float16 pages for each warp, and one more page if that is FP8.
// skew, scale, window and value_scale are as for attend_plain.
// With bidirectional, every tile attends to the end of its span.
#define PREFILL_KERNEL(name, dim, fp8, blocks)                                                                         \
  extern "C" __global__ void __launch_bounds__(kAttentionThreads, blocks)                                              \
      name(void* dst, int64_t dst_stride, int dst_type, const float* qkv, int64_t qkv_stride, const uint16_t* cache,   \
           const Tile* tiles, const int* page_table, int kv_heads, int group, int skew, float scale, int window,       \
           int bidirectional, float value_scale) {                                                                     \
    prefill<dim, fp8>(dst, dst_stride, dst_type, qkv, qkv_stride, cache, tiles, page_table, kv_heads, group, skew,     \
                      scale, window, bidirectional, value_scale);                                                      \
  }

PREFILL_KERNEL(attend_prefill_32, 32, false, 4)
PREFILL_KERNEL(attend_prefill_64, 64, false, 3)
PREFILL_KERNEL(attend_prefill_128, 128, false, 2)
PREFILL_KERNEL(attend_prefill_32_fp8, 32, true, 4)
PREFILL_KERNEL(attend_prefill_64_fp8, 64, true, 3)
PREFILL_KERNEL(attend_prefill_128_fp8, 128, true, 2)
