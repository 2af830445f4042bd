// Flash-style attention for spans of several rows.
#pragma once

#include "attention_warp.cuh"

// A block takes one head of a Tile. Each warp has 16 of its rows, and fetches one
// of the pages of each step, which all warps then read.
template <int Dim>
__device__ __forceinline__ void prefill(void* dst, int64_t dst_stride, int dst_type, const float* qkv, int64_t qkv_stride,
                                        const __half* cache, const Tile* tiles, const int* page_table, int kv_heads,
                                        int group, int skew, float scale, int window, bool bidirectional) {
  take_turn();
  constexpr int kStep = kAttentionWarps * kPage;
  SharedPage<Dim>* shared = reinterpret_cast<SharedPage<Dim>*>(dynamic_shared());
  const Tile tile = tiles[blockIdx.y];
  const int head = blockIdx.x, warp = threadIdx.x / kWarp;
  const int begin = greater(tile.position + 1 - window, 0) / kPage * kPage;
  const int end = bidirectional ? tile.span_end : tile.position + tile.count;
  const Sequence<Dim> sequence = {cache, page_table + tile.pages, kv_heads, (head + skew) / group, end};
  const int row = tile.row + warp * kQueries, position = tile.position + warp * kQueries;
  const int count = tile.count - warp * kQueries, mine = warp * kPage;

  sequence.fetch(shared[warp], sequence.page(begin + mine), begin + mine);
  cp_async_commit();
  int next_page = sequence.page(begin + kStep + mine);
  WarpAttention<Dim> a;
  a.start(qkv + row * qkv_stride + head * Dim, qkv_stride, count);

  for (int first = begin, stage = 0; first < end; first += kStep, stage ^= 1) {
    cp_async_wait<0>();
    __syncthreads();  // this stage is complete, and no warp still reads the other
    if (first + kStep < end) {
      sequence.fetch(shared[(stage ^ 1) * kAttentionWarps + warp], next_page, first + kStep + mine);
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
    const float by = 1.0f / a.total[i];
    const int64_t start = (row + a.query(i)) * dst_stride + head * Dim;
#pragma unroll
    for (int n = 0; n < Dim / 8; n++) {
      store_as<2>(dst_type, dst, start + a.column(n), {{a.sums[n][2 * i] * by, a.sums[n][2 * i + 1] * by}});
    }
  }
}

// Grid: (heads, tiles). Dynamic shared memory: kAttentionStages pages for each warp.
// skew, scale and window are as for attend_plain. With bidirectional, every tile attends to the end of its span.
#define PREFILL_KERNEL(name, dim, blocks)                                                                              \
  extern "C" __global__ void __launch_bounds__(kAttentionThreads, blocks)                                              \
      name(void* dst, int64_t dst_stride, int dst_type, const float* qkv, int64_t qkv_stride, const __half* cache,     \
           const Tile* tiles, const int* page_table, int kv_heads, int group, int skew, float scale, int window,       \
           int bidirectional) {                                                                                        \
    prefill<dim>(dst, dst_stride, dst_type, qkv, qkv_stride, cache, tiles, page_table, kv_heads, group, skew, scale,   \
                 window, bidirectional);                                                                               \
  }

PREFILL_KERNEL(attend_prefill_32, 32, 4)
PREFILL_KERNEL(attend_prefill_64, 64, 3)
PREFILL_KERNEL(attend_prefill_128, 128, 2)
