// What a draw does to its logits before the pick: bias, penalties, bans and the mask.
#pragma once

#include "batch.cuh"
#include "logits.cuh"

constexpr int kUnseen = -1;
constexpr float kBanned = -FLT_MAX;

// Is device.Sampling.Adjust, but gives kDropped for a ban.
__device__ __forceinline__ float adjust(const Draw& draw, float logit, int count, float bias) {
  if (bias == kBanned) return kDropped;
  logit += bias;
  if (count != kUnseen && draw.repetition != 0) logit = logit > 0 ? logit / draw.repetition : logit * draw.repetition;
  if (count > 0) logit -= draw.frequency * count + draw.presence;
  return logit;
}

// A row of logits that is changed in place, and can still tell what a token's was. All the block's threads make every call.
struct AdjustedRow {
  const Draw& draw;
  float* logits;
  int vocab;
  const LogitAdjustment* adjustments;
  float* originals;  // of each adjustment's logit
  int pending;       // the token that the adjustments have yet to count, or negative
  float pending_original;

  __device__ __forceinline__ bool changes() const { return draw.adjustment_count > 0 || draw.mask_words > 0 || pending >= 0; }

  // It begins and ends with a barrier.
  __device__ __forceinline__ void apply(const uint32_t* mask) {
    if (pending >= 0) pending_original = logits[pending];
    __syncthreads();
    bool counted = false;
    for (int i = threadIdx.x; i < draw.adjustment_count; i += blockDim.x) {
      LogitAdjustment adjustment = adjustments[i];
      if (adjustment.token == pending) {
        adjustment.count = greater(adjustment.count, 0) + 1;
        counted = true;
      }
      const float original = originals[i] = logits[adjustment.token];
      logits[adjustment.token] = adjust(draw, original, adjustment.count, adjustment.bias);
    }
    if (!__syncthreads_or(counted) && pending >= 0 && threadIdx.x == 0) logits[pending] = adjust(draw, pending_original, 1, 0);
    __syncthreads();
    const int words = draw.mask_words;
    if (words == 0) return;
    constexpr int kLoads = 8;  // in flight, since none may pass a store
    for (int first = threadIdx.x; first < vocab; first += kLoads * blockDim.x) {
      uint32_t loaded[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; i++) {
        const int word = (first + i * blockDim.x) / 32;
        loaded[i] = word < words ? mask[word] : 0;
      }
#pragma unroll
      for (int i = 0; i < kLoads; i++) {
        const int token = first + i * blockDim.x;
        if (token < vocab && !(loaded[i] >> token % 32 & 1)) logits[token] = kDropped;
      }
    }
    __syncthreads();
  }

  // Is the logit that a token had before apply, which did not drop it.
  __device__ __forceinline__ float original(int token) const {
    if (token == pending) return pending_original;
    int found = -1;
    for (int i = threadIdx.x; i < draw.adjustment_count; i += blockDim.x) {
      if (adjustments[i].token == token) found = i;
    }
    if (draw.adjustment_count > 0) found = block_reduce(found, Max());
    return found < 0 ? logits[token] : originals[found];
  }
};
