// Communicators, and the edge of the library. One lock guards all that the engine does not use.
#pragma once

#include <functional>
#include <mutex>
#include <set>

#include "driver/service.h"
#include "nccl/segment.h"

struct ncclComm : std::enable_shared_from_this<ncclComm> {
  CUcontext context = nullptr;
  int rank = 0, size = 0;
  bool blocking = true;
  std::shared_ptr<standin::Segment> segment;

  // pending is the unfinished part of a call that returned ncclInProgress. Only polling advances it.
  std::function<bool()> pending;
  std::set<standin::Kind> connected;
  std::shared_ptr<standin::Mark> chain = std::make_shared<standin::Mark>();
  std::shared_ptr<int> graph_token = std::make_shared<int>();

  // The engine uses these too.
  std::atomic<ncclResult_t> error = ncclSuccess;
  std::atomic<bool> aborted = false;

  standin::Member& member(int r) const { return segment->members[r]; }
};

namespace standin::nccl {

using Lock = std::unique_lock<std::mutex>;
std::mutex& mutex();

// complain reports an error, and keeps it for ncclGetLastError.
void complain(const std::string& who, const std::string& why);

ncclComm& live(ncclComm_t handle);
ncclComm& ready(ncclComm_t handle);  // refuses a communicator that has failed or is in progress
bool in_group();

// api runs the body of an entry point under the lock, and reports what it refuses.
template <class Body>
ncclResult_t api(const char* name, Body body) {
  Lock lock(mutex());
  try {
    return body(lock);
  } catch (const Refusal& refusal) {
    complain(name, refusal.why);
    return static_cast<ncclResult_t>(refusal.code);
  }
}

// driver gives what the driver refuses NCCL's code for it.
template <class Body>
auto driver(Body body) {
  try {
    return body();
  } catch (const Refusal& refusal) {
    throw Refusal{ncclUnhandledCudaError, refusal.why};
  }
}

}  // namespace standin::nccl
