// Primary contexts, and each thread's stack of current ones.
#include "driver/memory.h"

namespace standin {
namespace {

auto& primaries = *new std::map<int, CUctx_st>;
thread_local std::vector<CUcontext> stack;

CUctx_st& primary(CUdevice device) {
  int gpu = gpu_of_ordinal(device);
  primaries[gpu].gpu = gpu;
  return primaries[gpu];
}

CUctx_st& known(CUcontext handle) {
  for (auto& [gpu, context] : primaries) {
    if (&context == handle) return context;
  }
  throw Refusal{CUDA_ERROR_INVALID_CONTEXT, "not a context"};
}

std::vector<CUstream> streams_of(CUctx_st& context) {
  std::vector<CUstream> found;
  for (auto& [handle, stream] : streams.live) {
    if (stream->context == &context) found.push_back(handle);
  }
  return found;
}

// The last release resets a primary context.
void reset(Lock& lock, CUctx_st& context) {
  try {
    drain(lock, context);
  } catch (const Refusal&) {
    // A reset is the one cure for a fault.
  }
  if (context.retained) return;
  for (CUstream stream : streams_of(context)) streams.remove(stream);
  free_all(context);
  context = CUctx_st{};
}

}  // namespace

void require_healthy(const CUctx_st& context) {
  REQUIRE(context.legacy, CUDA_ERROR_CONTEXT_IS_DESTROYED, "the primary context has been released");
  REQUIRE(!context.fault, context.fault, "after the fault in %s", context.fault_text.c_str());
}

CUctx_st& current() {
  REQUIRE(!stack.empty(), CUDA_ERROR_INVALID_CONTEXT, "no context is current on this thread");
  require_healthy(*stack.back());
  return *stack.back();
}

CUcontext service::current_context() { return stack.empty() ? nullptr : stack.back(); }

}  // namespace standin

using namespace standin;

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  return api(__func__, [&] {
    CUctx_st& context = primary(device);
    out(handle) = &context;
    context.retained++;
    if (context.legacy) return;
    context.legacy = std::make_shared<CUstream_st>();
    context.legacy->context = &context;
    streams.add(context.legacy);
    start_engine();
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return api(__func__, [&](Lock& lock) {
    CUctx_st& context = primary(device);
    REQUIRE(context.retained, CUDA_ERROR_INVALID_CONTEXT, "the primary context is not retained");
    if (--context.retained == 0) reset(lock, context);
  });
}

CUresult cuDevicePrimaryCtxSetFlags(CUdevice device, unsigned flags) {
  return api(__func__, [&] {
    REQUIRE(!(flags & ~CU_CTX_FLAGS_MASK), CUDA_ERROR_INVALID_VALUE, "unknown flags %#x", flags);
    primary(device).flags = flags;
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return api(__func__, [&] {
    out(flags) = primary(device).flags;
    out(active) = primary(device).retained > 0;
  });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return api(__func__, [&] {
    if (context) known(context);
    if (!stack.empty()) stack.pop_back();
    if (context) stack.push_back(context);
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return api(__func__, [&] { stack.push_back(&known(context)); });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return api(__func__, [&] {
    REQUIRE(!stack.empty(), CUDA_ERROR_INVALID_CONTEXT, "no context is current on this thread");
    if (context) *context = stack.back();
    stack.pop_back();
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return api(__func__, [&] { out(context) = service::current_context(); });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return api(__func__, [&] { out(device) = ordinal_of_gpu(current().gpu); });
}

CUresult cuCtxSynchronize() {
  return api(__func__, [&](Lock& lock) {
    for (CUstream stream : streams_of(current())) forbid_if_capturing(*stream);
    drain(lock, current());
  });
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  return api(__func__, [&] {
    REQUIRE(!flags, CUDA_ERROR_INVALID_VALUE, "flags must be 0");
    REQUIRE(&known(peer) != &current(), CUDA_ERROR_INVALID_DEVICE, "a context is not its own peer");
    REQUIRE(current().peers.insert(peer).second, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, "already enabled");
  });
}
