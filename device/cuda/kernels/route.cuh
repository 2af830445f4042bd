// A mixture of experts (MoE): choosing them, grouping the slots by expert, and combining the results.
#pragma once

#include "batch.cuh"
#include "rank.cuh"
#include "reduce.cuh"

constexpr int kMaxExperts = 1024;

// Slot row*chosen+j is the row's j-th choice, in order of expert.
struct Slot {
  int expert;  // negative in a row that only pads the batch, which so costs no weights a read
  float share;
};

// Slots of one expert, for one row of a product's blocks. They are order[first] and on.
struct Bundle {
  int expert, first;
  int count;  // 0 in a bundle that only fills the grid
};

// Has a warp fill the slots of a row.
__device__ __forceinline__ void choose(Slot* slots, const float* logits, int experts, int chosen, bool renormalize) {
  const int lane = threadIdx.x % kWarp;
  Rank floor = kAboveAll;
  float top = 0;
  for (int j = 0; j < chosen; j++) {
    Rank best = kBelowAll;
    for (int e = lane; e < experts; e += kWarp) {
      const Rank rank = rank_of(e, logits[e]);
      if (rank < floor) best = greater(best, rank);
    }
    floor = warp_reduce(best, Max());
    if (j == 0) top = logit_of(floor);
  }

  float total = 0;
  for (int e = lane; e < experts; e += kWarp) {
    if (!renormalize || rank_of(e, logits[e]) >= floor) total += expf(logits[e] - top);
    if (!(fabsf(logits[e]) <= FLT_MAX)) total = NAN;
  }
  total = warp_reduce(total, Sum());

  for (int first = 0; first < experts; first += kWarp) {
    const int e = first + lane;
    const bool taken = e < experts && rank_of(e, logits[e]) >= floor;
    const unsigned takers = __ballot_sync(kAllLanes, taken);
    if (taken) slots[__popc(takers & ((1u << lane) - 1))] = {e, expf(logits[e] - top) / total};
    slots += __popc(takers);
  }
}

// Has a block sort the slots by expert into order, and cut them into bundles of at most size.
// The order within an expert varies from run to run, and no result depends on it.
__device__ __forceinline__ void bundle_up(const Slot* slots, int count, int experts, int* order, Bundle* bundles,
                                          int bundle_count, int size) {
  __shared__ int of_expert[kMaxExperts];  // first its count, and then its next place in order
  const int thread = threadIdx.x, threads = blockDim.x;
  for (int e = thread; e < experts; e += threads) of_expert[e] = 0;
  for (int i = thread; i < bundle_count; i += threads) bundles[i] = {};
  __syncthreads();
#pragma unroll 4
  for (int i = thread; i < count; i += threads) {
    if (const int expert = slots[i].expert; expert >= 0) atomicAdd(&of_expert[expert], 1);
  }
  __syncthreads();

  const int each = (experts + threads - 1) / threads, lo = thread * each, hi = lesser(lo + each, experts);
  int my_slots = 0, my_bundles = 0;
  for (int e = lo; e < hi; e++) {
    my_slots += of_expert[e];
    my_bundles += (of_expert[e] + size - 1) / size;
  }
  int place = block_prefix(my_slots), next = block_prefix(my_bundles);
  for (int e = lo; e < hi; e++) {
    const int end = place + of_expert[e];
    of_expert[e] = place;
    for (int first = place; first < end; first += size) bundles[next++] = {e, first, lesser(size, end - first)};
    place = end;
  }
  __syncthreads();
#pragma unroll 4
  for (int i = thread; i < count; i += threads) {
    if (const int expert = slots[i].expert; expert >= 0) order[atomicAdd(&of_expert[expert], 1)] = i;
  }
}

// Grid: enough for a warp per row. rows is null unless some may only pad the batch. A
// grid of one block goes on to do the work of group_slots, which spares a small batch a launch.
extern "C" __global__ void __launch_bounds__(1024)
    route(Slot* slots, int count, int experts, int* order, Bundle* bundles, int bundle_count, int size, const float* logits,
          int64_t logit_stride, const Row* rows, int chosen, int renormalize) {
  take_turn();
  const int row = (blockIdx.x * blockDim.x + threadIdx.x) / kWarp;
  if (row * chosen < count) {
    if (rows && rows[row].position < 0) {
      for (int j = threadIdx.x % kWarp; j < chosen; j += kWarp) slots[row * chosen + j] = {-1, 0.0f};
    } else {
      choose(slots + row * chosen, logits + row * logit_stride, experts, chosen, renormalize);
    }
  }
  if (gridDim.x == 1) bundle_up(slots, count, experts, order, bundles, bundle_count, size);
}

// Grid: one block.
extern "C" __global__ void __launch_bounds__(1024)
    group_slots(const Slot* slots, int count, int experts, int* order, Bundle* bundles, int bundle_count, int size) {
  take_turn();
  bundle_up(slots, count, experts, order, bundles, bundle_count, size);
}

template <int W>
__device__ __forceinline__ void combine_row(float* dst, const float* src, int64_t src_stride, const Slot* slots, int chosen, int cols) {
  const int col = (blockIdx.y * blockDim.x + threadIdx.x) * W;
  if (col >= cols) return;
  if (slots[0].expert < 0) chosen = 0;
  Pack<float, W> sums = {};
#pragma unroll 4
  for (int j = 0; j < chosen; j++) {
    const Pack<float, W> values = load_floats<W>(src + j * src_stride + col);
#pragma unroll
    for (int i = 0; i < W; i++) sums.at[i] += slots[j].share * values.at[i];
  }
  store_as<W>(kF32, dst, col, sums);
}

// Grid: (rows, enough for a thread per width columns). width is 4 if every row is aligned for it, else 1.
extern "C" __global__ void combine(float* dst, int64_t dst_stride, const float* src, int64_t src_stride, const Slot* slots,
                                   int chosen, int cols, int width) {
  take_turn();
  const int first = blockIdx.x * chosen;
  if (width == 4) {
    combine_row<4>(dst + blockIdx.x * dst_stride, src + first * src_stride, src_stride, slots + first, chosen, cols);
  } else {
    combine_row<1>(dst + blockIdx.x * dst_stride, src + first * src_stride, src_stride, slots + first, chosen, cols);
  }
}
