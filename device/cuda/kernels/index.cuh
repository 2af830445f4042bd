// The index of sparse attention. See device.Indexer.
#pragma once

#include "batch.cuh"
#include "rank.cuh"
#include "reduce.cuh"

constexpr int kChooseThreads = 512;

// A layer's index keys are [page][block of the page][dim]. An incomplete block has the sum of its rows' keys so far.
__device__ __forceinline__ int64_t index_key(const int* pages, int block, int dim) {
  constexpr int kPageBlocks = kPage / kIndexBlock;
  return ((int64_t)pages[block / kPageBlocks] * kPageBlocks + block % kPageBlocks) * dim;
}

// Grid: (rows, enough for a warp per query and one for the key). It normalises and rotates the queries in place.
// The last of a span's rows in each block brings that block's key up to date.
extern "C" __global__ void index_rows(float* qk, int64_t qk_stride, float* keys, const Row* rows, const int* page_table,
                                      int heads, int dim, const float* query_gain, const float* key_gain, float eps,
                                      const float* inv_freq, int rotary_pairs, float rotary_scale) {
  take_turn();
  const int r = blockIdx.x, lane = threadIdx.x % kWarp, head = (blockIdx.y * blockDim.x + threadIdx.x) / kWarp;
  const Row row = rows[r];
  if (row.position < 0 || head > heads) return;
  float* v = qk + r * qk_stride + head * dim;
  int position = row.position;

  if (head == heads) {
    const auto in_span = [&](int other) { return other >= 0 && other < (int)gridDim.x && rows[other].position >= 0 && rows[other].pages == row.pages; };
    const int earlier = position % kIndexBlock;
    const bool complete = earlier == kIndexBlock - 1;
    if (!complete && in_span(r + 1)) return;
    int fresh = 0;  // of the earlier rows
    while (fresh < earlier && in_span(r - fresh - 1)) fresh++;
    float* key = keys + index_key(page_table + row.pages, position / kIndexBlock, dim);
    for (int col = lane; col < dim; col += kWarp) {
      float sum = fresh < earlier ? key[col] : 0;
      for (int back = fresh; back >= 0; back--) sum += v[col - back * qk_stride];
      key[col] = complete ? sum / kIndexBlock : sum;
    }
    if (!complete) return;
    v = key;
    position -= earlier;
  }

  const float* gain = head == heads ? key_gain : query_gain;
  float squares = 0;
  for (int col = lane; col < dim; col += kWarp) squares += v[col] * v[col];
  const float scale = 1.0f / sqrtf(warp_reduce(squares, Sum()) / dim + eps);
  for (int col = lane; col < dim; col += kWarp) v[col] = v[col] * scale * gain[col];
  __syncwarp();
  for (int i = lane; i < rotary_pairs; i += kWarp) {
    float sine, cosine;
    sincosf((float)position * inv_freq[i], &sine, &cosine);
    const float re = v[i] * rotary_scale, im = v[i + rotary_pairs] * rotary_scale;
    v[i] = re * cosine - im * sine;
    v[i + rotary_pairs] = im * cosine + re * sine;
  }
}

// Is a rank that just budget of the scores reach. It settles one bit at a time.
__device__ __forceinline__ Rank least_chosen(const float* scores, int blocks, int budget) {
  Rank least = 0;
  for (int bit = kRankBits - 1; bit >= 0; bit--) {
    const Rank tried = least | (Rank)1 << bit;
    int reaching = 0;
    for (int b = threadIdx.x; b < blocks; b += kChooseThreads) reaching += rank_of(b, scores[b]) >= tried;
    reaching = block_reduce(reaching, Sum());
    if (reaching >= budget) least = tried;
    if (reaching == budget) break;
  }
  return least;
}

// Grid: any number of blocks, which share the rows. Each has a row of scratch, with room for a sequence's scores.
extern "C" __global__ void __launch_bounds__(kChooseThreads)
    index_choose(uint32_t* chosen, int64_t chosen_stride, const float* qk, int64_t qk_stride, const float* keys,
                 const Row* rows, int row_count, const int* page_table, int heads, int dim, int budget, float* scratch,
                 int64_t scratch_stride) {
  take_turn();
  const int lane = threadIdx.x % kWarp;
  float* scores = scratch + blockIdx.x * scratch_stride;
  for (int r = blockIdx.x; r < row_count; r += gridDim.x) {
    const Row row = rows[r];
    if (row.position < 0) continue;
    const int blocks = (row.position + 1) / kIndexBlock;
    const bool scored = blocks > budget;
    Rank least = 0;
    if (scored) {
      const float* queries = qk + r * qk_stride;
      for (int b = threadIdx.x / kWarp; b < blocks; b += kChooseThreads / kWarp) {
        const float* key = keys + index_key(page_table + row.pages, b, dim);
        float score = 0;
        for (int h = 0; h < heads; h++) {
          float sum = 0;
#pragma unroll 8
          for (int col = lane; col < dim; col += kWarp) sum += queries[h * dim + col] * key[col];
          score += fmaxf(warp_reduce(sum, Sum()), 0);
        }
        if (lane == 0) scores[b] = score;
      }
      __syncthreads();
      least = least_chosen(scores, blocks, budget);
    }
    for (int first = threadIdx.x - lane; first <= row.position / kIndexBlock; first += kChooseThreads) {
      const int b = first + lane;
      const uint32_t word = __ballot_sync(kAllLanes, !scored || b >= blocks || rank_of(b, scores[b]) >= least);
      if (lane == 0) chosen[r * chosen_stride + first / 32] = word;
    }
    __syncthreads();  // before the next row's scores
  }
}
