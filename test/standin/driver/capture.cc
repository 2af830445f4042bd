// Stream capture, by "Creating a Graph Using Stream Capture" in the programming guide and the
// manual's entry for cuThreadExchangeStreamCaptureMode. An illegal call invalidates the capture.
#include "common/gpus.h"
#include "driver/state.h"

namespace standin {
namespace {

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool prohibits(const Capture& capture) {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
  if (capture.thread == std::this_thread::get_id()) return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
  return thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

}  // namespace

void invalidate(Capture& capture, CUresult code, const char* why) {
  capture.invalid = true;
  throw Refusal{code, format("%s; the capture is invalidated", why)};
}

void record(CUstream_st& stream, Work work) {
  REQUIRE(!stream.capture->invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "the capture was invalidated");
  stream.captured.insert(stream.capture->nodes.size());
  stream.capture->nodes.push_back(std::move(work));
}

void forbid_if_capturing(CUstream_st& stream) {
  if (stream.capture) {
    invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "not allowed on a capturing stream");
  }
}

void forbid_unsafe_call() {
  for (auto& [handle, stream] : streams.live) {
    if (stream->capture && prohibits(*stream->capture)) {
      invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "not allowed during a capture");
    }
  }
}

}  // namespace standin

using namespace standin;

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return api(__func__, [&] {
    static uint64_t captures;
    CUstream_st& stream = stream_of(handle);
    REQUIRE(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, CUDA_ERROR_INVALID_VALUE, "unknown mode %d", mode);
    REQUIRE(&stream != current().legacy.get(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "this is the legacy stream");
    REQUIRE(!stream.capture, CUDA_ERROR_ILLEGAL_STATE, "the stream is capturing already");
    stream.capture = std::make_shared<Capture>(Capture{++captures, mode, std::this_thread::get_id(), &stream});
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return api(__func__, [&] {
    out(graph) = nullptr;
    CUstream_st& stream = stream_of(handle);
    auto capture = stream.capture;
    REQUIRE(capture, CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
    if (capture->origin != &stream) {
      invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "the capture began on another stream");
    }
    if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture->thread != std::this_thread::get_id()) {
      invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "the capture began on another thread");
    }
    bool joined = stream.captured.size() == capture->nodes.size();
    for (auto& [other_handle, other] : streams.live) {
      if (other->capture != capture) continue;
      other->capture = nullptr;
      other->captured.clear();
    }
    REQUIRE(!capture->invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "the capture was invalidated");
    REQUIRE(setting("LOCKSTEP_STANDIN_NO_GRAPHS", -1) != static_cast<uint64_t>(stream.context->gpu), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
            "this GPU is set to record no graphs");
    REQUIRE(joined, CUDA_ERROR_STREAM_CAPTURE_UNJOINED, "a forked stream was not joined");
    *graph = graphs.add(std::make_shared<CUgraph_st>(CUgraph_st{stream.context, std::move(capture->nodes)}));
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return api(__func__, [&] {
    auto capture = stream_of(handle).capture;
    out(status) = !capture           ? CU_STREAM_CAPTURE_STATUS_NONE
                  : capture->invalid ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                     : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return api(__func__, [&] { std::swap(out(mode), thread_mode); });
}
