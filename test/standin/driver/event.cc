// Events. One recorded during a capture stands for nodes of that capture, and not for work.
#include "driver/state.h"

using namespace standin;
using Clock = std::chrono::steady_clock;

struct CUevent_st {
  CUcontext context = nullptr;
  bool timed = false;
  Mark mark;
  std::shared_ptr<Clock::time_point> time;

  bool captured = false;
  std::weak_ptr<Capture> capture;
  std::set<size_t> nodes;
};

namespace {

auto& events = *new Handles<CUevent_st>;

Mark mark_for_host(CUevent handle) {
  CUevent_st& event = events.at(handle);
  require_healthy(*event.context);
  if (auto capture = event.capture.lock()) {
    invalidate(*capture, CUDA_ERROR_CAPTURED_EVENT, "the event was last recorded in a capture");
  }
  REQUIRE(!event.captured, CUDA_ERROR_CAPTURED_EVENT, "the event was last recorded in a capture");
  forbid_unsafe_call();
  return event.mark;
}

void wait_for_captured(CUstream_st& stream, CUevent_st& event) {
  auto capture = event.capture.lock();
  REQUIRE(capture, CUDA_ERROR_CAPTURED_EVENT, "the event was last recorded in a capture that has ended");
  if (&stream == stream.context->legacy.get()) {
    invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream cannot join a capture");
  }
  if (stream.capture && stream.capture != capture) {
    invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_MERGE, "two captures cannot be merged");
  }
  stream.capture = capture;
  stream.captured.insert(event.nodes.begin(), event.nodes.end());
}

}  // namespace

CUresult cuEventCreate(CUevent* handle, unsigned flags) {
  return api(__func__, [&] {
    REQUIRE(flags < CU_EVENT_INTERPROCESS, CUDA_ERROR_INVALID_VALUE, "unsupported flags %#x", flags);
    auto event = std::make_shared<CUevent_st>();
    event->context = &current();
    event->timed = !(flags & CU_EVENT_DISABLE_TIMING);
    out(handle) = events.add(event);
  });
}

CUresult cuEventDestroy(CUevent handle) {
  return api(__func__, [&] { events.remove(handle); });
}

CUresult cuEventRecord(CUevent handle, CUstream on) {
  return api(__func__, [&] {
    CUstream_st& stream = stream_of(on);
    CUevent_st& event = events.at(handle);
    REQUIRE(event.context == stream.context, CUDA_ERROR_INVALID_HANDLE, "the event belongs to another context");
    event.captured = stream.capture != nullptr;
    event.capture = stream.capture;
    event.nodes = stream.captured;
    if (event.captured) return;
    event.time = std::make_shared<Clock::time_point>();
    auto step = [time = event.time] {
      *time = Clock::now();
      return true;
    };
    submit(stream, {"an event", step});
    event.mark = stream.end();
  });
}

CUresult cuStreamWaitEvent(CUstream on, CUevent handle, unsigned flags) {
  return api(__func__, [&] {
    if (flags) die("cuStreamWaitEvent", "flags are not implemented");
    CUstream_st& stream = stream_of(on);
    CUevent_st& event = events.at(handle);
    if (event.captured) return wait_for_captured(stream, event);
    if (!event.mark.stream) return;
    if (stream.capture) {
      invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "the event is from outside the capture");
    }
    submit(stream, {"a wait", [] { return true; }}, {event.mark});
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return api(__func__, [&](Lock& lock) { await(lock, mark_for_host(handle)); });
}

CUresult cuEventQuery(CUevent handle) {
  return api(__func__, [&](Lock& lock) {
    if (!poll(lock, mark_for_host(handle))) throw Refusal{CUDA_ERROR_NOT_READY, ""};
  });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return api(__func__, [&] {
    for (CUevent event : {start, end}) {
      REQUIRE(mark_for_host(event).stream && event->timed, CUDA_ERROR_INVALID_HANDLE, "an event has no time");
      REQUIRE(reached(event->mark), CUDA_ERROR_NOT_READY, "an event has not been reached");
    }
    out(milliseconds) = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  });
}

CUresult cuEventElapsedTime_v2(float* milliseconds, CUevent start, CUevent end) {
  return cuEventElapsedTime(milliseconds, start, end);
}
