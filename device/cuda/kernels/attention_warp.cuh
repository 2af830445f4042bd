// One warp's attention of 16 queries over float16 or FP8 pages, on tensor cores, with a
// running softmax. Prefill makes the queries 16 rows; decode, the heads of one KV group.
#pragma once

#include <ptx.cuh>
#include <string.h>

#include "cache.cuh"
#include "reduce.cuh"
#include "shared_rows.cuh"

constexpr int kQueries = 16;         // of a warp
constexpr int kAttentionWarps = 4;   // of a block
constexpr int kAttentionStages = 2;  // pages of shared memory for each warp
constexpr int kAttentionThreads = kAttentionWarps * kWarp;

// One head's keys and then values of a page, in shared memory. A unit of 16 bits holds
// one float16 or two E4M3s.
template <int Dim, bool FP8 = false>
struct SharedPage : SharedRows<2 * kPage, FP8 ? Dim / 2 : Dim> {
  static constexpr int kUnits = FP8 ? Dim / 2 : Dim;  // in a row
  static constexpr int kChunks = kUnits / 8;
  static constexpr int kLaneChunks = 2 * kPage * kChunks / kWarp;  // that each lane copies

  // Is the row of a lane's chunk number i.
  static __device__ __forceinline__ int row_of(int i, int lane) { return i * (kWarp / kChunks) + lane / kChunks; }

  // Has the warp start copying a page. Positions from valid on become zeros: the
  // cache may hold NaN there, which even a weight of zero would spread.
  __device__ __forceinline__ void fetch(const uint16_t* page, int valid) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < kLaneChunks; i++) {
      const int row = row_of(i, lane);
      cp_async_16(this->at(row, lane % kChunks), page + (i * kWarp + lane) * 8, row % kPage < valid);
    }
  }

  // Has the warp widen an FP8 page. A lane reads only what it fetched, so it needs no barrier after its wait.
  __device__ __forceinline__ void widen(SharedPage<Dim>& into) {
    using Chunk = Pack<uint32_t, 4>;
    const int lane = threadIdx.x % kWarp, chunk = lane % kChunks;
#pragma unroll
    for (int i = 0; i < kLaneChunks; i++) {
      const int row = row_of(i, lane);
      const Chunk codes = *static_cast<const Chunk*>(this->at(row, chunk));
      Chunk low, high;
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const HalfPairs pairs = e4m3_to_halves(codes.at[j]);
        low.at[j] = pairs.even;
        high.at[j] = pairs.odd;
      }
      *static_cast<Chunk*>(into.at(row, 2 * chunk)) = low;
      *static_cast<Chunk*>(into.at(row, 2 * chunk + 1)) = high;
    }
  }

  // One ldmatrix covers so many runs of 16 dimensions.
  static constexpr int kRuns = FP8 ? 2 : 1;

  // Gives for each run of load number i: keys 0-7 in two halves of 8 dimensions, then keys 8-15.
  __device__ __forceinline__ void load_keys(uint32_t (&runs)[kRuns][4], int i, int lane) {
    ldmatrix_x4(runs[0], this->at(lane / 16 * 8 + lane % 8, 2 * i + lane / 8 % 2));
    if constexpr (FP8) {
      const HalfPairs a = e4m3_to_halves(runs[0][0]), b = e4m3_to_halves(runs[0][1]);
      const HalfPairs c = e4m3_to_halves(runs[0][2]), d = e4m3_to_halves(runs[0][3]);
      set(runs[0], a.even, a.odd, c.even, c.odd);
      set(runs[1], b.even, b.odd, d.even, d.odd);
    }
  }

  // Gives for each run of load number i: 8 dimensions in two halves of 8 positions, then the next 8 dimensions.
  __device__ __forceinline__ void load_values(uint32_t (&runs)[kRuns][4], int i, int lane) {
    ldmatrix_x4_trans(runs[0], this->at(kPage + lane % 16, 2 * i + lane / 16));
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

__device__ __forceinline__ uint32_t pack_halves(float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  uint32_t bits;
  memcpy(&bits, &pair, sizeof bits);
  return bits;
}

// The keys of a step that a query sees, counted from the step's first. Either end may lie outside the step.
struct Visible {
  int from, to;
};

// A lane works for two queries, query(0) and query(1). Of each it holds, in
// sums[n][2*i] and the element after it, dimensions column(n) and column(n)+1.
template <int Dim>
struct WarpAttention {
  uint32_t queries[Dim / 16][4];
  float sums[Dim / 8][4];
  float top[2];    // the largest scaled score so far
  float total[2];  // of the weights: this lane's share, until finish

  static __device__ __forceinline__ int query(int i) { return threadIdx.x % kWarp / 4 + 8 * i; }
  static __device__ __forceinline__ int column(int n) { return 8 * n + 2 * (threadIdx.x % 4); }

  // Loads count queries that lie stride apart. The others are zeros.
  __device__ __forceinline__ void start(const float* first, int64_t stride, int count) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      top[i] = -FLT_MAX;
      total[i] = 0;
#pragma unroll
      for (int n = 0; n < Dim / 8; n++) {
        Pack<float, 2> pair = {};
        if (query(i) < count) pair = load_floats<2>(first + query(i) * stride + column(n));
        queries[n / 2][n % 2 * 2 + i] = pack_halves(pair.at[0], pair.at[1]);
        sums[n][2 * i] = sums[n][2 * i + 1] = 0;
      }
    }
  }

  // Takes in Pages pages. query(0) sees the keys in visible0, and query(1) those in visible1.
  template <int Pages, bool FP8>
  __device__ __forceinline__ void attend(SharedPage<Dim, FP8>* pages, Visible visible0, Visible visible1, float scale) {
    constexpr int kRuns = SharedPage<Dim, FP8>::kRuns;
    const int lane = threadIdx.x % kWarp;
    float scores[2 * Pages][4] = {};
#pragma unroll
    for (int i = 0; i < Dim / 16 / kRuns; i++) {
#pragma unroll
      for (int p = 0; p < Pages; p++) {
        uint32_t keys[kRuns][4];
        pages[p].load_keys(keys, i, lane);
#pragma unroll
        for (int r = 0; r < kRuns; r++) {
          mma_f16(scores[2 * p], queries[i * kRuns + r], keys[r][0], keys[r][1]);
          mma_f16(scores[2 * p + 1], queries[i * kRuns + r], keys[r][2], keys[r][3]);
        }
      }
    }

    weigh<0>(scores, visible0, scale);
    weigh<1>(scores, visible1, scale);

#pragma unroll
    for (int p = 0; p < Pages; p++) {
      const float(&low)[4] = scores[2 * p], (&high)[4] = scores[2 * p + 1];
      const uint32_t weights[4] = {pack_halves(low[0], low[1]), pack_halves(low[2], low[3]),
                                   pack_halves(high[0], high[1]), pack_halves(high[2], high[3])};
#pragma unroll
      for (int i = 0; i < Dim / 16 / kRuns; i++) {
        uint32_t values[kRuns][4];
        pages[p].load_values(values, i, lane);
#pragma unroll
        for (int r = 0; r < kRuns; r++) {
          const int n = i * kRuns + r;
          mma_f16(sums[2 * n], weights, values[r][0], values[r][1]);
          mma_f16(sums[2 * n + 1], weights, values[r][2], values[r][3]);
        }
      }
    }
  }

  // Turns the scores of query(I) into weights, and rescales what was summed under a lower top.
  template <int I, int N>
  __device__ __forceinline__ void weigh(float (&scores)[N][4], Visible visible, float scale) {
    if (visible.from > 0 || visible.to < 8 * N) {
#pragma unroll
      for (int j = 0; j < 2 * N; j++) {
        const int key = column(j / 2) + j % 2;
        if (key < visible.from || key >= visible.to) scores[j / 2][2 * I + j % 2] = -INFINITY;
      }
    }
    float best = -INFINITY;
#pragma unroll
    for (int j = 0; j < 2 * N; j++) best = fmaxf(best, scores[j / 2][2 * I + j % 2]);
    const float new_top = fmaxf(top[I], warp_reduce<4>(best, Max()) * scale);
    const float shrink = quick_exp2(top[I] - new_top);
    top[I] = new_top;
    total[I] *= shrink;
#pragma unroll
    for (int j = 0; j < 2 * N; j++) {
      float& score = scores[j / 2][2 * I + j % 2];
      score = quick_exp2(score * scale - new_top);
      total[I] += score;
    }
#pragma unroll
    for (int n = 0; n < Dim / 8; n++) {
      sums[n][2 * I] *= shrink;
      sums[n][2 * I + 1] *= shrink;
    }
  }

  __device__ __forceinline__ void finish() {
    total[0] = warp_reduce<4>(total[0], Sum());
    total[1] = warp_reduce<4>(total[1], Sum());
  }
};

// One KV head of a sequence, up to position end-1.
template <int Dim, bool FP8>
struct Sequence {
  const uint16_t* cache;
  const int* pages;
  int kv_heads, kv_head, end;

  // Is the page that holds a position, or the last page if the position is past the end.
  __device__ __forceinline__ int page(int position) const { return pages[lesser(position, end - 1) / kPage]; }

  // Callers look up a page one step ahead, so that no copy waits for the page table.
  __device__ __forceinline__ void fetch(SharedPage<Dim, FP8>& into, int page, int position) const {
    into.fetch(cache + page_start(page, kv_heads, kv_head, into.kUnits), end - position);
  }
};
