// Kernel launches. Limits are checked and arguments copied during the call.
#include <climits>
#include <cstring>

#include "driver/fault.h"
#include "driver/memory.h"
#include "driver/module.h"
#include "simt/grid.h"

using namespace standin;

namespace {

void check_limits(const CUfunc_st& function, simt::Dim grid, simt::Dim block, unsigned shared) {
  const char* name = function.name.c_str();
  REQUIRE(grid.x && grid.y && grid.z && grid.x <= INT_MAX && grid.y <= kMaxGridYZ && grid.z <= kMaxGridYZ,
          CUDA_ERROR_INVALID_VALUE, "%s: a grid of %u x %u x %u", name, grid.x, grid.y, grid.z);
  uint64_t threads = uint64_t{block.x} * block.y * block.z;
  REQUIRE(threads && threads <= kMaxThreads && block.z <= kMaxBlockZ, CUDA_ERROR_INVALID_VALUE,
          "%s: a block of %u x %u x %u", name, block.x, block.y, block.z);
  REQUIRE(!function.facts.max_threads || static_cast<int>(threads) <= function.facts.max_threads,
          CUDA_ERROR_INVALID_VALUE, "%s: %lu threads exceed its launch bounds of %d", name, threads,
          function.facts.max_threads);
  REQUIRE(static_cast<int>(threads) <= function.max_threads(), CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
          "%s: too few registers for %lu threads with %d each", name, threads, function.facts.registers);
  REQUIRE(shared <= static_cast<unsigned>(function.max_dynamic_shared), CUDA_ERROR_INVALID_VALUE,
          "%s: %u bytes of dynamic shared memory exceed its limit of %d; opt in with cuFuncSetAttribute", name, shared,
          function.max_dynamic_shared);
}

}  // namespace

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction handle, void** values, void** extra) {
  return api(__func__, [&] {
    if (extra) die("cuLaunchKernelEx", "arguments in one buffer are not implemented");
    bool overlaps = false;
    for (unsigned i = 0; i < config->numAttrs; i++) {
      const CUlaunchAttribute& attribute = config->attrs[i];
      if (attribute.id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
        die("cuLaunchKernelEx", "that attribute is not implemented");
      }
      overlaps = attribute.value.programmaticStreamSerializationAllowed;
    }
    CUstream_st& stream = stream_of(config->hStream);
    const CUfunc_st& function = function_of(handle);
    const simt::Kernel* kernel = function.kernel;
    simt::Dim grid = {config->gridDimX, config->gridDimY, config->gridDimZ};
    simt::Dim block = {config->blockDimX, config->blockDimY, config->blockDimZ};
    const unsigned shared = config->sharedMemBytes;
    check_limits(function, grid, block, shared);

    std::vector<uint64_t> arguments(kernel->count);
    std::map<int, Margins> margins;
    for (int i = 0; i < kernel->count; i++) {
      REQUIRE(values && values[i], CUDA_ERROR_INVALID_VALUE, "%s: argument %d is missing", function.name.c_str(), i);
      memcpy(&arguments[i], values[i], kernel->parameters[i].bytes);
      if (!kernel->parameters[i].pointer) continue;
      const Allocation* allocation = allocation_at(arguments[i]);
      if (allocation && allocation->kind != Allocation::kRegistered) margins[i] = margins_of(*allocation);
      arguments[i] = kernel_view(*stream.context, arguments[i]);
    }
    auto step = [=] {
      simt::run_grid(*kernel, arguments.data(), grid, block, shared, overlaps);
      for (auto& [i, margin] : margins) {
        if (!margin.intact()) raise_fault(CUDA_ERROR_ILLEGAL_ADDRESS, format("illegal write just outside argument %d", i));
      }
      return true;
    };
    submit(stream, {"kernel " + function.name, step});
  });
}
