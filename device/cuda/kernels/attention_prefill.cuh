// Flash-style attention for spans of several rows.
#pragma once

#include "attention_warp.cuh"

constexpr int kTileRows = 64;

// A block takes one head of a Tile, or of half of one. Each warp has one part of 16 of its rows. Each of the first
// four fetches one slab of each step, which the others then read too. An FP8 slab arrives in a place
// of its own, from which that warp widens it once for all of them.
template <typename H>
__device__ __forceinline__ void prefill(void* dst, int64_t dst_stride, int dst_type, const float* qkv, int64_t qkv_stride,
                                        const uint16_t* cache, const Tile* tiles, const int* page_table, int kv_heads,
                                        int group, int skew, float scale, float soft_cap, const float* sinks, int window,
                                        const uint32_t* chosen, int64_t chosen_stride, bool bidirectional, float value_scale) {
  constexpr int kRows = H::kGroups * kQueries, kShares = kTileRows / kRows;
  take_turn();
  if (H::kFP8) scale *= kE4M3PerHalf;
  Slab<H, false>* slabs = reinterpret_cast<Slab<H, false>*>(dynamic_shared());
  Slab<H>* arrivals = reinterpret_cast<Slab<H>*>(slabs + kAttentionStages * kAttentionWarps);
  Exchange<H::kPages>* exchange = reinterpret_cast<Exchange<H::kPages>*>(arrivals + (H::kFP8 ? kAttentionWarps : 0));

  Tile tile = tiles[blockIdx.y];
  if constexpr (kShares > 1) {
    const int skipped = blockIdx.x % kShares * kRows;
    if (skipped >= tile.count) return;
    tile = {tile.row + skipped, lesser(tile.count - skipped, kRows), tile.position + skipped, tile.span_end, tile.pages};
  }
  const int head = blockIdx.x / kShares, warp = threadIdx.x / kWarp, part = warp % H::kParts, above = warp / H::kParts * kQueries;
  const int row = tile.row + above, position = tile.position + above, count = tile.count - above;
  const int begin = greater(tile.position + 1 - window, 0) / kPage * kPage;
  const int end = bidirectional ? tile.span_end : tile.position + tile.count;

  const bool fetches = H::kParts == 1 || warp < kAttentionWarps;
  const int mine = (H::kParts == 1 ? warp : warp % H::kPages) * kPage;
  const Sequence<H> sequence = {cache, page_table + tile.pages, kv_heads, (head + skew) / group, H::kParts == 1 ? 0 : warp / H::kPages, end};
  const auto arrival = [&](int stage) -> Slab<H>& {
    return (H::kFP8 ? arrivals : reinterpret_cast<Slab<H>*>(slabs + stage * kAttentionWarps))[warp];
  };

  if (fetches) sequence.fetch(arrival(0), sequence.page(begin + mine), begin + mine);
  cp_async_commit();
  int next_page = sequence.page(begin + H::kStep + mine);
  WarpAttention<H> a;
  a.start(qkv + row * qkv_stride + head * H::kDim + part * H::kPart, qkv_stride, count);
  if (sinks) {
    a.add_sink(0, sinks[head]);
    a.add_sink(1, sinks[head]);
  }

  for (int first = begin, stage = 0; first < end; first += H::kStep, stage ^= 1) {
    cp_async_wait<0>();
    if constexpr (H::kFP8) {
      if (fetches) arrival(stage).widen(slabs[stage * kAttentionWarps + warp]);
    }
    __syncthreads();  // this stage is complete, and no warp still reads the other, or the exchange
    if (fetches && first + H::kStep < end) {
      sequence.fetch(arrival(stage ^ 1), next_page, first + H::kStep + mine);
      cp_async_commit();
      next_page = sequence.page(first + 2 * H::kStep + mine);
    }
    const auto in_reach = [&](int query) {
      const int next = position + query + 1 - first;
      return Visible{next - window, bidirectional ? end - first : next};
    };
    const auto visible = [&](int query) {
      Visible v = in_reach(query);
      if (H::kSparse && chosen && query < count && v.to > 0) v.blocks = chosen_blocks(chosen + (row + query) * chosen_stride, first);
      return v;
    };
    const bool idle = count <= 0 || in_reach(0).from >= H::kStep || in_reach(kQueries - 1).to <= 0;
    a.template attend<H::kPages>(idle, slabs + stage * kAttentionWarps + part * H::kPages, exchange + (warp - part), part,
                                 visible(a.query(0)), visible(a.query(1)), scale, soft_cap);
  }

  a.finish();
#pragma unroll
  for (int i = 0; i < 2; i++) {
    if (a.query(i) >= count) continue;
    const float by = (H::kFP8 ? value_scale * kE4M3PerHalf : 1.0f) / a.total[i];
    const int64_t start = (row + a.query(i)) * dst_stride + head * H::kDim + part * H::kPart;
#pragma unroll
    for (int n = 0; n < H::kPart / 8; n++) {
      store_as<2>(dst_type, dst, start + a.column(n), {{a.sums[n][2 * i] * by, a.sums[n][2 * i + 1] * by}});
    }
  }
}

// Grid: (the blocks that share a tile for each head, tiles). Dynamic shared memory: kAttentionStages 16-bit slabs for each warp
// that fetches, and one more slab if that is FP8; then an Exchange for each warp, if the head has parts.
// The parameters from skew on are as for attend_plain. With bidirectional, every tile attends to the end of its span.
#define PREFILL_KERNEL(name, dim, type, warps, blocks)                                                                 \
  extern "C" __global__ void __launch_bounds__(warps* kWarp, blocks)                                                   \
      name(void* dst, int64_t dst_stride, int dst_type, const float* qkv, int64_t qkv_stride, const uint16_t* cache,   \
           const Tile* tiles, const int* page_table, int kv_heads, int group, int skew, float scale, float soft_cap,   \
           const float* sinks, int window, const uint32_t* chosen, int64_t chosen_stride, int bidirectional,           \
           float value_scale) {                                                                                        \
    prefill<Head<dim, type>>(dst, dst_stride, dst_type, qkv, qkv_stride, cache, tiles, page_table, kv_heads, group,    \
                             skew, scale, soft_cap, sinks, window, chosen, chosen_stride, bidirectional, value_scale); \
  }

PREFILL_KERNEL(attend_prefill_32, 32, kF16, 4, 4)
PREFILL_KERNEL(attend_prefill_64, 64, kF16, 4, 3)
PREFILL_KERNEL(attend_prefill_80, 80, kF16, 4, 2)
PREFILL_KERNEL(attend_prefill_96, 96, kF16, 4, 2)
PREFILL_KERNEL(attend_prefill_128, 128, kF16, 4, 2)
PREFILL_KERNEL(attend_prefill_256, 256, kF16, 8, 1)
PREFILL_KERNEL(attend_prefill_512, 512, kF16, 8, 1)
PREFILL_KERNEL(attend_prefill_576, 576, kF16, 8, 1)
PREFILL_KERNEL(attend_prefill_128_bf16, 128, kBF16, 4, 2)
PREFILL_KERNEL(attend_prefill_256_bf16, 256, kBF16, 8, 1)
PREFILL_KERNEL(attend_prefill_512_bf16, 512, kBF16, 8, 1)
PREFILL_KERNEL(attend_prefill_32_fp8, 32, kE4M3, 4, 4)
PREFILL_KERNEL(attend_prefill_64_fp8, 64, kE4M3, 4, 3)
PREFILL_KERNEL(attend_prefill_80_fp8, 80, kE4M3, 4, 2)
PREFILL_KERNEL(attend_prefill_96_fp8, 96, kE4M3, 4, 2)
PREFILL_KERNEL(attend_prefill_128_fp8, 128, kE4M3, 4, 2)
PREFILL_KERNEL(attend_prefill_256_fp8, 256, kE4M3, 8, 1)
PREFILL_KERNEL(attend_prefill_512_fp8, 512, kE4M3, 8, 1)
PREFILL_KERNEL(attend_prefill_576_fp8, 576, kE4M3, 8, 1)
