// When work happens.
#include <unistd.h>

#include "harness.h"

CASE(work_waits_for_a_sync, "") {
  Gpu gpu;
  float* host = gpu.pinned(1);
  OK(cuMemcpyDtoHAsync(host, gpu.upload({7}), 4, gpu.stream));
  usleep(20000);
  CHECK(std::isnan(*host));
  OK(gpu.sync());
  CHECK(*host == 7);
}

CASE(work_that_is_left_alone_runs_in_the_end, "") {
  setenv("LOCKSTEP_STANDIN_PATIENCE_MS", "1", 1);
  Gpu gpu;
  volatile float* host = gpu.pinned(1);
  OK(gpu.launch("store", {}, host, 0, 7.f));
  while (*host != 7) usleep(100);
}

CASE(pinned_sources_are_read_late_and_pageable_ones_at_once, "") {
  Gpu gpu;
  CUdeviceptr p = gpu.alloc(2);
  float *pinned = gpu.pinned(1), pageable = *pinned = 1;
  OK(cuMemcpyHtoDAsync(p, pinned, 4, gpu.stream));
  OK(cuMemcpyHtoDAsync(p + 4, &pageable, 4, gpu.stream));
  pageable = *pinned = 2;
  CHECK(gpu.read(p, 2) == Floats{2, 1});
}

CASE(a_query_first_says_not_ready, "") {
  Gpu gpu;
  OK(cuStreamQuery(gpu.stream));
  float* host = gpu.pinned(1);
  OK(gpu.launch("store", {}, host, 0, 7.f));
  CHECK(cuStreamQuery(gpu.stream) == CUDA_ERROR_NOT_READY);
  while (cuStreamQuery(gpu.stream) == CUDA_ERROR_NOT_READY) continue;
  CHECK(*host == 7);
}

CASE(an_event_covers_only_earlier_work, "") {
  Gpu gpu;
  float* host = gpu.pinned(2);
  CUevent event = gpu.new_event();
  OK(gpu.launch("store", {}, host, 0, 7.f));
  OK(cuEventRecord(event, gpu.stream));
  OK(gpu.launch("store", {}, host, 1, 7.f));
  CHECK(cuEventQuery(event) == CUDA_ERROR_NOT_READY);
  OK(cuEventSynchronize(event));
  OK(cuEventQuery(event));
  CHECK(host[0] == 7 && std::isnan(host[1]));
}

CASE(streams_are_ordered_only_by_events, "") {
  Gpu gpu;
  CUdeviceptr p = gpu.upload({1});
  CUstream other = gpu.new_stream();
  CUevent event = gpu.new_event();
  OK(cuMemsetD32Async(p, 0, 1, other));
  OK(cuEventRecord(event, other));
  CHECK(gpu.read(p, 1) == Floats{1});
  OK(cuStreamWaitEvent(gpu.stream, event, 0));
  CHECK(gpu.read(p, 1) == Floats{0});
}

CASE(the_legacy_stream_is_ordered_with_blocking_streams_only, "") {
  Gpu gpu;
  CUdeviceptr p = gpu.upload({1});
  OK(cuMemsetD32(p, 0, 1));
  CHECK(gpu.read(p, 1) == Floats{1});
  gpu.stream = gpu.new_stream(CU_STREAM_DEFAULT);
  OK(gpu.launch("increment", {}, p));
  OK(gpu.launch("increment", {}, p));
  CHECK(gpu.peek(p) == 2);
}

CASE(a_stream_waits_for_a_value, "") {
  Gpu gpu;
  auto* word = reinterpret_cast<volatile unsigned*>(gpu.pinned(1));
  *word = 1;
  OK(cuStreamWaitValue32(gpu.stream, reinterpret_cast<CUdeviceptr>(word), 2, CU_STREAM_WAIT_VALUE_GEQ));
  for (int i = 0; i < 20; i++) CHECK(cuStreamQuery(gpu.stream) == CUDA_ERROR_NOT_READY);
  *word = 2;
  OK(gpu.sync());
}

CASE(a_context_sync_covers_every_stream, "") {
  Gpu gpu;
  CUdeviceptr p = gpu.upload({1});
  OK(cuMemsetD32Async(p, 0, 1, gpu.new_stream()));
  OK(cuCtxSynchronize());
  CHECK(gpu.peek(p) == 0);
}
