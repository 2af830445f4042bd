#include "driver/state.h"

namespace standin::service {

int gpu_of(CUcontext context) {
  Lock lock(driver_mutex());
  return context->gpu;
}

void allocating(CUcontext context) {
  Lock lock(driver_mutex());
  require_healthy(*context);
  forbid_unsafe_call();
}

uint64_t capture_id(CUcontext context, CUstream handle) {
  Lock lock(driver_mutex());
  CUstream_st& stream = stream_of(*context, handle);
  return stream.capture ? stream.capture->id : 0;
}

void submit(CUcontext context, CUstream stream, Work work) {
  Lock lock(driver_mutex());
  standin::submit(stream_of(*context, stream), std::move(work));
}

bool flush(const Mark& chain) {
  Lock lock(driver_mutex());
  demand(chain);
  return reached(chain);
}

}  // namespace standin::service
