// A mixture of experts (MoE): choosing them, grouping the slots by expert, and combining the results.
#pragma once

#include "batch.cuh"
#include "rank.cuh"
#include "reduce.cuh"

constexpr int kMaxExperts = 1024;
constexpr int kMaxExpertGroups = 32;  // one for each lane

// Slot row*chosen+j is the row's j-th choice, in order of expert. After all of those comes one for each row's shared expert.
struct Slot {
  int expert;  // counted from the first that is held; negative if it is not held, or the row only pads the batch
  float share;
};

// Slots of one expert, for one row of a product's blocks. They are order[first] and on.
struct Bundle {
  int expert, first;
  int count;  // 0 in a bundle that only fills the grid
};

// The slots of one block of a product. A dense layer has no bundles and no order: it is one expert, whose slots are its rows.
struct BlockSlots : Bundle {
  const int* order;

  // size is the most slots in a bundle.
  __device__ __forceinline__ BlockSlots(const Bundle* bundles, const int* order, int index, int size, int rows)
      : Bundle(bundles ? bundles[index] : Bundle{0, index * size, lesser(rows - index * size, size)}), order(order) {}

  // Past the end it repeats the last slot, so that loads need no branch around them.
  __device__ __forceinline__ int operator[](int i) const {
    const int at = first + lesser(i, count - 1);
    return order ? order[at] : at;
  }
};

// It rounds each step by itself, so that every copy of it gives the same bits.
__device__ __forceinline__ float expert_sigmoid(float logit) { return __frcp_rn(__fadd_rn(1.0f, expf(-logit))); }

// One row's routing, as device.RouterSpec and device.PerExpert describe it. A whole warp calls each method that needs lanes.
struct Routing {
  const float *logits, *bias, *scale;  // the last two may be null
  int experts, chosen, sigmoid, renormalize, first_held, held;
  int group_size;
  unsigned allowed;  // has a bit for each group

  // What experts are chosen by.
  __device__ __forceinline__ float merit(int e) const {
    if (!sigmoid) return logits[e];
    if (allowed != kAllLanes && !(allowed >> e / group_size & 1)) return -INFINITY;
    return __fadd_rn(expert_sigmoid(logits[e]), bias ? bias[e] : 0.0f);
  }

  __device__ __forceinline__ Rank rank(int e) const { return rank_of(e, merit(e)); }

  __device__ __forceinline__ void allow_best_groups(int groups, int kept) {
    const int lane = threadIdx.x % kWarp;
    group_size = experts / groups;
    float best = -INFINITY, second = -INFINITY;  // the two largest merits of this lane's group
    for (int e = lane * group_size; lane < groups && e < (lane + 1) * group_size; e++) {
      const float value = merit(e);
      second = fmaxf(second, fminf(best, value));
      best = fmaxf(best, value);
    }
    const Rank mine = lane < groups ? rank_of(lane, best + second) : kBelowAll;
    int above = 0;
    for (int g = 0; g < groups; g++) above += __shfl_sync(kAllLanes, mine, g) > mine;
    allowed = __ballot_sync(kAllLanes, lane < groups && above < kept);
  }

  __device__ __forceinline__ void choose(Slot* slots) const {
    const int lane = threadIdx.x % kWarp;
    Rank floor = kAboveAll;
    float top = 0;
    for (int j = 0; j < chosen; j++) {
      Rank best = kBelowAll;
      for (int e = lane; e < experts; e += kWarp) {
        if (const Rank mine = rank(e); mine < floor) best = greater(best, mine);
      }
      floor = warp_reduce(best, Max());
      if (j == 0) top = logit_of(floor);
    }

    const auto score = [&](int e) { return sigmoid ? expert_sigmoid(logits[e]) : expf(logits[e] - top); };
    float total = 0;
    for (int e = lane; e < experts; e += kWarp) {
      if (renormalize ? rank(e) >= floor : !sigmoid) total += score(e);
      if (!(fabsf(logits[e]) <= FLT_MAX)) total = NAN;
    }
    total = warp_reduce(total, Sum());
    if (sigmoid) total += renormalize ? 1e-20f : 1.0f;

    for (int first = 0; first < experts; first += kWarp) {
      const int e = first + lane;
      const bool taken = e < experts && rank(e) >= floor;
      const unsigned takers = __ballot_sync(kAllLanes, taken);
      if (taken) {
        const int local = e - first_held;
        slots[__popc(takers & ((1u << lane) - 1))] = {local < held ? local : -1, score(e) / total * (scale ? scale[e] : 1.0f)};
      }
      slots += __popc(takers);
    }
  }
};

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
extern "C" __global__ void __launch_bounds__(1024, 1)
    route(Slot* slots, int count, int experts, int* order, Bundle* bundles, int bundle_count, int size, const float* logits,
          int64_t logit_stride, const Row* rows, int chosen, int renormalize, int sigmoid, int groups, int chosen_groups,
          const float* bias, const float* scale, int shared, int shared_gate, int first_held, int held) {
  take_turn();
  const int row = (blockIdx.x * blockDim.x + threadIdx.x) / kWarp, lane = threadIdx.x % kWarp;
  if (row * chosen < count) {
    logits += row * logit_stride;
    const bool pads = rows && rows[row].position < 0;
    if (pads) {
      for (int j = lane; j < chosen; j += kWarp) slots[row * chosen + j] = {-1, 0.0f};
    } else {
      Routing routing = {logits, bias, scale, experts, chosen, sigmoid, renormalize, first_held, held, experts, kAllLanes};
      if (groups > 0) routing.allow_best_groups(groups, chosen_groups);
      routing.choose(slots + row * chosen);
    }
    if (shared && lane == 0) slots[count + row] = {pads ? -1 : 0, shared_gate ? expert_sigmoid(logits[experts]) : 1.0f};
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
__device__ __forceinline__ void combine_row(void* dst, int dst_type, const void* src, int64_t src_stride, int src_type,
                                            const Slot* slots, int chosen, int shared, int cols) {
  const int row = blockIdx.x, col = (blockIdx.y * blockDim.x + threadIdx.x) * W;
  if (col >= cols) return;
  Pack<float, W> sums = {};
  // A slot without an expert is read too, so that no load waits for another.
#pragma unroll 4
  for (int j = 0; j < chosen + shared; j++) {
    const int index = j < chosen ? row * chosen + j : gridDim.x * chosen + row;
    const Slot slot = slots[index];
    const Pack<float, W> values = load_pack<W>(sum_type(src_type), src, index * src_stride + col);
#pragma unroll
    for (int i = 0; i < W; i++) sums.at[i] += slot.expert < 0 ? 0.0f : slot.share * values.at[i];
  }
  store_as<W>(sum_type(dst_type), dst, col, sums);
}

// Grid: (rows, enough for a thread per width columns). width is 4 if every row is aligned for it, else 1. shared is 0 or 1.
extern "C" __global__ void combine(void* dst, int64_t dst_stride, int dst_type, const void* src, int64_t src_stride, int src_type,
                                   const Slot* slots, int chosen, int shared, int cols, int width) {
  take_turn();
  dst = element(dst_type, dst, blockIdx.x * dst_stride);
  if (width == 4) {
    combine_row<4>(dst, dst_type, src, src_stride, src_type, slots, chosen, shared, cols);
  } else {
    combine_row<1>(dst, dst_type, src, src_stride, src_type, slots, chosen, shared, cols);
  }
}
