// The rules of capture.
#include <thread>

#include "harness.h"

CASE(a_graph_freezes_arguments_and_not_memory, "") {
  Gpu gpu;
  CUdeviceptr p = gpu.upload({0, 0});
  float value = 1, *pinned = gpu.pinned(1);
  int index = 0;
  CUgraphExec graph = gpu.capture([&] {
    void* values[] = {&p, &index, &value};
    CUlaunchConfig config = {1, 1, 1, 1, 1, 1, 0, gpu.stream, nullptr, 0};
    OK(cuLaunchKernelEx(&config, gpu.function("store"), values, nullptr));
    OK(cuMemcpyHtoDAsync(p + 4, pinned, 4, gpu.stream));
  });
  CHECK(gpu.read(p, 2) == Floats{0, 0});
  for (value = 2; value < 4; value++) {
    *pinned = value;
    OK(cuGraphLaunch(graph, gpu.stream));
    CHECK(gpu.read(p, 2) == Floats{1, value});
  }
}

// invalidates checks that a call made during a capture gives an error, and ruins the capture alone.
static void invalidates(Gpu& gpu, CUresult error, const std::function<CUresult()>& call) {
  CUgraph graph;
  OK(cuStreamBeginCapture(gpu.stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  CHECK(call() == error);
  CHECK(gpu.launch("bounded", {}) == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  CHECK(cuStreamEndCapture(gpu.stream, &graph) == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED && !graph);
  OK(gpu.run("bounded", {}));
}

CASE(illegal_calls_invalidate_a_capture, "the capture is invalidated") {
  Gpu gpu;
  CUdeviceptr p = gpu.alloc(1), more;
  CUevent before = gpu.new_event(), within = gpu.new_event();
  float pageable = 0;
  OK(cuEventRecord(before, gpu.stream));
  CUresult unsupported = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  invalidates(gpu, unsupported, [&] { return gpu.sync(); });
  invalidates(gpu, unsupported, [&] { return cuStreamQuery(gpu.stream); });
  invalidates(gpu, unsupported, [&] { return cuCtxSynchronize(); });
  invalidates(gpu, unsupported, [&] { return cuEventQuery(before); });
  invalidates(gpu, unsupported, [&] { return cuMemAlloc(&more, 4); });
  invalidates(gpu, unsupported, [&] { return cuMemFree(p); });
  invalidates(gpu, unsupported, [&] { return cuMemcpyHtoDAsync(p, &pageable, 4, gpu.stream); });
  invalidates(gpu, CUDA_ERROR_STREAM_CAPTURE_ISOLATION, [&] { return cuStreamWaitEvent(gpu.stream, before, 0); });
  invalidates(gpu, CUDA_ERROR_CAPTURED_EVENT, [&] {
    OK(cuEventRecord(within, gpu.stream));
    return cuEventSynchronize(within);
  });
  gpu.stream = gpu.new_stream(CU_STREAM_DEFAULT);
  invalidates(gpu, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, [&] { return cuMemsetD32(p, 0, 1); });
}

CASE(the_mode_decides_which_threads_may_allocate, "not allowed during a capture") {
  Gpu gpu;
  CUgraph graph;
  CUdeviceptr p;
  for (auto mode : {CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, CU_STREAM_CAPTURE_MODE_RELAXED}) {
    bool global = mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    OK(cuStreamBeginCapture(gpu.stream, mode));
    if (mode == CU_STREAM_CAPTURE_MODE_RELAXED) OK(cuMemAlloc(&p, 4));
    std::thread([&] {
      OK(cuCtxSetCurrent(gpu.context));
      CHECK((cuMemAlloc(&p, 4) != CUDA_SUCCESS) == global);
    }).join();
    CHECK((cuStreamEndCapture(gpu.stream, &graph) != CUDA_SUCCESS) == global);
  }
}

CASE(a_capture_begins_and_ends_in_the_right_place, "began on another thread") {
  Gpu gpu;
  CUgraph graph;
  CHECK(cuStreamBeginCapture(nullptr, CU_STREAM_CAPTURE_MODE_GLOBAL) == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  CHECK(cuStreamEndCapture(gpu.stream, &graph) == CUDA_ERROR_ILLEGAL_STATE);
  OK(cuStreamBeginCapture(gpu.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  CHECK(cuStreamBeginCapture(gpu.stream, CU_STREAM_CAPTURE_MODE_GLOBAL) == CUDA_ERROR_ILLEGAL_STATE);
  std::thread([&] {
    OK(cuCtxSetCurrent(gpu.context));
    CHECK(cuStreamEndCapture(gpu.stream, &graph) == CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
  }).join();
}

CASE(a_forked_stream_must_join, "was not joined") {
  Gpu gpu;
  CUstream side = gpu.new_stream();
  CUevent event = gpu.new_event();
  CUdeviceptr p = gpu.upload({1});
  auto fork = [&] {
    OK(cuEventRecord(event, gpu.stream));
    OK(cuStreamWaitEvent(side, event, 0));
    OK(cuMemsetD32Async(p, 0, 1, side));
  };
  CUgraph graph;
  OK(cuStreamBeginCapture(gpu.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  fork();
  CHECK(cuStreamEndCapture(gpu.stream, &graph) == CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
  CUgraphExec joined = gpu.capture([&] {
    fork();
    OK(cuEventRecord(event, side));
    OK(cuStreamWaitEvent(gpu.stream, event, 0));
  });
  OK(cuGraphLaunch(joined, gpu.stream));
  CHECK(gpu.read(p, 1) == Floats{0});
}
