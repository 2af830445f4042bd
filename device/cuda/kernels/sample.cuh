// Sampling and logprobs. It follows the CPU's sampler step for step and uses the
// same random numbers, so the two differ only where rounding moves a boundary.
#pragma once

#include "adjust.cuh"
#include "batch.cuh"
#include "logits.cuh"

constexpr int kNotFinite = -1, kNoneAllowed = -2, kNoLogprobs = -1;

// A device.Pick is the picked token followed by its alternatives.
struct Scored {
  int token;
  float logprob;
};

__device__ __forceinline__ uint64_t split_mix(uint64_t x) {
  x += 0x9e3779b97f4a7c15ull;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}

// Is device.Draw.Uniform.
__device__ __forceinline__ double uniform(const Draw& draw, int round) {
  const uint64_t seed = (uint64_t)draw.seed_high << 32 | draw.seed_low;
  return (double)(split_mix(split_mix(seed) + ((uint64_t)draw.position << 32 | (uint64_t)round)) >> 11) / (double)(1ull << 53);
}

// Draws from the kept tokens that start a sorted list.
__device__ __forceinline__ int among_listed(const Rank* list, int kept, const Draw& draw, Softmax softmax) {
  const auto weight = [&](int i) { return softmax(logit_of(list[i])); };
  const auto mass = [&](int count) {
    double sum = 0;
    for (int i = threadIdx.x; i < count; i += blockDim.x) sum += weight(i);
    return block_reduce(sum, Sum());
  };
  if (draw.top_p < 1) kept = locate(kept, draw.top_p * mass(kept), weight) + 1;
  return token_of(list[locate(kept, uniform(draw, 0) * mass(kept), weight)]);
}

// Is among_listed for a top_k that no list holds.
__device__ __forceinline__ int among_many(const Logits& logits, const Draw& draw, Softmax softmax) {
  Rank floor = logits.kth(draw.top_k);
  if (draw.top_p < 1) floor = logits.reach(draw.top_p * logits.mass(floor, softmax), softmax);
  return token_of(logits.reach(uniform(draw, 0) * logits.mass(floor, softmax), softmax));
}

// Applies top-p without a sort. It draws from all tokens, and accepts the draw if the
// tokens ahead of it weigh less than the threshold. Otherwise it draws again from those alone.
__device__ __forceinline__ int among_all(const Logits& logits, const Draw& draw, Softmax softmax) {
  __shared__ double of_warp[kWarp];  // the weight of each warp's run of consecutive tokens
  const int warps = blockDim.x / kWarp, warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int run = (logits.count + blockDim.x - 1) / blockDim.x * kWarp;

  int picked = 0;
  float picked_logit = -INFINITY;
  const auto weight = [&](int token, float logit) {
    return logit > picked_logit || (logit == picked_logit && token < picked) ? softmax(logit) : 0.0f;
  };
  double threshold = 0;
  for (int round = 0;; round++) {
    float mine = 0;
    logits.walk(warp * run + lane, lesser((warp + 1) * run, logits.count), kWarp,
                [&](int token, float logit) { mine += weight(token, logit); });
    const double sum = warp_reduce((double)mine, Sum());
    if (lane == 0) of_warp[warp] = sum;
    __syncthreads();
    double left = 0;
    for (int w = 0; w < warps; w++) left += of_warp[w];
    if (round == 0) {
      threshold = draw.top_p * left;
    } else if (left < threshold || left == 0) {
      return picked;
    }

    int first = 0;
    double point = uniform(draw, round) * left, within = 0;
    for (int w = 0; w < warps && point >= 0; w++) {
      if (of_warp[w] > 0) {
        first = w * run;
        within = point;
        point -= of_warp[w];
      }
    }
    picked = first + locate(lesser(run, logits.count - first), within,
                            [&](int i) { return weight(first + i, logits.values[first + i]); });
    if (draw.top_p >= 1) return picked;
    picked_logit = logits.values[picked];
  }
}

// Picks among the tokens that are not dropped, of which best is the likeliest.
__device__ __forceinline__ int pick_token(const Logits& logits, const Draw& draw, Rank* list, Rank best, Rank best_of_thread) {
  if (draw.temperature == 0) return token_of(best);
  const Softmax softmax = {logit_of(best), fminf(1.0f / draw.temperature, FLT_MAX), draw.min_p};
  if (draw.top_k <= 0 || draw.top_k >= logits.count) return among_all(logits, draw, softmax);
  if (draw.top_k > kListed) return among_many(logits, draw, softmax);
  return among_listed(list, logits.likeliest(list, draw.top_k, best_of_thread), draw, softmax);
}

// Grid: rows. The block's size is a power of 2, from 32 to 1024. originals has room for a float for each adjustment.
extern "C" __global__ void __launch_bounds__(1024)
    sample(float* picks, int64_t pick_stride, float* all_logits, int64_t logit_stride, int vocab, const Draw* draws,
           const Row* rows, const LogitAdjustment* adjustments, float* originals, const uint32_t* masks) {
  take_turn();
  __shared__ Rank list[kListed];
  const Draw& draw = draws[blockIdx.x];
  float* values = all_logits + blockIdx.x * logit_stride;
  const Logits logits = {values, vocab};
  Scored* pick = reinterpret_cast<Scored*>(picks + blockIdx.x * pick_stride);

  Rank best_of_thread = logits.best_of_thread(-FLT_MAX), best = block_reduce(best_of_thread, Max());
  if (best == kAboveAll) {
    if (threadIdx.x == 0) pick->token = kNotFinite;
    return;
  }

  // Logprobs are those of the model's own logits, so they come before the adjustments.
  const bool scored = draw.logprobs != kNoLogprobs;
  const float top = logit_of(best);
  float log_total = 0;
  if (scored) {
    log_total = logf((float)logits.mass(kBelowAll, Softmax{top, 1.0f, 0.0f}));
    const int alternatives = draw.logprobs > 0 ? logits.likeliest(list, lesser(draw.logprobs, vocab), best_of_thread) : 0;
    if ((int)threadIdx.x < alternatives) {
      const Rank rank = list[threadIdx.x];
      pick[1 + threadIdx.x] = {token_of(rank), logit_of(rank) - top - log_total};
    }
  }

  const int pending = draw.pending ? rows[draw.row].picked : -1;
  AdjustedRow adjusted = {draw, values, vocab, adjustments + draw.adjustments, originals + draw.adjustments,
                          pending < vocab ? pending : -1, 0.0f};
  if (adjusted.changes()) {
    adjusted.apply(masks + draw.mask);
    best_of_thread = logits.best_of_thread(kDropped);
    best = block_reduce(best_of_thread, Max());
    if (best == kAboveAll || best == kBelowAll) {
      if (threadIdx.x == 0) pick->token = best == kAboveAll ? kNotFinite : kNoneAllowed;
      return;
    }
  }

  const int token = draw.given ? draw.target : pick_token(logits, draw, list, best, best_of_thread);
  if (threadIdx.x == 0) pick->token = token;
  if (!scored) return;
  const float logit = adjusted.original(token);
  if (threadIdx.x == 0) pick->logprob = logit - top - log_total;
}
