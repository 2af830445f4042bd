// The index of sparse attention. See device.Indexer.
#pragma once

#include "batch.cuh"
#include "reduce.cuh"

constexpr int kIndexQueries = 32;  // is device.MaxIndexHeads
constexpr int kScoreThreads = 128, kChooseThreads = 256;

// Reports whether row r, of a grid that has a block for each, continues the same sequence as another.
__device__ __forceinline__ bool in_span(const Row* rows, int r, const Row& other) {
  return r >= 0 && r < (int)gridDim.x && rows[r].position >= 0 && rows[r].pages == other.pages;
}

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
    const int earlier = position % kIndexBlock;
    const bool complete = earlier == kIndexBlock - 1;
    if (!complete && in_span(rows, r + 1, row)) return;
    int fresh = 0;  // of the earlier rows
    while (fresh < earlier && in_span(rows, r - fresh - 1, row)) fresh++;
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

// Grid: (rows, any number of blocks that share the keys). Dynamic shared memory: kIndexQueries queries.
// The first row of each run that fills them scores the keys for the whole run. The other blocks have nothing to do.
extern "C" __global__ void __launch_bounds__(kScoreThreads)
    index_score(float* scores, int64_t score_stride, const float* qk, int64_t qk_stride, const float* keys, const Row* rows,
                const int* page_table, int heads, int dim, int budget) {
  take_turn();
  const int first = blockIdx.x, most = kIndexQueries / heads;
  const Row row = rows[first];
  if (row.position < 0 || (row.position % most != 0 && in_span(rows, first - 1, row))) return;
  int count = 1;
  while ((row.position + count) % most != 0 && in_span(rows, first + count, row)) count++;
  const int blocks = (row.position + count) / kIndexBlock;  // that the last row has
  if (blocks <= budget) return;

  float* queries = reinterpret_cast<float*>(dynamic_shared());
  const int width = heads * dim, padded = (count * heads + 3) / 4 * 4 * dim;
  for (int at = threadIdx.x; at < padded; at += kScoreThreads) {
    queries[at] = at < count * width ? qk[(first + at / width) * qk_stride + at % width] : 0;
  }
  __syncthreads();

  for (int b = blockIdx.y * kScoreThreads + threadIdx.x; b < blocks; b += gridDim.y * kScoreThreads) {
    const float* key = keys + index_key(page_table + row.pages, b, dim);
    float sums[kIndexQueries] = {};
    for (int col = 0; col < dim; col += 4) {
      const Pack<float, 4> k = load_floats<4>(key + col);
#pragma unroll
      for (int q = 0; q < kIndexQueries; q++) {
        if (q % 4 == 0 && q >= count * heads) break;
        const Pack<float, 4> query = load_floats<4>(queries + q * dim + col);
#pragma unroll
        for (int i = 0; i < 4; i++) sums[q] += query.at[i] * k.at[i];
      }
    }
    float score = 0;
    int r = 0, head = 0;
#pragma unroll
    for (int q = 0; q < kIndexQueries; q++) {
      score += fmaxf(sums[q], 0);
      if (++head < heads) continue;
      if (r < count) scores[(first + r) * score_stride + b] = score;
      r++, head = 0, score = 0;
    }
  }
}

// The least of the best scores, and how many of those equal it.
struct Threshold {
  uint32_t least;
  int ties;
};

// Settles one byte at a time. Scores are not negative, so their bits have their order.
__device__ __forceinline__ Threshold least_of_best(const uint32_t* scores, int blocks, int budget) {
  static_assert(kChooseThreads == 256, "a thread for each value of a byte");
  __shared__ int counts[kChooseThreads];
  __shared__ Threshold settled;
  const int digit = kChooseThreads - 1 - threadIdx.x;
  Threshold t = {0, budget};
  for (int shift = 24; shift >= 0; shift -= 8) {
    counts[digit] = 0;
    __syncthreads();
    for (int b = threadIdx.x; b < blocks; b += kChooseThreads) {
      const uint32_t score = scores[b];
      if ((score ^ t.least) >> shift >> 8 == 0) atomicAdd(&counts[score >> shift & 0xff], 1);
    }
    __syncthreads();
    const int count = counts[digit], above = block_prefix(count);
    if (above < t.ties && t.ties <= above + count) settled = {t.least | (uint32_t)digit << shift, t.ties - above};
    __syncthreads();
    t = settled;
  }
  return t;
}

// Grid: rows.
extern "C" __global__ void __launch_bounds__(kChooseThreads)
    index_choose(uint32_t* chosen, int64_t chosen_stride, const uint32_t* scores, int64_t score_stride, const Row* rows, int budget) {
  take_turn();
  const int position = rows[blockIdx.x].position, blocks = (position + 1) / kIndexBlock;
  if (position < 0) return;
  scores += blockIdx.x * score_stride;
  const int scored = blocks > budget ? blocks : 0;
  Threshold t = {};
  if (scored > 0) t = least_of_best(scores, blocks, budget);

  // A thread makes a run of words, so that one sum over the threads puts the ties in order.
  const int words = position / kIndexBlock / 32 + 1, each = (words + kChooseThreads - 1) / kChooseThreads;
  const int first = threadIdx.x * each, end = lesser(first + each, words);
  int tied = 0;
  for (int b = 32 * first; b < lesser(32 * end, scored); b++) tied += scores[b] == t.least;
  if (scored > 0) t.ties -= block_prefix(tied);
  for (int w = first; w < end; w++) {
    uint32_t word = ~0u;
    for (int b = 32 * w; b < lesser(32 * w + 32, scored); b++) {
      if (scores[b] < t.least || (scores[b] == t.least && t.ties-- <= 0)) word ^= 1u << b % 32;
    }
    chosen[blockIdx.x * chosen_stride + w] = word;
  }
}
