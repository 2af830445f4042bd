// Warp shuffles and votes, from the CUDA C++ Programming Guide.
#pragma once

#include <cstring>

#include "simt/kernel.h"

namespace standin::simt {

struct Shuffle {
  uint64_t value, result;
  unsigned source;
};

// The value from a lane that takes no part is undefined: here it is poison.
STANDIN_UNCHECKED inline void apply_shuffle(void* const* lanes, uint32_t present) {
  for (uint32_t rest = present; rest; rest &= rest - 1) {
    auto* mine = static_cast<Shuffle*>(lanes[__builtin_ctz(rest)]);
    mine->result = present >> mine->source & 1 ? static_cast<Shuffle*>(lanes[mine->source])->value : ~uint64_t{0};
  }
}

struct Vote {
  bool predicate;
  uint32_t yes, no;
};

STANDIN_UNCHECKED inline void apply_vote(void* const* lanes, uint32_t present) {
  uint32_t yes = 0;
  for (int i = 0; i < 32; i++) yes |= uint32_t{present >> i & 1 && static_cast<Vote*>(lanes[i])->predicate} << i;
  for (int i = 0; i < 32; i++) {
    if (present >> i & 1) *static_cast<Vote*>(lanes[i]) = {false, yes, present & ~yes};
  }
}

// Of the warp operations, only __syncwarp orders memory.
inline void apply_sync(void* const*, uint32_t) { note_warp_sync(); }

constexpr WarpOp kSyncWarp = {"__syncwarp", false, apply_sync};
constexpr WarpOp kShuffle = {"__shfl_sync", false, apply_shuffle};
constexpr WarpOp kShuffleUp = {"__shfl_up_sync", false, apply_shuffle};
constexpr WarpOp kShuffleDown = {"__shfl_down_sync", false, apply_shuffle};
constexpr WarpOp kShuffleXor = {"__shfl_xor_sync", false, apply_shuffle};
constexpr WarpOp kBallot = {"__ballot_sync", false, apply_vote};
constexpr WarpOp kAny = {"__any_sync", false, apply_vote};
constexpr WarpOp kAll = {"__all_sync", false, apply_vote};

// segment gives the first lane of the caller's part of a warp split into parts of that width.
inline unsigned segment(int width) {
  if (width < 1 || width > 32 || width & (width - 1)) fail(Fault::kTrap, "a shuffle of width %d", width);
  return position.lane & -width;
}

template <class T>
T shuffle(const WarpOp& op, uint32_t mask, T value, unsigned source, Site site) {
  static_assert(sizeof(T) <= 8);
  Shuffle mine = {0, 0, source};
  memcpy(&mine.value, &value, sizeof value);
  converge(op, mask, site, &mine);
  memcpy(static_cast<void*>(&value), &mine.result, sizeof value);
  return value;
}

inline Vote vote(const WarpOp& op, uint32_t mask, bool predicate, Site site) {
  Vote mine = {predicate, 0, 0};
  converge(op, mask, site, &mine);
  return mine;
}

namespace intrinsics {

inline void __syncwarp(unsigned mask = ~0u, Site site = __builtin_LINE()) { converge(kSyncWarp, mask, site, nullptr); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32, Site site = __builtin_LINE()) {
  return shuffle(kShuffle, mask, value, segment(width) | (source & (width - 1)), site);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32, Site site = __builtin_LINE()) {
  unsigned lane = position.lane;
  return shuffle(kShuffleUp, mask, value, lane >= segment(width) + delta ? lane - delta : lane, site);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32, Site site = __builtin_LINE()) {
  unsigned lane = position.lane;
  return shuffle(kShuffleDown, mask, value, lane + delta < segment(width) + width ? lane + delta : lane, site);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32, Site site = __builtin_LINE()) {
  unsigned lane = position.lane, source = lane ^ (bits & 31);
  return shuffle(kShuffleXor, mask, value, source < segment(width) + width ? source : lane, site);
}

inline unsigned __ballot_sync(unsigned mask, int p, Site site = __builtin_LINE()) { return vote(kBallot, mask, p, site).yes; }
inline int __any_sync(unsigned mask, int p, Site site = __builtin_LINE()) { return vote(kAny, mask, p, site).yes != 0; }
inline int __all_sync(unsigned mask, int p, Site site = __builtin_LINE()) { return vote(kAll, mask, p, site).no == 0; }

}  // namespace intrinsics
}  // namespace standin::simt

using namespace standin::simt::intrinsics;
