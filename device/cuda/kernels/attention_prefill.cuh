// Flash-style attention for tiles of queries.
//
// Its steps start at fixed positions, and a step that a query does not see leaves its sums as they are. So a
// query gets the same bits in any tile, and a deterministic device decodes here too.
#pragma once

#include "attention_tile.cuh"
#include "attention_wgmma.cuh"

// A block takes one head of a Tile, or of half of one. Each warp has one part of 16 of its queries. Each of the first
// four fetches one slab of each step, which the others then read too. An FP8 slab arrives in a place
// of its own, from which that warp widens it once for all of them.
template <typename H, bool Biased = false>
__device__ __forceinline__ void prefill(const TileAttention& t) {
  constexpr int kRows = H::kGroups * kQueries, kShares = kTileRows / kRows;
  take_turn();
  const float scale = t.scale * (H::kFP8 ? kE4M3PerHalf : 1.0f);
  Slab<H, false>* slabs = reinterpret_cast<Slab<H, false>*>(dynamic_shared());
  Slab<H>* arrivals = reinterpret_cast<Slab<H>*>(slabs + kAttentionStages * kAttentionWarps);
  Exchange<H::kPages>* exchange = reinterpret_cast<Exchange<H::kPages>*>(arrivals + (H::kFP8 ? kAttentionWarps : 0));

  // From one query to the next, either the row goes down or the head goes across.
  const bool shared = t.role == kShared;
  const int across = t.role == kGrouped, down = 1 - across;
  Tile tile = t.tiles[blockIdx.y];
  int head = blockIdx.x / kShares, kv_head = (head + t.skew) / t.group;
  if (across) {
    kv_head = blockIdx.x % t.kv_heads;
    head = greater(kv_head * t.group - t.skew, 0) + (int)blockIdx.x / t.kv_heads * kRows;
    tile.count *= lesser((kv_head + 1) * t.group - t.skew, t.heads) - head;
  } else {
    const int skipped = blockIdx.x % kShares * kRows;
    tile.row += skipped;
    tile.count -= skipped;
    if (!shared) tile.position += skipped;
  }
  if (tile.count <= 0) return;
  tile.count = lesser(tile.count, kRows);

  const int warp = threadIdx.x / kWarp, part = warp % H::kParts, above = warp / H::kParts * kQueries;
  const int row = tile.row + above * down, position = tile.position + above * down, count = tile.count - above;
  const int begin = shared ? tile.position : greater(tile.position + 1 - t.window, 0) / kPage * kPage;
  const int end = t.role == kCausal ? tile.position + tile.count : lesser(tile.span_end, tile.position + tile.count - 1 + t.window);
  const auto row_of = [&](int query) { return shared ? t.sharers[row + query].row : row + query * down; };
  const auto head_of = [&](int query) { return head + (above + query) * across; };

  const bool fetches = H::kParts == 1 || warp < kAttentionWarps;
  const int start = begin / H::kStep * H::kStep, mine = (H::kParts == 1 ? warp : warp % H::kPages) * kPage;
  const Sequence<H> sequence = {t.cache, t.page_table + tile.pages, t.kv_heads, kv_head, H::kParts == 1 ? 0 : warp / H::kPages, end};
  const auto arrival = [&](int stage) -> Slab<H>& {
    return (H::kFP8 ? arrivals : reinterpret_cast<Slab<H>*>(slabs + stage * kAttentionWarps))[warp];
  };

  // The pages before begin may have left the window.
  if (fetches) sequence.fetch(arrival(0), sequence.page(greater(start + mine, begin)), start + mine, start + mine >= begin);
  cp_async_commit();
  int next_page = sequence.page(start + H::kStep + mine);
  WarpAttention<H> a;
  a.start(t.qkv, t.qkv_type, count, [&](int query) { return row_of(query) * t.qkv_stride + head_of(query) * H::kDim + part * H::kPart; });
#pragma unroll
  for (int i = 0; i < 2; i++) {
    if (t.sinks && !(shared && begin > 0) && a.query(i) < count) a.add_sink(i, t.sinks[head_of(a.query(i))]);
  }

  for (int first = start, stage = 0; first < end; first += H::kStep, stage ^= 1) {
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
      const int next = position + query * down + 1 - first;
      return Visible{next - t.window, t.role == kCausal ? next : lesser(end - first, next - 1 + t.window)};
    };
    const auto visible = [&](int query) {
      Visible v = in_reach(query);
      if (H::kSparse && t.chosen && query < count && v.to > 0) {
        v.blocks = chosen_blocks(t.chosen + (row + query * down) * t.chosen_stride, first);
      }
      return v;
    };
    const auto bias = [&](float(&scores)[2 * H::kPages][4]) {
#pragma unroll
      for (int i = 0; Biased && i < 2; i++) {
        const int query = lesser(a.query(i), count - 1);
        a.add_bias(scores, i, t.bias + head_of(query) * t.bias_stride, first - (position + query * down) + t.bias_reach,
                   2 * t.bias_reach, kLog2E / scale);
      }
    };
    const bool idle = count <= 0 || in_reach(0).from >= H::kStep || in_reach(kQueries - 1).to <= 0;
    a.template attend<H::kPages>(idle, slabs + stage * kAttentionWarps + part * H::kPages, exchange + (warp - part), part,
                                 visible(a.query(0)), visible(a.query(1)), scale, t.soft_cap, bias);
  }

  a.finish();
  const float value_scale = H::kFP8 ? t.value_scale * kE4M3PerHalf : 1.0f;
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const int query = a.query(i);
    if (query >= count) continue;
    if (shared) {
      const int64_t partial = ((int64_t)(t.sharers[row + query].slot + tile.index) * t.heads + head) * (H::kDim + kPartialExtra);
      a.store(i, value_scale, t.partials, kF32, partial + part * H::kPart);
      if (part == 0 && a.column(0) == 0) store_as<2>(kF32, t.partials, partial + H::kDim, {{a.top[i], a.total[i]}});
    } else {
      a.store(i, value_scale / a.total[i], t.dst, t.dst_type, row_of(query) * t.dst_stride + head_of(query) * H::kDim + part * H::kPart);
    }
  }
}

// The role is any but kShared.
template <typename H>
__device__ __forceinline__ void biased_prefill(const TileAttention& t) {
  prefill<H, true>(t);
}

// Grid: (the blocks that share a tile for each head, tiles); for kGrouped, (kv_heads for every block's worth of a group, tiles).
// Dynamic shared memory: kAttentionStages 16-bit slabs for each warp that fetches, and one more slab if that is FP8;
// then an Exchange for each warp, if the head has parts.
#define PREFILL_KERNEL(name, body, dim, type, warps, blocks)                                                           \
  extern "C" __global__ void __launch_bounds__(warps* kWarp, blocks)                                                   \
      name(void* dst, int64_t dst_stride, int dst_type, const void* qkv, int64_t qkv_stride, int qkv_type,             \
           const uint16_t* cache, const Tile* tiles, const int* page_table, int kv_heads, int group, int skew,         \
           float scale, float soft_cap, const float* sinks, int window, const uint32_t* chosen, int64_t chosen_stride, \
           int role, float value_scale, int heads, const Sharer* sharers, float* partials, const float* bias,          \
           int64_t bias_stride, int bias_reach) {                                                                      \
    body<Head<dim, type>>({dst, dst_stride, dst_type, qkv, qkv_stride, qkv_type, cache, tiles, page_table, kv_heads,   \
                           group, skew, scale, soft_cap, sinks, window, chosen, chosen_stride, role, value_scale,      \
                           heads, sharers, partials, bias, bias_stride, bias_reach});                                  \
  }

PREFILL_KERNEL(attend_prefill_32, prefill, 32, kF16, 4, 4)
PREFILL_KERNEL(attend_prefill_64, prefill, 64, kF16, 4, 3)
PREFILL_KERNEL(attend_prefill_80, prefill, 80, kF16, 4, 2)
PREFILL_KERNEL(attend_prefill_96, prefill, 96, kF16, 4, 2)
PREFILL_KERNEL(attend_prefill_128, prefill, 128, kF16, 4, 2)
PREFILL_KERNEL(attend_prefill_256, prefill, 256, kF16, 8, 1)
PREFILL_KERNEL(attend_prefill_512, prefill, 512, kF16, 8, 1)
PREFILL_KERNEL(attend_prefill_576, prefill, 576, kF16, 8, 1)
PREFILL_KERNEL(attend_prefill_128_bf16, prefill, 128, kBF16, 4, 2)
PREFILL_KERNEL(attend_prefill_256_bf16, prefill, 256, kBF16, 8, 1)
PREFILL_KERNEL(attend_prefill_512_bf16, prefill, 512, kBF16, 8, 1)
PREFILL_KERNEL(attend_prefill_32_fp8, prefill, 32, kE4M3, 4, 4)
PREFILL_KERNEL(attend_prefill_64_fp8, prefill, 64, kE4M3, 4, 3)
PREFILL_KERNEL(attend_prefill_80_fp8, prefill, 80, kE4M3, 4, 2)
PREFILL_KERNEL(attend_prefill_96_fp8, prefill, 96, kE4M3, 4, 2)
PREFILL_KERNEL(attend_prefill_128_fp8, prefill, 128, kE4M3, 4, 2)
PREFILL_KERNEL(attend_prefill_256_fp8, prefill, 256, kE4M3, 8, 1)
PREFILL_KERNEL(attend_prefill_512_fp8, prefill, 512, kE4M3, 8, 1)
PREFILL_KERNEL(attend_prefill_576_fp8, prefill, 576, kE4M3, 8, 1)
PREFILL_KERNEL(attend_prefill_64_biased, biased_prefill, 64, kF16, 4, 2)
PREFILL_KERNEL(wgmma_prefill_128, wgmma_prefill, 128, kF16, 8, 1)
PREFILL_KERNEL(wgmma_prefill_128_fp8, wgmma_prefill, 128, kE4M3, 8, 1)
