// Each case runs in a process of its own, since a fault ruins a context and a driver starts once.
#pragma once

#include <cuda.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <tuple>
#include <vector>

int add_case(const char* name, const char* report, void (*body)());

// A case passes if its checks hold and the stand-in reports that text, or for "" nothing at all.
#define CASE(name, report)                                                 \
  static void name();                                                      \
  [[maybe_unused]] static int name##_added = add_case(#name, report, name); \
  static void name()

#define CHECK(...)                                                              \
  do {                                                                          \
    if (!(__VA_ARGS__)) {                                                       \
      fprintf(stderr, "%s:%d: false: %s\n", __FILE__, __LINE__, #__VA_ARGS__); \
      _Exit(1);                                                                 \
    }                                                                           \
  } while (0)
#define OK(...) CHECK((__VA_ARGS__) == 0)

using Floats = std::vector<float>;

// spawn runs body in a child process, which dies with this one. Spawn before using the driver's engine.
int spawn(const std::function<void()>& body);
int wait_for(int child);  // the exit code, or minus the signal

struct Shape {
  unsigned blocks = 1, threads = 1, shared = 0, blocks_y = 1;
  bool overlaps = false;
};

// Gpu makes a device current, with the test kernels and a non-blocking stream.
struct Gpu {
  CUcontext context;
  CUstream stream;
  CUmodule module;

  explicit Gpu(int ordinal = 0);
  CUstream new_stream(unsigned flags = CU_STREAM_NON_BLOCKING);
  CUevent new_event();
  CUdeviceptr alloc(size_t words);
  float* pinned(size_t words);
  CUfunction function(const char* name);
  CUresult sync() { return cuStreamSynchronize(stream); }
  CUgraphExec capture(const std::function<void()>& body);

  template <class T = float>
  CUdeviceptr upload(const std::vector<T>& values) {
    CUdeviceptr p;
    OK(cuMemAlloc(&p, values.size() * sizeof(T)));
    OK(cuMemcpyHtoDAsync(p, values.data(), values.size() * sizeof(T), stream));
    OK(sync());
    return p;
  }

  template <class T = float>
  std::vector<T> read(CUdeviceptr p, size_t count) {
    std::vector<T> values(count);
    OK(cuMemcpyDtoHAsync(values.data(), p, count * sizeof(T), stream));
    return values;
  }

  // peek reads one word on the legacy stream, which does not wait for ours.
  float peek(CUdeviceptr p) {
    float value;
    OK(cuMemcpyDtoH(&value, p, 4));
    return value;
  }

  template <class... Args>
  CUresult launch(const char* name, Shape s, Args... args) {
    void* values[] = {&args..., nullptr};
    CUlaunchAttribute early = {};
    early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    early.value.programmaticStreamSerializationAllowed = 1;
    CUlaunchConfig config = {s.blocks, s.blocks_y, 1, s.threads, 1, 1, s.shared, stream, &early, s.overlaps};
    return cuLaunchKernelEx(&config, function(name), values, nullptr);
  }

  template <class... Args>
  CUresult run(const char* name, Shape s, Args... args) {
    OK(launch(name, s, args...));
    return sync();
  }
};

inline void* at(CUdeviceptr p) { return reinterpret_cast<void*>(p); }
