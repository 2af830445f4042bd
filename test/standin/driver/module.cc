#include "driver/module.h"

#include <dlfcn.h>

#include <algorithm>

using namespace standin;

struct CUmod_st {
  CUcontext context;
  std::map<std::string, KernelFacts> kernels;
  std::map<std::string, CUfunction> functions;
};

namespace {

auto& modules = *new Handles<CUmod_st>;
auto& functions = *new Handles<CUfunc_st>;

const simt::Kernel* twin_of(const std::string& name, const KernelFacts& facts) {
  static void* library = dlopen("libstandin-kernels.so", RTLD_NOW);
  if (!library) die(name, format("the kernels were not built for the CPU: %s", dlerror()));
  auto* kernel = static_cast<const simt::Kernel*>(dlsym(library, ("standin_kernel_" + name).c_str()));
  if (!kernel) die(name, "in the fatbin but not in the source; rebuild the fatbin and source standin-env again");
  auto same = [](int bytes, simt::Parameter p) { return bytes == p.bytes; };
  if (!std::equal(facts.argument_bytes.begin(), facts.argument_bytes.end(), kernel->parameters,
                  kernel->parameters + kernel->count, same)) {
    die(name, "its arguments differ between the fatbin and the source; rebuild the fatbin and source standin-env again");
  }
  return kernel;
}

}  // namespace

// Registers are granted to whole warps in units of 256, in each quarter of a multiprocessor.
int CUfunc_st::max_threads() const {
  int per_warp = (std::max(facts.registers, 1) * 32 + 255) / 256 * 256;
  return std::min(kRegisters / 4 / per_warp * 4 * 32, facts.max_threads ? facts.max_threads : kMaxThreads);
}

CUfunc_st& standin::function_of(CUfunction handle) {
  CUctx_st& context = current();
  REQUIRE(functions.at(handle).context == &context, CUDA_ERROR_INVALID_HANDLE, "the kernel belongs to another context");
  return *handle;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return api(__func__, [&] {
    REQUIRE(image, CUDA_ERROR_INVALID_VALUE, "the image is null");
    CUctx_st& context = current();
    forbid_unsafe_call();
    out(module) = modules.add(std::make_shared<CUmod_st>(CUmod_st{&context, read_fatbin(image), {}}));
  });
}

CUresult cuModuleLoadFatBinary(CUmodule* module, const void* image) { return cuModuleLoadData(module, image); }

CUresult cuModuleUnload(CUmodule module) {
  return api(__func__, [&] {
    current();
    for (auto& [name, function] : modules.at(module).functions) functions.remove(function);
    modules.remove(module);
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  return api(__func__, [&] {
    current();
    CUmod_st& module = modules.at(handle);
    auto found = module.kernels.find(&out(name));
    REQUIRE(found != module.kernels.end(), CUDA_ERROR_NOT_FOUND, "the fatbin has no kernel %s", name);
    const KernelFacts& facts = found->second;
    if (!module.functions.count(name)) {
      module.functions[name] = functions.add(std::make_shared<CUfunc_st>(
          CUfunc_st{name, module.context, facts, twin_of(name, facts), kSharedDefault - facts.static_shared}));
    }
    out(function) = module.functions[name];
  });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  return api(__func__, [&] {
    CUfunc_st& function = function_of(handle);
    if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
      REQUIRE(value >= -1 && value <= 100, CUDA_ERROR_INVALID_VALUE, "a carveout of %d percent", value);
      return;
    }
    REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CUDA_ERROR_INVALID_VALUE,
            "attribute %d cannot be set", attribute);
    REQUIRE(value >= 0 && value <= kSharedOptIn - function.facts.static_shared, CUDA_ERROR_INVALID_VALUE,
            "%s cannot have %d bytes of dynamic shared memory", function.name.c_str(), value);
    function.max_dynamic_shared = value;
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction handle) {
  return api(__func__, [&] {
    CUfunc_st& function = function_of(handle);
    switch (attribute) {
      case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: out(value) = function.max_threads(); break;
      case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: out(value) = function.facts.static_shared; break;
      case CU_FUNC_ATTRIBUTE_NUM_REGS: out(value) = function.facts.registers; break;
      case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: out(value) = function.max_dynamic_shared; break;
      default: die("cuFuncGetAttribute", format("attribute %d is not implemented", attribute));
    }
  });
}
