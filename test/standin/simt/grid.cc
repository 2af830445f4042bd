// The scheduler. Blocks run one at a time. Between two barriers each warp runs as far as it can
// before the next starts, and so does each lane between two warp operations. Every order is drawn
// afresh, so code that leans on one reads poison or stale values.
#include "simt/grid.h"

#include <cstring>
#include <numeric>

#include "common/gpus.h"
#include "driver/fault.h"
#include "simt/fibre.h"
#include "simt/races.h"
#include "simt/shared.h"
#include "simt/wgmma.h"

namespace standin::simt {

Position position;

namespace {

struct Thread {
  Fibre fibre;
  Dim index;
  uint32_t mask;
  Site site;
  const WarpOp* op;
  bool early;  // it has yet to wait for the kernel before
};

struct Warp {
  uint32_t live, runnable, converging;  // any other live lane is at the barrier
  bool descending;
  Thread threads[32];
  void* operands[32];
};

struct Block {
  Warp warps[kMaxThreads / 32];
  int order[kMaxThreads / 32];
  int warp_count, turn, live;
  Warp* warp;  // the one running

  Site barrier_site;
  Votes votes, result;
} block;

const Kernel* kernel;
const uint64_t* arguments;
bool overlapping;
volatile uint64_t blocks_begun;
Fibre scheduler;
Random& random = *new Random;

int lowest(uint32_t lanes) { return __builtin_ctz(lanes); }

[[noreturn]] void diverged(const std::string& why) { raise_fault(CUDA_ERROR_LAUNCH_FAILED, "divergent " + why); }

void release_block() {
  for (int w = 0; w < block.warp_count; w++) {
    block.warps[w].runnable = block.warps[w].live;
    block.warps[w].descending = random.below(2);
  }
  random.shuffle(block.order, block.warp_count);
  block.turn = 0;
  races::pass_barrier();
  block.result = block.votes;
  block.votes = {};
}

// A warp that cannot run must be wholly at the barrier or gone: no other warp can help it.
// Returns false when the block has ended.
bool next_warp() {
  if (block.warp->converging) {
    const Thread& stuck = block.warp->threads[lowest(block.warp->converging)];
    diverged(format("%s at line %d: of its mask %#x, only lanes %#x are at a warp operation, or not at the same one",
                    stuck.op->name, stuck.site, stuck.mask, block.warp->converging));
  }
  if (!block.live) return false;
  do {
    if (++block.turn == block.warp_count) release_block();
    block.warp = &block.warps[block.order[block.turn]];
  } while (!block.warp->runnable);
  return true;
}

// yield saves the running fibre, and resumes the next thread, which may be the same.
inline void yield(Fibre* save) {
  if (!block.warp->runnable && !next_warp()) return standin_switch_fibre(save, scheduler);
  Warp& warp = *block.warp;
  int lane = warp.descending ? 31 - __builtin_clz(warp.runnable) : lowest(warp.runnable);
  warp.runnable &= ~(1u << lane);
  Thread& next = warp.threads[lane];
  position.thread = next.index;
  position.lane = lane;
  if (&next.fibre != save) standin_switch_fibre(save, next.fibre);
}

// Every lane of the mask that has not exited must come to the same operation, with the same mask.
void try_warp_op(Warp& warp, const Thread& one) {
  uint32_t present = one.mask & warp.live;
  if (present & ~warp.converging) return;
  for (uint32_t rest = present; rest; rest &= rest - 1) {
    const Thread& other = warp.threads[lowest(rest)];
    if (other.op != one.op || other.mask != one.mask || (one.op->aligned && other.site != one.site)) return;
  }
  if (one.op->aligned && present != ~0u) {
    diverged(format("%s at line %d: it needs a whole warp, and has lanes %#x", one.op->name, one.site, present));
  }
  one.op->apply(warp.operands, present);
  warp.converging &= ~present;
  warp.runnable |= present;
  warp.descending = random.below(2);
}

void thread_main() {
  forget_copies();
  Warp& warp = *block.warp;
  Thread& self = warp.threads[position.lane];
  self.early = overlapping;
  kernel->call(arguments);
  wgmma::end_thread();
  if (self.early) fail(Fault::kTrap, "it overlaps the kernel before, and ended without await_previous");
  warp.live &= ~(1u << position.lane);
  block.live--;
  for (uint32_t rest = warp.converging; rest; rest &= (rest - 1) & warp.converging) {
    try_warp_op(warp, warp.threads[lowest(rest)]);
  }
  yield(&self.fibre);
}

void run_block(int threads) {
  poison_shared();
  races::begin_block();
  blocks_begun = blocks_begun + 1;
  for (int t = 0; t < threads; t++) block.warps[t / 32].threads[t % 32].fibre = new_fibre(t, thread_main);
  for (int w = 0; w < block.warp_count; w++) {
    block.warps[w].live = threads - w * 32 >= 32 ? ~0u : (1u << threads % 32) - 1;
    block.warps[w].converging = 0;
  }
  block.live = threads;
  release_block();
  block.warp = &block.warps[block.order[0]];
  yield(&scheduler);
}

}  // namespace

Votes barrier(Site site, bool predicate) {
  if (block.votes.yes + block.votes.no && block.barrier_site != site) {
    diverged(format("__syncthreads: threads wait at lines %d and %d", block.barrier_site, site));
  }
  block.barrier_site = site;
  (predicate ? block.votes.yes : block.votes.no)++;
  yield(&block.warp->threads[position.lane].fibre);
  return block.result;
}

void converge(const WarpOp& op, uint32_t mask, Site site, void* mine) {
  Warp& warp = *block.warp;
  Thread& self = warp.threads[position.lane];
  if (!(mask >> position.lane & 1)) diverged(format("%s at line %d: mask %#x omits the caller", op.name, site, mask));
  self.op = &op;
  self.mask = mask;
  self.site = site;
  warp.operands[position.lane] = mine;
  warp.converging |= 1u << position.lane;
  if (!(mask & warp.live & ~warp.converging)) try_warp_op(warp, self);
  yield(&self.fibre);
}

void await_previous() { block.warp->threads[position.lane].early = false; }

int thread_number() { return (block.warp - block.warps) * 32 + position.lane; }

void fail(Fault fault, const char* pattern, ...) {
  char why[512];
  va_list args;
  va_start(args, pattern);
  vsnprintf(why, sizeof why, pattern, args);
  va_end(args);
  raise_fault(fault == Fault::kMisaligned ? CUDA_ERROR_MISALIGNED_ADDRESS
              : fault == Fault::kAddress  ? CUDA_ERROR_ILLEGAL_ADDRESS
                                          : CUDA_ERROR_LAUNCH_FAILED,
              why);
}

void run_grid(const Kernel& to_run, const uint64_t* values, Dim grid, Dim size, size_t dynamic_bytes, bool overlaps) {
  kernel = &to_run;
  overlapping = overlaps;
  arguments = values;
  races::begin_grid();
  position.grid_size = grid;
  position.block_size = size;
  set_shared(kernel->static_shared(), dynamic_bytes);
  unsigned threads = size.x * size.y * size.z;
  block.warp_count = (threads + 31) / 32;
  std::iota(block.order, block.order + block.warp_count, 0);
  for (unsigned t = 0; t < threads; t++) {
    block.warps[t / 32].threads[t % 32].index = {t % size.x, t / size.x % size.y, t / size.x / size.y};
  }
  // A stride that shares no factor with the count visits every block once.
  uint64_t blocks = uint64_t{grid.x} * grid.y * grid.z, at = random.below(1u << 31), stride;
  do stride = random.below(1u << 31);
  while (std::gcd(stride, blocks) != 1);
  for (uint64_t i = 0; i < blocks; i++) {
    at = (at + stride) % blocks;
    position.block = {unsigned(at % grid.x), unsigned(at / grid.x % grid.y), unsigned(at / grid.x / grid.y)};
    run_block(threads);
  }
  kernel = nullptr;
}

uint64_t running_block() { return kernel ? blocks_begun : 0; }

std::string abandon_grid() {
  if (!kernel) return "";
  kernel = nullptr;
  const Position& p = position;
  return format(" (block %u,%u,%u, thread %u,%u,%u)", p.block.x, p.block.y, p.block.z, p.thread.x, p.thread.y,
                p.thread.z);
}

}  // namespace standin::simt
