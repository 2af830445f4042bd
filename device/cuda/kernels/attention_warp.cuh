// One warp's attention of 16 queries over its part of a head, on tensor cores, with a
// running softmax. Prefill makes the queries 16 rows; decode, the heads of one KV group.
#pragma once

#include "attention_page.cuh"

// A partial result is dim unnormalised sums, then their top and total, then padding
// that keeps those of 8 queries in different banks.
constexpr int kPartialExtra = 8;

// The keys of a step that a query sees, counted from the step's first. Either end may lie outside the step.
struct Visible {
  int from, to;
  uint32_t blocks = ~0u;  // a bit for each kIndexBlock keys that an index has chosen
};

// Is Visible::blocks for the step that starts at a position. chosen is the query's row of choices, or null.
__device__ __forceinline__ uint32_t chosen_blocks(const uint32_t* chosen, int position) {
  return chosen ? chosen[position / kIndexBlock / 32] >> (position / kIndexBlock % 32) : ~0u;
}

// Where the parts of a head leave their scores of so many pages for each other.
template <int Pages>
struct Exchange {
  Pack<float, 4> scores[2 * Pages][kWarp];
};

struct NoBias {
  template <typename Scores>
  __device__ __forceinline__ void operator()(Scores&) const {}
};

// A lane works for two queries, query(0) and query(1). Of each it holds, in
// sums[n][2*i] and the element after it, the part's dimensions column(n) and column(n)+1.
template <typename H>
struct WarpAttention {
  uint32_t queries[H::kPart / 16][4];
  float sums[H::kPart / 8][4];
  float top[2];    // the largest scaled score so far
  float total[2];  // of the weights: this lane's share, until finish

  static __device__ __forceinline__ int query(int i) { return threadIdx.x % kWarp / 4 + 8 * i; }
  static __device__ __forceinline__ int column(int n) { return 8 * n + 2 * (threadIdx.x % 4); }

  // Loads count queries, and makes the others zeros. start_of gives the index in qkv of a query's part.
  template <typename StartOf>
  __device__ __forceinline__ void start(const void* qkv, int type, int count, StartOf start_of) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      top[i] = -FLT_MAX;
      total[i] = 0;
      const int64_t first = query(i) < count ? start_of(query(i)) : 0;
      const auto load = [&](int of_type) {
#pragma unroll
        for (int n = 0; n < H::kPart / 8; n++) {
          Pack<float, 2> two = {};
          if (query(i) < count) two = load_pack<2>(of_type, qkv, first + column(n));
          queries[n / 2][n % 2 * 2 + i] = pair_as<H::kMath>(two.at[0], two.at[1]);
          sums[n][2 * i] = sums[n][2 * i + 1] = 0;
        }
      };
      // The branch is outside the loop, so that all the loads are in flight at once.
      if (type == kF32) {
        load(kF32);
      } else {
        load(kBF16);
      }
    }
  }

  // Follows start. A sink is a position that query(i) has taken in already, with a value of zero.
  __device__ __forceinline__ void add_sink(int i, float sink) {
    top[i] = sink * kLog2E;
    total[i] = column(0) == 0;
  }

  // Takes in Pages pages, unless it is idle. query(0) sees the keys in visible0, and query(1) those in visible1.
  // If the head has parts, the whole block must call this. exchange then has an entry for each part. bias may add to the capped scores.
  template <int Pages, bool FP8, typename Bias = NoBias>
  __device__ __forceinline__ void attend(bool idle, Slab<H, FP8>* slabs, Exchange<Pages>* exchange, int part, Visible visible0,
                                         Visible visible1, float scale, float soft_cap, Bias bias = {}) {
    if (H::kParts == 1 && idle) return;
    float scores[2 * Pages][4] = {};
    if (!idle) score<Pages>(scores, slabs);
    if constexpr (H::kParts > 1) add_parts<Pages>(scores, exchange, part);
    if (idle) return;
    if (soft_cap != 0) cap(scores, soft_cap / scale);
    bias(scores);
    rescale<0>(weigh<0>(scores, visible0, scale));
    rescale<1>(weigh<1>(scores, visible1, scale));
    add_values<Pages>(scores, slabs);
  }

  template <int Pages, bool FP8>
  __device__ __forceinline__ void score(float (&scores)[2 * Pages][4], Slab<H, FP8>* slabs) {
    constexpr int kRuns = Slab<H, FP8>::kRuns;
#pragma unroll
    for (int i = 0; i < Slab<H, FP8>::kLoads; i++) {
#pragma unroll
      for (int p = 0; p < Pages; p++) {
        uint32_t keys[kRuns][4];
        slabs[p].load_keys(keys, i, threadIdx.x % kWarp);
#pragma unroll
        for (int r = 0; r < kRuns; r++) {
          const int n = i * kRuns + r;
          if (n >= H::kPart / 16) continue;
          mma<H::kMath>(scores[2 * p], queries[n], keys[r][0], keys[r][1]);
          mma<H::kMath>(scores[2 * p + 1], queries[n], keys[r][2], keys[r][3]);
        }
      }
    }
  }

  // Every part adds in the same order, and so gets the same bits.
  template <int Pages>
  __device__ __forceinline__ void add_parts(float (&scores)[2 * Pages][4], Exchange<Pages>* exchange, int part) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int n = 0; n < 2 * Pages; n++) exchange[part].scores[n][lane] = {{scores[n][0], scores[n][1], scores[n][2], scores[n][3]}};
    __syncthreads();
#pragma unroll
    for (int n = 0; n < 2 * Pages; n++) {
      Pack<float, 4> sum = exchange[0].scores[n][lane];
#pragma unroll
      for (int p = 1; p < H::kParts; p++) sum = plus(sum, exchange[p].scores[n][lane]);
#pragma unroll
      for (int j = 0; j < 4; j++) scores[n][j] = sum.at[j];
    }
  }

  // Takes each score s to limit * tanh(s/limit).
  template <int N>
  static __device__ __forceinline__ void cap(float (&scores)[N][4], float limit) {
    const float rate = 2 * kLog2E / limit;
#pragma unroll
    for (int j = 0; j < 4 * N; j++) {
      float& score = scores[j / 4][j % 4];
      score = limit - __fdividef(2 * limit, quick_exp2(score * rate) + 1);
    }
  }

  // Adds entries of a row of device.Scoring's bias, times a factor, to the scores of query(i). The step's first key takes
  // entry first, if that lies between 0 and last.
  template <int N>
  static __device__ __forceinline__ void add_bias(float (&scores)[N][4], int i, const float* bias, int first, int last, float by) {
#pragma unroll
    for (int j = 0; j < 2 * N; j++) scores[j / 2][2 * i + j % 2] += by * bias[lesser(greater(first + column(j / 2) + j % 2, 0), last)];
  }

  // Turns the scores of query(I) into weights. It returns the factor for what was summed under a lower top.
  template <int I, int N>
  __device__ __forceinline__ float weigh(float (&scores)[N][4], Visible visible, float scale) {
    if (visible.from > 0 || visible.to < 8 * N || (H::kSparse && visible.blocks != ~0u)) {
#pragma unroll
      for (int j = 0; j < 2 * N; j++) {
        const int key = column(j / 2) + j % 2;
        const bool dropped = H::kSparse && (visible.blocks >> (key / kIndexBlock) & 1) == 0;
        if (key < visible.from || key >= visible.to || dropped) scores[j / 2][2 * I + j % 2] = -INFINITY;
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
    return shrink;
  }

  template <int I>
  __device__ __forceinline__ void rescale(float shrink) {
#pragma unroll
    for (int n = 0; n < H::kPart / 8; n++) {
      sums[n][2 * I] *= shrink;
      sums[n][2 * I + 1] *= shrink;
    }
  }

  // Makes the left operand of a product with values from the weights of a page's two halves.
  static __device__ __forceinline__ void round_weights(uint32_t (&weights)[4], const float (&low)[4], const float (&high)[4]) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      weights[i] = pair_as<H::kMath>(low[2 * i], low[2 * i + 1]);
      weights[2 + i] = pair_as<H::kMath>(high[2 * i], high[2 * i + 1]);
    }
  }

  template <int Pages, bool FP8>
  __device__ __forceinline__ void add_values(const float (&scores)[2 * Pages][4], Slab<H, FP8>* slabs) {
    constexpr int kRuns = Slab<H, FP8>::kRuns, kMath = H::kMath;
#pragma unroll
    for (int p = 0; p < Pages; p++) {
      uint32_t weights[4];
      round_weights(weights, scores[2 * p], scores[2 * p + 1]);
#pragma unroll
      for (int i = 0; i < Slab<H, FP8>::kLoads; i++) {
        uint32_t values[kRuns][4];
        slabs[p].load_values(values, i, threadIdx.x % kWarp);
#pragma unroll
        for (int r = 0; r < kRuns; r++) {
          const int n = i * kRuns + r;
          if (n >= H::kPart / 16) continue;
          mma<kMath>(sums[2 * n], weights, values[r][0], values[r][1]);
          mma<kMath>(sums[2 * n + 1], weights, values[r][2], values[r][3]);
        }
      }
    }
  }

  __device__ __forceinline__ void finish() {
    total[0] = warp_reduce<4>(total[0], Sum());
    total[1] = warp_reduce<4>(total[1], Sum());
  }

  // Stores the sums of query(i), times a factor, from an index of dst on.
  __device__ __forceinline__ void store(int i, float by, void* dst, int dst_type, int64_t start) const {
#pragma unroll
    for (int n = 0; n < H::kPart / 8; n++) store_as<2>(dst_type, dst, start + column(n), {{sums[n][2 * i] * by, sums[n][2 * i + 1] * by}});
  }
};
