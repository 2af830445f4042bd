// Launch limits, and how threads behave.
#include <algorithm>
#include <numeric>

#include "harness.h"

static int nans(const Floats& values) {
  return std::count_if(values.begin(), values.end(), [](float x) { return std::isnan(x); });
}

CASE(grids_and_blocks_have_limits, "a grid of 1 x 65536") {
  Gpu gpu;
  CUdeviceptr p = gpu.upload(Floats(2048));
  OK(gpu.run("increment", {2, 1024}, p));
  CHECK(gpu.read(p, 2048) == Floats(2048, 1));
  CHECK(gpu.launch("increment", {1, 1025}, p) == CUDA_ERROR_INVALID_VALUE);
  CHECK(gpu.launch("increment", {0, 1}, p) == CUDA_ERROR_INVALID_VALUE);
  CHECK(gpu.launch("increment", {1, 1, 0, 65536}, p) == CUDA_ERROR_INVALID_VALUE);
}

CASE(launch_bounds_hold, "bounded: 65 threads exceed its launch bounds of 64") {
  Gpu gpu;
  OK(gpu.run("bounded", {1, 64}));
  CHECK(gpu.launch("bounded", {1, 65}) == CUDA_ERROR_INVALID_VALUE);
}

CASE(every_thread_of_an_overlapped_kernel_waits, "ended without await_previous") {
  Gpu gpu;
  OK(gpu.run("await_below", {1, 64}, 0));
  OK(gpu.run("await_below", {1, 64, 0, 1, true}, 64));
  CHECK(gpu.run("await_below", {1, 64, 0, 1, true}, 63) == CUDA_ERROR_LAUNCH_FAILED);
}

CASE(registers_limit_a_block, "too few registers") {
  Gpu gpu;
  OK(gpu.run("hungry", {1, 256}, gpu.alloc(96), 1));
  CHECK(gpu.launch("hungry", {1, 1024}, gpu.alloc(96), 1) == CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
}

CASE(over_48_kb_of_shared_memory_needs_opting_in, "opt in") {
  Gpu gpu;
  CUdeviceptr out = gpu.alloc(1);
  unsigned room = 47 << 10, most = 226 << 10;  // the kernel has 1 KB of its own
  OK(gpu.run("touch_shared", {1, 1, room}, out, 0, 1));
  CHECK(gpu.launch("touch_shared", {1, 1, room + 1}, out, 0, 1) == CUDA_ERROR_INVALID_VALUE);
  auto opt_in = [&](int n) {
    return cuFuncSetAttribute(gpu.function("touch_shared"), CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, n);
  };
  CHECK(opt_in(most + 1) == CUDA_ERROR_INVALID_VALUE);
  OK(opt_in(most));
  OK(gpu.run("touch_shared", {1, 1, most}, out, most / 4 - 1, 1));
}

CASE(every_block_finds_shared_memory_poisoned, "") {
  Gpu gpu;
  for (int dynamic : {0, 1}) {
    CUdeviceptr out = gpu.upload(Floats(3));
    OK(gpu.run("touch_shared", {3, 1, 64}, out, 5, dynamic));
    CHECK(nans(gpu.read(out, 3)) == 3);
  }
}

CASE(dynamic_shared_memory_ends, "kernel touch_shared: illegal address") {
  Gpu gpu;
  CHECK(gpu.run("touch_shared", {1, 1, 64}, gpu.alloc(1), 16, 1) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

CASE(static_shared_arrays_end, "out of bounds at") {
  Gpu gpu;
  CHECK(gpu.run("touch_shared", {}, gpu.alloc(1), 256, 0) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

CASE(vectors_are_aligned, "kernel load_vector: misaligned access") {
  Gpu gpu;
  CUdeviceptr p = gpu.alloc(16);
  OK(gpu.run("load_vector", {}, p, p, 4));
  CHECK(gpu.run("load_vector", {}, p, p, 6) == CUDA_ERROR_MISALIGNED_ADDRESS);
}

CASE(a_missing_barrier_shows, "") {
  Gpu gpu;
  CUdeviceptr out = gpu.alloc(128);
  auto right = [&](int distance, int sync) {
    OK(gpu.run("exchange", {1, 128}, out, distance, sync));
    Floats got = gpu.read(out, 128);
    for (int t = 0; t < 128; t++) {
      if (got[t] != (t ^ distance)) return false;
    }
    return true;
  };
  CHECK(right(32, 2) && right(1, 1));
  CHECK(!right(32, 1) && !right(1, 0));
}

CASE(no_warp_is_always_first, "") {
  Gpu gpu;
  CUdeviceptr out = gpu.alloc(64 * 64);
  for (int writer : {0, 31, 32, 63}) {
    for (int sync : {0, 1}) {
      OK(gpu.run("announce", {64, 64}, out, writer, sync));
      CHECK((nans(gpu.read(out, 64 * 64)) == 0) == sync);
    }
  }
}

CASE(blocks_run_once_each_in_varying_orders, "") {
  Gpu gpu;
  std::vector<std::vector<int>> orders;
  std::vector<int> all(600);
  std::iota(all.begin(), all.end(), 0);
  for (int i = 0; i < 4; i++) {
    CUdeviceptr order = gpu.alloc(600);
    OK(gpu.run("number_blocks", {30, 1, 0, 20}, order, gpu.upload<int>({0})));
    orders.push_back(gpu.read<int>(order, 600));
    CHECK(std::is_permutation(all.begin(), all.end(), orders.back().begin()));
  }
  CHECK(std::count(orders.begin(), orders.end(), orders[0]) < 4);
}

CASE(an_endless_loop_is_named, "kernel spin: a block does not end") {
  setenv("LOCKSTEP_STANDIN_BLOCK_SECONDS", "1", 1);
  Gpu gpu;
  CHECK(gpu.run("spin", {}, gpu.alloc(1)) == CUDA_ERROR_LAUNCH_TIMEOUT);
}

CASE(a_barrier_does_not_wait_for_exited_threads, "") {
  Gpu gpu;
  CUdeviceptr out = gpu.alloc(1);
  OK(gpu.run("diverge", {1, 100}, out, 0));
  CHECK(gpu.read<int>(out, 1)[0] == 36);
}

static void diverges(int how) {
  Gpu gpu;
  CHECK(gpu.run("diverge", {1, 64}, gpu.alloc(1), how) == CUDA_ERROR_LAUNCH_FAILED);
}

CASE(barriers_must_not_diverge, "kernel diverge: divergent __syncthreads") { diverges(1); }
CASE(shuffles_must_not_diverge, "divergent __shfl_xor_sync") { diverges(2); }
CASE(a_mask_must_hold_its_caller, "omits the caller") { diverges(3); }
CASE(mma_needs_a_whole_warp, "needs a whole warp") { diverges(4); }

CASE(shuffles_follow_the_guide, "") {
  Gpu gpu;
  CUdeviceptr out = gpu.upload(Floats(176));
  OK(gpu.run("shuffles", {1, 32}, out));
  auto got = gpu.read<int>(out, 176);
  for (int lane = 0; lane < 32; lane++) {
    CHECK(got[lane] == lane / 8 * 8 + 2);
    CHECK(got[32 + lane] == (lane % 16 < 3 ? lane : lane - 3));
    CHECK(got[64 + lane] == (lane % 16 > 12 ? lane : lane + 3));
    CHECK(got[96 + lane] == (lane ^ 5) && got[128 + lane] == 0x11111111 && got[160 + lane % 16] == -1);
  }
}

static CUresult copy_async(int to, int from, Floats* got = nullptr) {
  Gpu gpu;
  CUdeviceptr out = gpu.alloc(9);
  CUresult result = gpu.run("copy_async", {1, 1, 48}, out, gpu.upload(Floats(8, 7)), to, from);
  if (got) *got = gpu.read(out, 9);
  return result;
}

CASE(cp_async_lands_at_its_wait, "") {
  Floats got;
  OK(copy_async(4, 4, &got));
  CHECK(got[3] == 0 && got[6] == 0 && got[7] == 7 && nans(got) == 6);
}

CASE(cp_async_sources_are_aligned, "misaligned cp.async source") { CHECK(copy_async(4, 2) == CUDA_ERROR_MISALIGNED_ADDRESS); }
CASE(cp_async_targets_are_aligned, "misaligned cp.async dest") { CHECK(copy_async(2, 4) == CUDA_ERROR_MISALIGNED_ADDRESS); }
CASE(cp_async_targets_are_shared, "outside shared memory") { CHECK(copy_async(12, 4) == CUDA_ERROR_ILLEGAL_ADDRESS); }

CASE(ldmatrix_and_mma_multiply_aligned_rows, "misaligned ldmatrix row") {
  Gpu gpu;
  Floats a(256), b(256), want(256);
  for (int i = 0; i < 256; i++) a[i] = i * 7 % 23 - 11, b[i] = i * 5 % 19 - 9;
  for (int i = 0; i < 256; i++) {
    for (int k = 0; k < 16; k++) want[i] += a[i / 16 * 16 + k] * b[k * 16 + i % 16];
  }
  CUdeviceptr c = gpu.alloc(256);
  OK(gpu.run("multiply", {1, 32}, c, gpu.upload(a), gpu.upload(b), 0));
  CHECK(gpu.read(c, 256) == want);
  CHECK(gpu.run("multiply", {1, 32}, c, c, c, 4) == CUDA_ERROR_MISALIGNED_ADDRESS);
}
