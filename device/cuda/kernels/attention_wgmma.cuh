// Prefill attention through Hopper's wgmma, for heads of 128. One step's softmax runs while
// the tensor cores multiply the weights of the step before by their values.
#pragma once

#include "attention_tile.cuh"
#include "warpgroup.cuh"

constexpr int kWgmmaDim = 128, kWgmmaKeys = 128;  // in a head, and in a step
// Two steps' keys and values in 16 bits, one step's in E4M3, and room to align them.
constexpr int kWgmmaAttentionBytes = 5 * kWgmmaKeys * kWgmmaDim * 2 + kWgmmaAlign;

// A step's keys or its values: the first 64 dimensions of each position, and then the others.
struct StepRows {
  SharedRows<kWgmmaKeys, 64> halves[2];

  __device__ __forceinline__ void* at(int position, int chunk) { return halves[chunk / 8].at(position, chunk % 8); }
};

// Brings one warp's page of keys, or of values, into a StepRows.
template <bool FP8>
struct PageMover {
  static constexpr int kChunks = FP8 ? 8 : 16, kPositionsAtOnce = kWarp / kChunks;
  Pack<uint32_t, 4>* arrival;  // where E4M3 waits: kPage * kChunks

  // Positions from valid on become zeros.
  __device__ __forceinline__ void fetch(StepRows& into, const uint16_t* from, int valid) const {
    const int lane = threadIdx.x % kWarp, first = threadIdx.x / kWarp * kPage;
#pragma unroll
    for (int i = 0; i < kPage / kPositionsAtOnce; i++) {
      const int position = i * kPositionsAtOnce + lane / kChunks;
      void* to = FP8 ? arrival + i * kWarp + lane : into.at(first + position, lane % kChunks);
      cp_async_16(to, from + (i * kWarp + lane) * 8, position < valid);
    }
  }

  // Follows the wait. A lane reads only what it fetched.
  __device__ __forceinline__ void finish(StepRows& into) const {
    const int lane = threadIdx.x % kWarp, first = threadIdx.x / kWarp * kPage;
#pragma unroll
    for (int i = 0; FP8 && i < kPage / kPositionsAtOnce; i++) {
      const int position = first + i * kPositionsAtOnce + lane / kChunks, chunk = 2 * (lane % kChunks);
      widen_chunk(arrival + i * kWarp + lane, into.at(position, chunk), into.at(position, chunk + 1));
    }
  }
};

// Grid: (heads, tiles). A block takes one head of two tiles of a span, so that of every other tile has nothing
// to do. The role is kCausal, or kBidirectional without a window, and nothing is chosen.
// Dynamic shared memory: kWgmmaAttentionBytes.
template <typename H>
__device__ __forceinline__ void wgmma_prefill(const TileAttention& t) {
  take_turn_on_hopper();
  if constexpr (kHasWgmma) {
    using Mover = PageMover<H::kFP8>;
    constexpr int kPages = kWgmmaKeys / kPage, kUnits = Mover::kChunks * 8;  // of 16 bits, in a cached vector
    const Tile tile = t.tiles[blockIdx.y];
    if (tile.index % 2) return;
    const float scale = t.scale * (H::kFP8 ? kE4M3PerHalf : 1.0f);
    const int head = blockIdx.x, warp = threadIdx.x / kWarp, rows = lesser(tile.span_end - tile.position, 2 * kTileRows);
    const int row = tile.row + warp * kQueries, position = tile.position + warp * kQueries, count = rows - warp * kQueries;
    const int begin = greater(tile.position + 1 - t.window, 0) / kPage * kPage;
    const int end = t.role == kCausal ? tile.position + rows : tile.span_end;

    StepRows *keys = aligned_shared<StepRows>(), *values = keys + 2;
    auto* arrivals = reinterpret_cast<Pack<uint32_t, 4>*>(values + 2) + warp * 2 * kPage * PageMover<true>::kChunks;
    const Mover of_keys = {arrivals}, of_values = {arrivals + kPage * Mover::kChunks};
    const Sequence<H> sequence = {t.cache, t.page_table + tile.pages, t.kv_heads, (head + t.skew) / t.group, 0, end};
    const auto page_at = [&](int first) {
      return t.cache + page_start(sequence.page(first + warp * kPage), t.kv_heads, sequence.kv_head, kUnits, false);
    };

    // Values run a step behind their keys. Those of the step before the first are zeros.
    const uint16_t *page = page_at(begin), *next_page = page_at(begin + kWgmmaKeys);
    of_keys.fetch(keys[0], page, end - begin - warp * kPage);
    of_values.fetch(values[1], page, 0);
    cp_async_commit();
    WarpAttention<H> a;
    a.start(t.qkv, t.qkv_type, count, [&](int query) { return (row + query) * t.qkv_stride + head * kWgmmaDim; });
    if (t.sinks) {
      a.add_sink(0, t.sinks[head]);
      a.add_sink(1, t.sinks[head]);
    }

    float scores[2 * kPages][4] = {};
    uint32_t weights[kPages][4] = {};
    auto &all_scores = reinterpret_cast<float(&)[64]>(scores), &all_sums = reinterpret_cast<float(&)[64]>(a.sums);
    auto& all_weights = reinterpret_cast<uint32_t(&)[4 * kPages]>(weights);
    const auto add_values = [&](StepRows& from) {
#pragma unroll
      for (int p = 0; p < kPages; p++) {
        wgmma_128_f16<true>(all_sums, weights[p], describe_rows(&from, p * kPage, 0, sizeof from.halves[0]), true);
      }
      wgmma_commit();
    };

    int stage = 0;
#pragma unroll 1
    for (int first = begin; first < end; first += kWgmmaKeys, stage ^= 1) {
      cp_async_wait<0>();
      of_keys.finish(keys[stage]);
      of_values.finish(values[stage ^ 1]);
      fence_for_wgmma();
      __syncthreads();  // these are complete, and no product still reads the others

      hold_registers(all_scores);
      hold_registers(all_sums);
      hold_registers(all_weights);
      wgmma_begin();
#pragma unroll
      for (int n = 0; n < kWgmmaDim / 16; n++) {
        wgmma_128_f16<false>(all_scores, a.queries[n], describe_rows(&keys[stage].halves[n / 4], 0, n % 4 * 32), n > 0);
      }
      wgmma_commit();
      add_values(values[stage ^ 1]);

      const int left = end - first - warp * kPage;
      of_values.fetch(values[stage], page + kPage * kUnits, left);
      if (first + kWgmmaKeys < end) of_keys.fetch(keys[stage ^ 1], next_page, left - kWgmmaKeys);
      cp_async_commit();
      page = next_page;
      next_page = page_at(first + 2 * kWgmmaKeys);

      wgmma_wait<1>();
      hold_registers(all_scores);
      const auto visible = [&](int query) {
        const int next = position + query + 1 - first;
        return Visible{next - t.window, t.role == kCausal ? next : end - first};
      };
      if (t.soft_cap != 0) a.cap(scores, t.soft_cap / scale);
      const float shrink0 = a.template weigh<0>(scores, visible(a.query(0)), scale);
      const float shrink1 = a.template weigh<1>(scores, visible(a.query(1)), scale);
      wgmma_wait<0>();
      hold_registers(all_sums);
      hold_registers(all_weights);
      a.template rescale<0>(shrink0);
      a.template rescale<1>(shrink1);
#pragma unroll
      for (int p = 0; p < kPages; p++) a.round_weights(weights[p], scores[2 * p], scores[2 * p + 1]);
    }

    cp_async_wait<0>();
    of_values.finish(values[stage ^ 1]);
    fence_for_wgmma();
    __syncthreads();
    hold_registers(all_sums);
    hold_registers(all_weights);
    wgmma_begin();
    add_values(values[stage ^ 1]);
    wgmma_wait<0>();
    hold_registers(all_sums);

    a.finish();
    const float value_scale = H::kFP8 ? t.value_scale * kE4M3PerHalf : 1.0f;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      if (a.query(i) < count) a.store(i, value_scale / a.total[i], t.dst, t.dst_type, (row + a.query(i)) * t.dst_stride + head * kWgmmaDim);
    }
  }
}
