// One warp's attention of 16 queries over float16 pages, on tensor cores, with a
// running softmax. Prefill makes the queries 16 rows; decode, the heads of one KV group.
#pragma once

#include <ptx.cuh>
#include <string.h>

#include "batch.cuh"
#include "reduce.cuh"
#include "shared_rows.cuh"

constexpr int kQueries = 16;         // of a warp
constexpr int kAttentionWarps = 4;   // of a block
constexpr int kAttentionStages = 2;  // pages of shared memory for each warp
constexpr int kAttentionThreads = kAttentionWarps * kWarp;

// One head's keys and then values of a page, in shared memory.
template <int Dim>
struct SharedPage : SharedRows<2 * kPage, Dim> {
  // Has the warp start copying a page. Positions from valid on become zeros: the
  // cache may hold NaN there, which even a weight of zero would spread.
  __device__ __forceinline__ void fetch(const __half* page, int valid) {
    constexpr int kChunks = Dim / 8;
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int i = 0; i < 2 * kPage * kChunks / kWarp; i++) {
      const int row = i * (kWarp / kChunks) + lane / kChunks;
      cp_async_16(this->at(row, lane % kChunks), page + (i * kWarp + lane) * 8, row % kPage < valid);
    }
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
  template <int Pages>
  __device__ __forceinline__ void attend(SharedPage<Dim>* pages, Visible visible0, Visible visible1, float scale) {
    const int lane = threadIdx.x % kWarp;
    float scores[2 * Pages][4] = {};
#pragma unroll
    for (int k = 0; k < Dim / 16; k++) {
#pragma unroll
      for (int p = 0; p < Pages; p++) {
        uint32_t keys[4];  // keys 0-7 in two runs of 8 dimensions, then keys 8-15
        ldmatrix_x4(keys, pages[p].at(lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
        mma_f16(scores[2 * p], queries[k], keys[0], keys[1]);
        mma_f16(scores[2 * p + 1], queries[k], keys[2], keys[3]);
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
      for (int n = 0; n < Dim / 16; n++) {
        uint32_t values[4];  // 8 dimensions in two runs of 8 positions, then the next 8 dimensions
        ldmatrix_x4_trans(values, pages[p].at(kPage + lane % 16, 2 * n + lane / 16));
        mma_f16(sums[2 * n], weights, values[0], values[1]);
        mma_f16(sums[2 * n + 1], weights, values[2], values[3]);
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
template <int Dim>
struct Sequence {
  const __half* cache;
  const int* pages;
  int kv_heads, kv_head, end;

  // Is the page that holds a position, or the last page if the position is past the end.
  __device__ __forceinline__ int page(int position) const { return pages[lesser(position, end - 1) / kPage]; }

  // Callers look up a page one step ahead, so that no copy waits for the page table.
  __device__ __forceinline__ void fetch(SharedPage<Dim>& into, int page, int position) const {
    into.fetch(cache + page_start(page, kv_heads, kv_head, Dim), end - position);
  }
};
