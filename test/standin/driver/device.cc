// Initialisation, and which GPUs a process sees.
#include <algorithm>
#include <climits>
#include <cstring>
#include <sstream>

#include "driver/state.h"

namespace standin {
namespace {

std::vector<int>& visible = *new std::vector<int>;

// An entry of CUDA_VISIBLE_DEVICES is an index, or enough of a UUID to be unique.
int gpu_named(const std::string& entry) {
  if (entry.rfind(has_mig() ? "MIG-" : "GPU-", 0) != 0) {
    char* end;
    long index = strtol(entry.c_str(), &end, 10);
    return end != entry.c_str() && index >= 0 && index < gpu_count() ? index : -1;
  }
  int found = -1;
  for (int gpu = 0; gpu < gpu_count(); gpu++) {
    if (gpu_uuid_text(gpu, has_mig()).rfind(entry, 0) != 0) continue;
    if (found >= 0) return -1;
    found = gpu;
  }
  return found;
}

// Only the entries before the first invalid one are visible.
CUresult find_gpus() {
  const char* list = getenv("CUDA_VISIBLE_DEVICES");
  std::vector<int> gpus;
  for (int gpu = 0; !list && gpu < gpu_count(); gpu++) gpus.push_back(gpu);
  std::istringstream entries(list ? list : "");
  for (std::string entry; getline(entries, entry, ',') && gpu_named(entry) >= 0;) {
    if (std::count(gpus.begin(), gpus.end(), gpu_named(entry))) return CUDA_ERROR_INVALID_DEVICE;
    gpus.push_back(gpu_named(entry));
  }
  if (has_mig() && gpus.size() > 1) gpus.resize(1);  // a process sees one instance
  visible = gpus;
  return gpus.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

int attribute(CUdevice_attribute which, int gpu) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return gpu_capability() / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return gpu_capability() % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return setting("LOCKSTEP_STANDIN_SMS", 8);
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return kMaxThreads;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return kMaxBlockZ;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_PITCH: return INT_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return kMaxGridYZ;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return kRegisters;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return kSharedDefault;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return kSharedOptIn;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return kSharedOptIn + kSharedReserved;
    case CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK: return kSharedReserved;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 1 << 20;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return gpu_bus(gpu);
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS: return 1;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED: return setting("LOCKSTEP_STANDIN_INTEGRATED", 0);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE:
    case CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID:
    case CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID: return 0;
    default: die("cuDeviceGetAttribute", format("attribute %d is not implemented", which));
  }
}

void copy_text(char* to, int room, const std::string& text) {
  REQUIRE(to && room > 0, CUDA_ERROR_INVALID_VALUE, "no room for the text");
  snprintf(to, room, "%s", text.c_str());
}

}  // namespace

// Here and elsewhere, what the engine's thread may use is never destroyed: it outlives exit.
std::mutex& driver_mutex() {
  static auto* mutex = new std::mutex;
  return *mutex;
}

void require_init() { REQUIRE(!visible.empty(), CUDA_ERROR_NOT_INITIALIZED, "cuInit has not succeeded"); }

int gpu_of_ordinal(CUdevice ordinal) {
  REQUIRE(static_cast<size_t>(ordinal) < visible.size(), CUDA_ERROR_INVALID_DEVICE, "no device %d", ordinal);
  return visible[ordinal];
}

CUdevice ordinal_of_gpu(int gpu) { return std::find(visible.begin(), visible.end(), gpu) - visible.begin(); }

bool service::sees(int gpu) { return std::count(visible.begin(), visible.end(), gpu); }

}  // namespace standin

using namespace standin;

CUresult cuInit(unsigned flags) {
  if (flags) return CUDA_ERROR_INVALID_VALUE;
  Lock lock(driver_mutex());
  static CUresult result = find_gpus();
  return result;
}

CUresult cuDriverGetVersion(int* version) {
  if (!version) return CUDA_ERROR_INVALID_VALUE;
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return api(__func__, [&] { out(count) = visible.size(); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return api(__func__, [&] { out(device) = ordinal_of_gpu(gpu_of_ordinal(ordinal)); });
}

CUresult cuDeviceGetName(char* name, int room, CUdevice device) {
  return api(__func__, [&] {
    gpu_of_ordinal(device);
    copy_text(name, room, kGpuName);
  });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return api(__func__, [&] { memcpy(out(uuid).bytes, gpu_uuid(gpu_of_ordinal(device)).data(), 16); });
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) { return cuDeviceGetUuid(uuid, device); }

CUresult cuDeviceGetPCIBusId(char* id, int room, CUdevice device) {
  return api(__func__, [&] { copy_text(id, room, format("0000:%02X:00.0", gpu_bus(gpu_of_ordinal(device)))); });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return api(__func__, [&] {
    gpu_of_ordinal(device);
    out(bytes) = gpu_memory();
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  return api(__func__, [&] { out(value) = attribute(which, gpu_of_ordinal(device)); });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return api(__func__, [&] { out(can) = gpu_of_ordinal(device) != gpu_of_ordinal(peer); });
}
