// NVML's inventory, readings and events. As the real one does, it ignores CUDA_VISIBLE_DEVICES.
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <fstream>

#include "common/gpus.h"

using namespace standin;

namespace {

std::atomic<int> users;

// A handle is its GPU's number plus this.
constexpr uintptr_t kFirstHandle = 0x6e766d00;
constexpr uintptr_t kInstance = 0x10000000;  // is added to that of its MIG instance

bool is_instance(nvmlDevice_t device) { return reinterpret_cast<uintptr_t>(device) & kInstance; }

nvmlReturn_t find(int gpu, nvmlDevice_t* device, nvmlReturn_t otherwise) {
  if (!users) return NVML_ERROR_UNINITIALIZED;
  if (!device) return NVML_ERROR_INVALID_ARGUMENT;
  if (gpu < 0 || gpu >= gpu_count()) return otherwise;
  if (static_cast<uint64_t>(gpu) == setting("LOCKSTEP_STANDIN_LOST", -1)) return NVML_ERROR_GPU_IS_LOST;
  *device = reinterpret_cast<nvmlDevice_t>(kFirstHandle + gpu);
  return NVML_SUCCESS;
}

template <class Body>
nvmlReturn_t query(nvmlDevice_t device, const void* out, Body body) {
  if (!users) return NVML_ERROR_UNINITIALIZED;
  uintptr_t gpu = (reinterpret_cast<uintptr_t>(device) & ~kInstance) - kFirstHandle;
  if (!out || gpu >= static_cast<uintptr_t>(gpu_count())) return NVML_ERROR_INVALID_ARGUMENT;
  if constexpr (std::is_void_v<decltype(body(0))>) {
    body(gpu);
    return NVML_SUCCESS;
  } else {
    return body(gpu);
  }
}

nvmlReturn_t copy_text(char* to, unsigned room, const std::string& text) {
  if (!to) return NVML_ERROR_INVALID_ARGUMENT;
  if (room <= text.size()) return NVML_ERROR_INSUFFICIENT_SIZE;
  strcpy(to, text.c_str());
  return NVML_SUCCESS;
}

}  // namespace

nvmlReturn_t nvmlInit_v2() {
  users++;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlInitWithFlags(unsigned) { return nvmlInit_v2(); }

nvmlReturn_t nvmlShutdown() {
  if (!users) return NVML_ERROR_UNINITIALIZED;
  users--;
  return NVML_SUCCESS;
}

const char* nvmlErrorString(nvmlReturn_t result) {
  switch (result) {
    case NVML_SUCCESS: return "Success";
    case NVML_ERROR_UNINITIALIZED: return "Uninitialized";
    case NVML_ERROR_INVALID_ARGUMENT: return "Invalid Argument";
    case NVML_ERROR_NOT_SUPPORTED: return "Not Supported";
    case NVML_ERROR_NOT_FOUND: return "Not Found";
    case NVML_ERROR_INSUFFICIENT_SIZE: return "Insufficient Size";
    default: return "Unknown Error";
  }
}

nvmlReturn_t nvmlSystemGetDriverVersion(char* version, unsigned room) {
  return users ? copy_text(version, room, "0.0-stand-in") : NVML_ERROR_UNINITIALIZED;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* count) {
  if (!users) return NVML_ERROR_UNINITIALIZED;
  if (!count) return NVML_ERROR_INVALID_ARGUMENT;
  *count = gpu_count();
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* device) {
  return find(index, device, NVML_ERROR_INVALID_ARGUMENT);
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char* uuid, nvmlDevice_t* device) {
  if (!uuid) return NVML_ERROR_INVALID_ARGUMENT;
  int gpu = 0;
  while (gpu < gpu_count() && gpu_uuid_text(gpu, has_mig()) != uuid) gpu++;
  nvmlReturn_t result = find(gpu, device, NVML_ERROR_NOT_FOUND);
  return result == NVML_SUCCESS && has_mig() ? nvmlDeviceGetMigDeviceHandleByIndex(*device, 0, device) : result;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char* id, nvmlDevice_t* device) {
  return id ? find(gpu_at_bus(id), device, NVML_ERROR_NOT_FOUND) : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned* index) {
  return query(device, index, [&](int gpu) { *index = gpu; });
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char* name, unsigned room) {
  return query(device, name, [&](int) { return copy_text(name, room, kGpuName); });
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char* uuid, unsigned room) {
  return query(device, uuid, [&](int gpu) { return copy_text(uuid, room, gpu_uuid_text(gpu, is_instance(device))); });
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t* pci) {
  return query(device, pci, [&](int gpu) {
    *pci = {};
    pci->bus = gpu_bus(gpu);
    snprintf(pci->busId, sizeof pci->busId, NVML_DEVICE_PCI_BUS_ID_FMT, 0, pci->bus & 0xff, 0);
    snprintf(pci->busIdLegacy, sizeof pci->busIdLegacy, NVML_DEVICE_PCI_BUS_ID_LEGACY_FMT, 0, pci->bus & 0xff, 0);
  });
}

// Processes do not see one another's allocations. These figures only tell the GPUs apart.
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t* memory) {
  return query(device, memory, [&](size_t gpu) { *memory = {gpu_memory(), gpu_memory() - (gpu << 20), gpu << 20}; });
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t* rates) {
  return query(device, rates, [&](unsigned gpu) { *rates = {std::min(10 * (gpu + 1), 100u), 0}; });
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int* major, int* minor) {
  return query(device, minor ? major : nullptr, [&](int) { *major = gpu_capability() / 10, *minor = gpu_capability() % 10; });
}

// The host is two sockets, each with half of the processors and of the GPUs.
nvmlReturn_t nvmlDeviceGetCpuAffinity(nvmlDevice_t device, unsigned words, unsigned long* set) {
  return query(device, words ? set : nullptr, [&](int gpu) {
    long cpus = sysconf(_SC_NPROCESSORS_CONF), socket = 2 * gpu / gpu_count();
    std::fill_n(set, words, 0);
    for (long cpu = 0; cpu < std::min(cpus, 64L * words); cpu++) {
      if (cpus == 1 || 2 * cpu / cpus == socket) set[cpu / 64] |= 1UL << cpu % 64;
    }
  });
}

nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t device, nvmlDevice_t* parent) {
  return query(device, parent, [&](int gpu) { return find(is_instance(device) ? gpu : -1, parent, NVML_ERROR_INVALID_ARGUMENT); });
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned* current, unsigned* pending) {
  return query(device, current, [&](int) { *current = *pending = has_mig(); });
}

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned* count) {
  return query(device, count, [&](int) { *count = 7; });
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned index, nvmlDevice_t* instance) {
  return query(device, instance, [&](int gpu) {
    if (index || !has_mig()) return NVML_ERROR_NOT_FOUND;
    *instance = reinterpret_cast<nvmlDevice_t>(kFirstHandle + kInstance + gpu);
    return NVML_SUCCESS;
  });
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned, nvmlEnableState_t* state) {
  return query(device, state, [&](int) { *state = NVML_FEATURE_ENABLED; });
}

nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, unsigned, nvmlIntNvLinkDeviceType_t* type) {
  return query(device, type, [&](int) { *type = NVML_NVLINK_DEVICE_TYPE_SWITCH; });
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned* milliwatts) {
  return query(device, milliwatts, [&](unsigned gpu) { *milliwatts = 100'000 * (gpu + 1); });
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t, unsigned* degrees) {
  return query(device, degrees, [&](unsigned gpu) { *degrees = 40 + gpu; });
}

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t, unsigned* megahertz) {
  return query(device, megahertz, [&](int) { *megahertz = 1000; });
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t, nvmlEccCounterType_t, unsigned long long* n) {
  return query(device, n, [](int) { return NVML_ERROR_NOT_SUPPORTED; });
}

// A set hears of one Xid error: the one that the file LOCKSTEP_STANDIN_XID comes to hold, as "GPU CODE".
struct nvmlEventSet_st {
  unsigned long long gpus = 0;  // a bit for each that is registered
};

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t* set) {
  if (!users) return NVML_ERROR_UNINITIALIZED;
  *set = new nvmlEventSet_st;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) {
  delete set;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set) {
  return query(device, set, [&](int gpu) { set->gpus |= types & nvmlEventTypeXidCriticalError ? 1ULL << gpu : 0; });
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t* event, unsigned milliseconds) {
  const char* path = getenv("LOCKSTEP_STANDIN_XID");
  for (unsigned step = path ? 10 : milliseconds, waited = 0; waited < milliseconds; waited += step) {
    unsigned gpu, xid;
    if (path && std::ifstream(path) >> gpu >> xid && gpu < 64 && set->gpus >> gpu & 1) {
      set->gpus = 0;
      *event = {nullptr, nvmlEventTypeXidCriticalError, xid, ~0U, ~0U};
      return find(gpu, &event->device, NVML_ERROR_UNKNOWN);
    }
    usleep(1000 * step);
  }
  return NVML_ERROR_TIMEOUT;
}
