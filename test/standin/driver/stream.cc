// Streams, and how the legacy default stream orders itself with the others.
#include "driver/state.h"

namespace standin {

Handles<CUstream_st>& streams = *new Handles<CUstream_st>;

namespace {

// implicit_order gives what the stream's next item must follow. The legacy stream waits for all
// blocking streams, and they wait for it.
std::vector<Mark> implicit_order(CUstream_st& stream) {
  CUstream_st& legacy = *stream.context->legacy;
  if (stream.blocking) return {legacy.end()};
  std::vector<Mark> marks;
  if (&stream != &legacy) return marks;
  for (auto& [handle, other] : streams.live) {
    if (other->context != stream.context || !other->blocking) continue;
    if (other->capture) {
      invalidate(*other->capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream would wait for a capture");
    }
    marks.push_back(other->end());
  }
  return marks;
}

Mark end_for_host(CUstream handle) {
  CUstream_st& stream = stream_of(handle);
  forbid_if_capturing(stream);
  forbid_unsafe_call();
  for (const Mark& mark : implicit_order(stream)) {
    if (!reached(mark) && !stream.blocking && stream.queue.empty()) submit(stream, {"a wait", [] { return true; }});
  }
  return stream.end();
}

}  // namespace

CUstream_st& stream_of(CUctx_st& context, CUstream handle) {
  require_healthy(context);
  if (handle == CU_STREAM_PER_THREAD) die("CU_STREAM_PER_THREAD", "not implemented");
  CUstream_st& stream = !handle || handle == CU_STREAM_LEGACY ? *context.legacy : streams.at(handle);
  REQUIRE(stream.context == &context, CUDA_ERROR_INVALID_HANDLE, "the stream belongs to another context");
  return stream;
}

CUstream_st& stream_of(CUstream handle) { return stream_of(current(), handle); }

void submit(CUstream_st& stream, Work work, std::vector<Mark> after) {
  if (stream.capture) return record(stream, std::move(work));
  for (const Mark& mark : implicit_order(stream)) after.push_back(mark);
  push(stream, std::move(work), std::move(after));
}

}  // namespace standin

using namespace standin;

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  return api(__func__, [&] {
    REQUIRE(flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE, "unknown flags %#x", flags);
    auto stream = std::make_shared<CUstream_st>();
    stream->context = &current();
    stream->blocking = flags == CU_STREAM_DEFAULT;
    out(handle) = streams.add(stream);
  });
}

CUresult cuStreamCreateWithPriority(CUstream* handle, unsigned flags, int) { return cuStreamCreate(handle, flags); }

// The stream's work still runs.
CUresult cuStreamDestroy(CUstream handle) {
  return api(__func__, [&] {
    CUstream_st& stream = streams.at(handle);
    if (stream.capture) stream.capture->invalid = true;
    streams.remove(handle);
  });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return api(__func__, [&](Lock& lock) { await(lock, end_for_host(handle)); });
}

CUresult cuStreamQuery(CUstream handle) {
  return api(__func__, [&](Lock& lock) {
    if (!poll(lock, end_for_host(handle))) throw Refusal{CUDA_ERROR_NOT_READY, ""};
  });
}
