// Inventory, contexts and modules.
#include <nvml.h>

#include <cstring>
#include <string>
#include <thread>

#include "harness.h"

static std::string bus_of(int ordinal) {
  char id[32];
  OK(cuDeviceGetPCIBusId(id, sizeof id, ordinal));
  return id;
}

CASE(calls_need_init, "cuInit has not succeeded") {
  int count;
  CHECK(cuDeviceGetCount(&count) == CUDA_ERROR_NOT_INITIALIZED);
}

CASE(visible_devices_reorder_and_stop_at_a_bad_entry, "") {
  nvmlDevice_t second, found;
  char uuid[96], name[96];
  OK(nvmlInit());
  OK(nvmlDeviceGetHandleByIndex(1, &second));
  OK(nvmlDeviceGetUUID(second, uuid, sizeof uuid));
  setenv("CUDA_VISIBLE_DEVICES", ("3," + std::string(uuid, 12) + ",9,0").c_str(), 1);
  int count;
  unsigned all;
  OK(cuInit(0));
  OK(cuDeviceGetCount(&count));
  OK(nvmlDeviceGetCount(&all));
  CHECK(count == 2 && all == 4);
  OK(nvmlDeviceGetHandleByPciBusId(bus_of(0).c_str(), &found));
  OK(nvmlDeviceGetIndex(found, &all));
  CHECK(all == 3);
  OK(nvmlDeviceGetHandleByPciBusId(bus_of(1).c_str(), &found));
  CHECK(found == second);
  OK(cuDeviceGetName(name, sizeof name, 0));
  CHECK(strstr(name, "stand-in"));
}

CASE(no_visible_device, "") {
  setenv("CUDA_VISIBLE_DEVICES", "", 1);
  CHECK(cuInit(0) == CUDA_ERROR_NO_DEVICE);
}

CASE(nvml_needs_init_and_gives_every_gpu_processors, "") {
  unsigned count;
  CHECK(nvmlDeviceGetCount(&count) == NVML_ERROR_UNINITIALIZED);
  OK(nvmlInit());
  nvmlDevice_t device;
  for (int gpu = 0; gpu < 4; gpu++) {
    std::vector<unsigned long> set(64);
    OK(nvmlDeviceGetHandleByIndex(gpu, &device));
    OK(nvmlDeviceGetCpuAffinity(device, set.size(), set.data()));
    CHECK(set != std::vector<unsigned long>(64));
  }
  CHECK(nvmlDeviceGetHandleByIndex(4, &device) == NVML_ERROR_INVALID_ARGUMENT);
}

CASE(the_context_is_thread_local, "no context is current") {
  Gpu gpu;
  std::thread([&] {
    CUdeviceptr p;
    CHECK(cuMemAlloc(&p, 4) == CUDA_ERROR_INVALID_CONTEXT);
    OK(cuCtxSetCurrent(gpu.context));
    OK(cuMemAlloc(&p, 4));
  }).join();
}

CASE(a_stream_belongs_to_its_context, "belongs to another context") {
  Gpu first(0), second(1);
  CHECK(cuMemsetD8Async(second.alloc(1), 0, 4, first.stream) == CUDA_ERROR_INVALID_HANDLE);
}

CASE(a_destroyed_handle_is_refused, "not a live handle") {
  Gpu gpu;
  OK(cuStreamDestroy(gpu.stream));
  gpu.new_stream();
  CHECK(gpu.sync() == CUDA_ERROR_INVALID_HANDLE);
}

CASE(a_fault_is_sticky_until_the_last_release, "cuMemAlloc_v2: after the fault in kernel store") {
  Gpu gpu;
  CUdeviceptr p = 0;
  CHECK(gpu.run("store", {}, p, 0, 1.f) == CUDA_ERROR_ILLEGAL_ADDRESS);
  CHECK(cuMemAlloc(&p, 4) == CUDA_ERROR_ILLEGAL_ADDRESS);
  OK(cuDevicePrimaryCtxRelease(0));
  Gpu again;
  OK(again.run("store", {}, again.alloc(1), 0, 1.f));
  CHECK(again.run("store", {}, p, 0, 1.f) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

CASE(a_module_is_a_real_fatbin, "not a fatbin") {
  Gpu gpu;
  CUfunction function;
  CHECK(cuModuleGetFunction(&function, gpu.module, "absent") == CUDA_ERROR_NOT_FOUND);
  CHECK(cuModuleLoadData(&gpu.module, "some other bytes") == CUDA_ERROR_INVALID_IMAGE);
}

CASE(a_missing_call_ends_the_process, "cuMemAllocManaged: not implemented") {
  CUdeviceptr p;
  CHECK(wait_for(spawn([&] { cuMemAllocManaged(&p, 4, 1); })) == 70);
}
