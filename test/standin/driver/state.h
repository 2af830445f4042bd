// The driver's objects, and what its files offer one another. One lock guards all of it.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "common/gpus.h"
#include "driver/service.h"

namespace standin {

struct Capture {
  uint64_t id;
  CUstreamCaptureMode mode;
  std::thread::id thread;
  CUstream origin;
  bool invalid = false;
  std::vector<Work> nodes = {};
};

struct Queued {
  Work work;
  std::vector<Mark> after;
};

}  // namespace standin

struct CUctx_st {
  int gpu = 0;
  int retained = 0;
  unsigned flags = 0;
  size_t allocated = 0;
  CUresult fault = CUDA_SUCCESS;  // sticky until the last release
  std::string fault_text;
  std::set<CUcontext> peers;
  std::shared_ptr<CUstream_st> legacy;
};

struct CUstream_st : std::enable_shared_from_this<CUstream_st> {
  CUcontext context = nullptr;
  bool blocking = false;  // ordered with the legacy default stream
  std::deque<standin::Queued> queue;
  uint64_t pushed = 0, demanded = 0, done = 0;

  std::shared_ptr<standin::Capture> capture;
  std::set<size_t> captured;  // the nodes that this stream's next node would follow

  standin::Mark end() { return {shared_from_this(), pushed}; }
};

struct CUgraph_st {
  CUcontext context;
  std::vector<standin::Work> nodes;
};

namespace standin {

using Lock = std::unique_lock<std::mutex>;
std::mutex& driver_mutex();

// Handles owns the live objects of a kind. Addresses are never reused, so a stale handle is refused.
template <class T>
class Handles {
 public:
  T* add(std::shared_ptr<T> object) {
    T* handle = object.get();
    live[handle] = std::move(object);
    return handle;
  }
  T& at(T* handle) {
    REQUIRE(live.count(handle), CUDA_ERROR_INVALID_HANDLE, "%p is not a live handle", static_cast<void*>(handle));
    return *handle;
  }
  void remove(T* handle) {
    retired_.push_back(live[&at(handle)]);
    live.erase(handle);
  }

  std::map<T*, std::shared_ptr<T>> live;

 private:
  std::vector<std::weak_ptr<T>> retired_;  // each keeps the storage that make_shared gave
};

// device.cc
void require_init();
int gpu_of_ordinal(CUdevice ordinal);
CUdevice ordinal_of_gpu(int gpu);

// context.cc
CUctx_st& current();  // refuses if there is none, or if it has faulted
void require_healthy(const CUctx_st& context);
void drain(Lock& lock, CUctx_st& context);

// engine.cc
void start_engine();
Mark push(CUstream_st& stream, Work work, std::vector<Mark> after = {});
bool reached(const Mark& mark);
bool demand(const Mark& mark);  // says whether the demand is new
void await(Lock& lock, Mark mark);
bool poll(Lock& lock, Mark mark);

// stream.cc
extern Handles<CUstream_st>& streams;
CUstream_st& stream_of(CUctx_st& context, CUstream handle);
CUstream_st& stream_of(CUstream handle);
void submit(CUstream_st& stream, Work work, std::vector<Mark> after = {});

// capture.cc
void record(CUstream_st& stream, Work work);
void forbid_if_capturing(CUstream_st& stream);
void forbid_unsafe_call();
[[noreturn]] void invalidate(Capture& capture, CUresult code, const char* why);

// graph.cc
extern Handles<CUgraph_st>& graphs;

// api runs the body of an entry point under the lock, and reports what it refuses.
template <class Body>
CUresult api(const char* name, Body body) {
  Lock lock(driver_mutex());
  try {
    require_init();
    if constexpr (std::is_invocable_v<Body, Lock&>) {
      body(lock);
    } else {
      body();
    }
    return CUDA_SUCCESS;
  } catch (const Refusal& refusal) {
    if (!refusal.why.empty()) report(name, refusal.why);
    return static_cast<CUresult>(refusal.code);
  }
}

template <class T>
T& out(T* pointer) {
  REQUIRE(pointer, CUDA_ERROR_INVALID_VALUE, "an argument is null");
  return *pointer;
}

}  // namespace standin
