// The fake GPUs, as the driver and NVML both see them. A GPU is named by its place on the bus.
#pragma once

#include <array>

#include "common/report.h"

namespace standin {

constexpr char kGpuName[] = "Lockstep stand-in (not a GPU)";

// The limits of compute capability 9.0, from the CUDA C++ Programming Guide.
constexpr int kMaxThreads = 1024;
constexpr int kMaxBlockZ = 64;
constexpr int kMaxGridYZ = 65535;
constexpr int kRegisters = 65536;
constexpr int kSharedDefault = 48 << 10;
constexpr int kSharedOptIn = 227 << 10;
constexpr int kSharedReserved = 1 << 10;

inline int gpu_count() { return setting("LOCKSTEP_STANDIN_GPUS", 4); }
inline size_t gpu_memory() { return setting("LOCKSTEP_STANDIN_MEMORY_MIB", 3072) << 20; }
inline int gpu_capability() { return setting("LOCKSTEP_STANDIN_CAPABILITY", 90); }  // 10*major + minor
// With MIG, each GPU has one instance, whose UUID is the GPU's with another start.
inline bool has_mig() { return setting("LOCKSTEP_STANDIN_MIG", 0); }
inline int gpu_bus(int gpu) { return 0x10 + gpu; }

inline std::array<unsigned char, 16> gpu_uuid(int gpu) {
  return {static_cast<unsigned char>(0xa0 + gpu), 0x57, 0xa4, 0xd1, 0, 1, 0x40, 2, 0x80, 3, 4, 5, 6, 7, 8, 9};
}

inline std::string gpu_uuid_text(int gpu, bool instance = false) {
  std::string text = instance ? "MIG" : "GPU";
  int i = 0;
  for (unsigned char byte : gpu_uuid(gpu)) {
    text += format(i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", byte);
    i++;
  }
  return text;
}

// gpu_at_bus reads "domain:bus:device.function" or "bus:device.function", and gives -1 for no GPU.
inline int gpu_at_bus(const char* id) {
  unsigned domain, bus, slot;
  if (sscanf(id, "%x:%x:%x", &domain, &bus, &slot) != 3) {
    domain = 0;
    if (sscanf(id, "%x:%x", &bus, &slot) != 2) return -1;
  }
  int gpu = static_cast<int>(bus) - gpu_bus(0);
  return domain == 0 && slot == 0 && gpu >= 0 && gpu < gpu_count() ? gpu : -1;
}

}  // namespace standin
