// Cases named races_ run on kernels built with LOCKSTEP_STANDIN_RACES.
#include "harness.h"

CASE(races_are_not_found_in_correct_kernels, "") {
  Gpu gpu;
  CUdeviceptr p = gpu.upload(Floats(256));
  OK(gpu.run("exchange", {1, 128}, p, 32, 2));
  OK(gpu.run("exchange", {1, 128}, p, 1, 1));
  OK(gpu.run("announce", {4, 64}, p, 3, 1));
  OK(gpu.run("reuse", {1, 64}, p, 1));
  OK(gpu.run("number_blocks", {8}, p, gpu.upload<int>({0})));
  OK(gpu.run("multiply", {1, 32}, gpu.alloc(256), p, p, 0));
}

CASE(races_between_lanes, "kernel exchange: race in shared memory") {
  Gpu gpu;
  CHECK(gpu.run("exchange", {1, 32}, gpu.alloc(32), 1, 0) == CUDA_ERROR_LAUNCH_FAILED);
}

CASE(races_between_warps, "kernel exchange: race in shared memory") {
  Gpu gpu;
  CHECK(gpu.run("exchange", {1, 64}, gpu.alloc(64), 32, 1) == CUDA_ERROR_LAUNCH_FAILED);
}

CASE(races_that_change_no_result, "kernel reuse: race in shared memory") {
  Gpu gpu;
  CHECK(gpu.run("reuse", {1, 64}, gpu.alloc(64), 0) == CUDA_ERROR_LAUNCH_FAILED);
}

CASE(races_between_an_atomic_and_a_write, "kernel count: race in shared memory") {
  Gpu gpu;
  OK(gpu.run("count", {1, 64}, gpu.alloc(64), 1));
  CHECK(gpu.run("count", {1, 64}, gpu.alloc(64), 0) == CUDA_ERROR_LAUNCH_FAILED);
}

CASE(races_between_blocks, "a write after a write by thread 0 of another block") {
  Gpu gpu;
  CHECK(gpu.run("store", {2}, gpu.alloc(1), 0, 1.f) == CUDA_ERROR_LAUNCH_FAILED);
}
