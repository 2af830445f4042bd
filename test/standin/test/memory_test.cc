// What may touch which memory.
#include <signal.h>
#include <sys/resource.h>

#include "harness.h"

CASE(new_memory_is_nan, "") {
  Gpu gpu;
  CHECK(std::isnan(gpu.peek(gpu.alloc(1))) && std::isnan(*gpu.pinned(1)));
}

CASE(large_memory_is_poisoned_and_cleared_without_being_committed, "are free") {
  Gpu gpu;
  size_t words = size_t{600} << 20, free, total;
  CUdeviceptr p = gpu.alloc(words), more;
  CHECK(std::isnan(gpu.peek(p + 4 * (words - 1))));
  OK(cuMemsetD32(p + 4, 0, words - 2));
  CHECK(gpu.peek(p + 4) == 0 && gpu.peek(p + 2 * words) == 0 && gpu.peek(p + 4 * (words - 2)) == 0);
  CHECK(std::isnan(gpu.peek(p)) && std::isnan(gpu.peek(p + 4 * (words - 1))));
  rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  CHECK(usage.ru_maxrss < 100 << 10);
  OK(cuMemGetInfo(&free, &total));
  CHECK(total - free == 4 * words);
  CHECK(cuMemAlloc(&more, free + 1) == CUDA_ERROR_OUT_OF_MEMORY);
  OK(cuMemFree(p));
  OK(cuMemAlloc(&more, free + 1));
}

CASE(the_host_cannot_read_device_memory, "the host touched device memory") {
  rlimit no_core = {};
  setrlimit(RLIMIT_CORE, &no_core);
  CHECK(wait_for(spawn([] { *static_cast<volatile float*>(at(Gpu().alloc(1))); })) == -SIGSEGV);
}

CASE(the_hosts_own_faults_reach_its_handler, "") {
  struct sigaction action = {};
  action.sa_sigaction = [](int, siginfo_t* info, void*) { _Exit(info->si_addr != at(16)); };
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);
  Gpu gpu;
  volatile CUdeviceptr wild = 16;
  *static_cast<volatile float*>(at(wild));
  CHECK(false);
}

CASE(a_kernel_can_use_pinned_memory_but_not_pageable, "kernel store: illegal address: pageable host memory") {
  Gpu gpu;
  float *pinned = gpu.pinned(1), pageable = 0;
  OK(gpu.run("store", {}, pinned, 0, 3.f));
  CHECK(*pinned == 3);
  CHECK(gpu.run("store", {}, &pageable, 0, 3.f) == CUDA_ERROR_ILLEGAL_ADDRESS && pageable == 0);
}

CASE(a_kernel_can_use_only_a_peers_memory, "memory of another GPU") {
  Gpu first(0);
  CUdeviceptr p = first.alloc(1);
  Gpu peer(1);
  OK(cuCtxEnablePeerAccess(first.context, 0));
  OK(peer.run("store", {}, p, 0, 3.f));
  CHECK(Gpu(2).run("store", {}, p, 0, 3.f) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

CASE(a_read_past_the_end_meets_a_guard_page, "offset 256 of an allocation of 256 bytes") {
  Gpu gpu;
  CUdeviceptr out = gpu.alloc(1), p = gpu.alloc(64);
  OK(gpu.run("load", {}, out, p, 63));
  CHECK(gpu.run("load", {}, out, p, 64) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

CASE(a_write_into_the_padding_is_found, "just outside argument 0") {
  Gpu gpu;
  CHECK(gpu.run("store", {}, gpu.alloc(3), 3, 1.f) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

CASE(a_write_before_the_start_is_found, "just outside argument 0") {
  Gpu gpu;
  CHECK(gpu.run("store", {}, gpu.alloc(3), -1, 1.f) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

CASE(freed_memory_is_gone, "freed or unallocated") {
  Gpu gpu;
  CUdeviceptr p = gpu.alloc(1);
  OK(cuMemFree(p));
  CHECK(cuMemFree(p) == CUDA_ERROR_INVALID_VALUE);
  gpu.alloc(1);
  CHECK(gpu.run("store", {}, p, 0, 1.f) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

CASE(copies_stay_within_their_allocations, "overruns its allocation of 8") {
  Gpu gpu;
  CUdeviceptr p = gpu.alloc(2);
  float host[3] = {};
  CHECK(cuMemcpyHtoD(p, host, 12) == CUDA_ERROR_INVALID_VALUE);
  CHECK(cuMemcpyDtoHAsync(gpu.pinned(1), p, 8, gpu.stream) == CUDA_ERROR_INVALID_VALUE);
  CHECK(cuMemcpyDtoH(at(p), p + 4, 4) == CUDA_ERROR_INVALID_VALUE);
  CHECK(cuMemcpyDtoD(p + 1, p, 4) == CUDA_ERROR_INVALID_VALUE);
  CHECK(cuMemsetD32(p + 2, 0, 1) == CUDA_ERROR_INVALID_VALUE);
}

CASE(a_2d_copy_follows_its_pitches, "a pitch of 4") {
  Gpu gpu;
  Floats host = {1, 2, 3, 4, 5, 6};
  CUDA_MEMCPY2D copy = {};
  copy.srcMemoryType = CU_MEMORYTYPE_HOST, copy.srcHost = host.data(), copy.srcPitch = 12, copy.srcXInBytes = 4;
  copy.dstMemoryType = CU_MEMORYTYPE_DEVICE, copy.dstDevice = gpu.alloc(4), copy.dstPitch = 8;
  copy.WidthInBytes = 8, copy.Height = 2;
  OK(cuMemcpy2DAsync(&copy, gpu.stream));
  CHECK(gpu.read(copy.dstDevice, 4) == Floats{2, 3, 5, 6});
  copy.dstPitch = 4;
  CHECK(cuMemcpy2DAsync(&copy, gpu.stream) == CUDA_ERROR_INVALID_VALUE);
}
