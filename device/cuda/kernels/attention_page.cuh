// The kinds of head that tensor cores take, and how their pages reach shared memory.
#pragma once

#include <ptx.cuh>

#include "cache.cuh"
#include "reduce.cuh"
#include "shared_rows.cuh"

constexpr int kQueries = 16;         // of a warp
constexpr int kAttentionWarps = 4;   // of a block that decodes, and those that fetch in any block
constexpr int kAttentionStages = 2;  // slabs of shared memory for each warp that fetches
constexpr int kAttentionThreads = kAttentionWarps * kWarp;

constexpr int kLatentDim = 576;  // the one size of head whose values are its keys
constexpr int kSparseDim = 256;  // the one that follows an index's choices

// A head too wide for one warp's registers is cut into parts. A warp then multiplies only its part's
// dimensions, and adds its scores to those of the other parts. attention_kinds.go repeats these sizes.
template <int Dim, int Type>
struct Head {
  static constexpr int kDim = Dim;
  static constexpr bool kFP8 = Type == kE4M3, kLatent = Dim == kLatentDim, kSparse = Dim == kSparseDim;
  static constexpr int kMath = kFP8 ? kF16 : Type;  // in which it multiplies
  static constexpr int kParts = Dim <= 128 ? 1 : Dim <= 256 ? 2 : 4;
  static constexpr int kPart = Dim / kParts;
  static constexpr int kPages = kAttentionWarps / kParts, kStep = kPages * kPage;  // that a block takes at once
  static constexpr int kGroups = kParts == 4 ? 2 : 4;                              // of kQueries rows, in a block of prefill
};

// Widens 16 bytes of an FP8 cache into two chunks of float16.
__device__ __forceinline__ void widen_chunk(const void* from, void* to_low, void* to_high) {
  using Chunk = Pack<uint32_t, 4>;
  const Chunk codes = *static_cast<const Chunk*>(from);
  Chunk low, high;
#pragma unroll
  for (int j = 0; j < 4; j++) {
    const HalfPairs pairs = e4m3_to_halves(codes.at[j]);
    low.at[j] = pairs.even;
    high.at[j] = pairs.odd;
  }
  *static_cast<Chunk*>(to_low) = low;
  *static_cast<Chunk*>(to_high) = high;
}

// One part of a head's keys and then values of a page, in shared memory. A unit of 16 bits holds
// one number, or two E4M3s.
template <typename H, bool FP8 = H::kFP8>
struct Slab : SharedRows<H::kLatent ? kPage : 2 * kPage, FP8 ? H::kPart / 2 : H::kPart> {
  static constexpr int kRows = H::kLatent ? kPage : 2 * kPage;
  static constexpr int kUnits = FP8 ? H::kPart / 2 : H::kPart;  // in a row
  static constexpr int kPitch = kUnits * H::kParts;             // of the cache's rows
  static constexpr int kChunks = kUnits / 8;
  static constexpr int kLaneChunks = (kRows * kChunks + kWarp - 1) / kWarp;  // the most that a lane copies

  // Calls visit with the row and the place of each chunk that this lane copies.
  template <typename Visit>
  static __device__ __forceinline__ void each_chunk(Visit visit) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < kLaneChunks; i++) {
      if constexpr (kWarp % kChunks == 0) {
        visit(i * (kWarp / kChunks) + lane / kChunks, lane % kChunks);
      } else if (const int at = i * kWarp + lane; (i + 1) * kWarp <= kRows * kChunks || at < kRows * kChunks) {
        visit(at / kChunks, at % kChunks);
      }
    }
  }

  // Has the warp start copying. Positions from valid on become zeros: the
  // cache may hold NaN there, which even a weight of zero would spread.
  __device__ __forceinline__ void fetch(const uint16_t* from, int valid) {
    each_chunk([&](int row, int chunk) { cp_async_16(this->at(row, chunk), from + (row * kPitch + chunk * 8), row % kPage < valid); });
  }

  // Has the warp widen an FP8 slab. A lane reads only what it fetched, so it needs no barrier after its wait.
  __device__ __forceinline__ void widen(Slab<H, false>& into) {
    each_chunk([&](int row, int chunk) { widen_chunk(this->at(row, chunk), into.at(row, 2 * chunk), into.at(row, 2 * chunk + 1)); });
  }

  // One ldmatrix covers so many runs of 16 dimensions. If a row's last load lacks its second run, that repeats the first.
  static constexpr int kRuns = FP8 ? 2 : 1, kLoads = (kChunks + 1) / 2;
  static __device__ __forceinline__ int chunk_of(int load, int second) { return 2 * load + (2 * load + 1 < kChunks ? second : 0); }

  // Gives for each run of load number i: keys 0-7 in two halves of 8 dimensions, then keys 8-15.
  __device__ __forceinline__ void load_keys(uint32_t (&runs)[kRuns][4], int i, int lane) {
    ldmatrix_x4(runs[0], this->at(lane / 16 * 8 + lane % 8, chunk_of(i, lane / 8 % 2)));
    if constexpr (FP8) {
      const HalfPairs a = e4m3_to_halves(runs[0][0]), b = e4m3_to_halves(runs[0][1]);
      const HalfPairs c = e4m3_to_halves(runs[0][2]), d = e4m3_to_halves(runs[0][3]);
      set(runs[0], a.even, a.odd, c.even, c.odd);
      set(runs[1], b.even, b.odd, d.even, d.odd);
    }
  }

  // Gives for each run of load number i: 8 dimensions in two halves of 8 positions, then the next 8 dimensions.
  __device__ __forceinline__ void load_values(uint32_t (&runs)[kRuns][4], int i, int lane) {
    ldmatrix_x4_trans(runs[0], this->at(kRows - kPage + lane % 16, chunk_of(i, lane / 16)));
    if constexpr (FP8) {
      const HalfPairs a = e4m3_to_halves(runs[0][0]), b = e4m3_to_halves(runs[0][1]);
      const HalfPairs c = e4m3_to_halves(runs[0][2]), d = e4m3_to_halves(runs[0][3]);
      set(runs[0], a.even, b.even, a.odd, b.odd);
      set(runs[1], c.even, d.even, c.odd, d.odd);
    }
  }

  static __device__ __forceinline__ void set(uint32_t (&run)[4], uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    run[0] = a;
    run[1] = b;
    run[2] = c;
    run[3] = d;
  }
};

// One part of one KV head of a sequence, up to position end-1.
template <typename H>
struct Sequence {
  const uint16_t* cache;
  const int* pages;
  int kv_heads, kv_head, part, end;

  // Is the page that holds a position, or the last page if the position is past the end.
  __device__ __forceinline__ int page(int position) const { return pages[lesser(position, end - 1) / kPage]; }

  // Callers look up a page one step ahead, so that no copy waits for the page table. A page that is not wanted is not read.
  __device__ __forceinline__ void fetch(Slab<H>& into, int page, int position, bool wanted = true) const {
    into.fetch(cache + page_start(page, kv_heads, kv_head, into.kPitch, H::kLatent) + part * into.kUnits, wanted ? end - position : 0);
  }
};
