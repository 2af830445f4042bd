// Collective calls and groups. Work reaches its stream when the outermost group ends or, after
// ncclInProgress, only when ncclCommGetAsyncError stops saying so.
#include <map>
#include <utility>
#include <vector>

#include "nccl/collective.h"

using namespace standin;
using namespace standin::nccl;

namespace {

struct Request {
  Call call;
  const char* send;
  char* recv;
  cudaStream_t stream;
  uint64_t capture;
  std::vector<Peer> peers = {};
};

struct Group {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  std::map<ncclComm_t, std::vector<Request>> requests;
};

thread_local Group group;
Random choices;

void launch(ncclComm& comm, const std::vector<Request>& requests) {
  for (const Request& r : requests) {
    REQUIRE(driver([&] { return service::capture_id(comm.context, r.stream); }) == r.capture, ncclInvalidUsage,
            "a capture began or ended before %s had reached its stream", name_of(r.call.kind));
    driver([&] { service::submit(comm.context, r.stream, collective(comm.shared_from_this(), r.call, r.send, r.recv, r.peers)); });
  }
}

// as_exchange makes one request of a group's sends and receives. Outside a group a pair of them would wait for each other.
Request as_exchange(const ncclComm& comm, const std::vector<Request>& requests) {
  Request all = {requests[0].call, nullptr, nullptr, requests[0].stream, requests[0].capture, std::vector<Peer>(comm.size)};
  all.call.kind = Kind::kExchange;
  all.call.root = 0;
  for (const Request& r : requests) {
    if (r.call.kind < Kind::kSend || r.call.count != all.call.count) die("ncclSend", "only groups of one size are implemented");
    if (r.send) all.peers[r.call.root].send = r.send;
    if (r.recv) all.peers[r.call.root].recv = r.recv;
  }
  for (int r = 0; r < comm.size; r++) {
    REQUIRE(r == comm.rank || (all.peers[r].send && all.peers[r].recv), ncclInvalidUsage, "the group lacks a send to rank %d, or a receive", r);
  }
  return all;
}

// A nonblocking communicator is always slow the first time that it connects for a kind of call.
ncclResult_t end_group() {
  Group ended = std::exchange(group, {});
  ncclResult_t result = ended.error;
  if (result) return result;
  for (auto& [handle, requests] : ended.requests) {
    ncclComm& comm = ready(handle);
    if (requests[0].call.kind >= Kind::kSend) requests = {as_exchange(comm, requests)};
    bool slow = choices.below(2);
    for (const Request& request : requests) slow |= comm.connected.insert(request.call.kind).second;
    if (comm.blocking || !slow) {
      launch(comm, requests);
      continue;
    }
    comm.pending = [&comm, requests = requests, polls = 1 + choices.below(2)]() mutable {
      if (polls--) return false;
      launch(comm, requests);
      return true;
    };
    result = ncclInProgress;
  }
  return result;
}

char* reach(ncclComm& comm, const void* buffer, size_t bytes, ncclDataType_t type, const char* what) {
  REQUIRE(reinterpret_cast<uintptr_t>(buffer) % size_of(type) == 0, ncclInvalidArgument, "%s is misaligned", what);
  try {
    return service::reach(comm.context, buffer, bytes, what);
  } catch (const Refusal& refusal) {
    throw Refusal{ncclInvalidArgument, refusal.why};
  }
}

// Buffers may overlap only as "In-place Operations" in the user guide lays them out.
void add_to_group(ncclComm& comm, Call call, const void* send, void* recv, cudaStream_t stream) {
  REQUIRE(call.type >= 0 && call.type < ncclNumTypes, ncclInvalidArgument, "invalid type %d", call.type);
  REQUIRE(call.op >= 0 && call.op < ncclNumOps, ncclInvalidArgument, "invalid reduction operation %d", call.op);
  REQUIRE(call.root >= 0 && call.root < comm.size, ncclInvalidArgument, "invalid root %d", call.root);
  REQUIRE(call.count < size_t{1} << 48, ncclInvalidArgument, "a count of %zu", call.count);
  if (!call.count) return;
  bool gathers = call.kind == Kind::kAllGather;
  size_t bytes = call.count * size_of(call.type), received = gathers ? bytes * comm.size : bytes;
  char* to = call.kind == Kind::kSend ? nullptr : reach(comm, recv, received, call.type, "the receive buffer");
  const char* from = nullptr;
  if (call.kind != Kind::kReceive && (call.kind != Kind::kBroadcast || call.root == comm.rank)) {
    from = reach(comm, send, bytes, call.type, "the send buffer");
    REQUIRE(from == to + (gathers ? comm.rank * bytes : 0) || from + bytes <= to || to + received <= from,
            ncclInvalidArgument, "the buffers overlap, and not as an in-place operation's do");
  }
  uint64_t capture = driver([&] { return service::capture_id(comm.context, stream); });
  call.captured = capture != 0;
  REQUIRE(!call.captured || !setting("NCCL_GRAPH_REGISTER", 1), ncclInvalidUsage,
          "without NCCL_GRAPH_REGISTER=0, a capture may wait for its peers where no abort reaches it");
  group.requests[&comm].push_back({call, from, to, stream, capture});
}

ncclResult_t enqueue(Call call, const void* send, void* recv, ncclComm_t handle, cudaStream_t stream) {
  ncclResult_t result = api(name_of(call.kind), [&](Lock&) {
    add_to_group(ready(handle), call, send, recv, stream);
    return group.depth ? ncclSuccess : end_group();
  });
  if (group.depth && result) group.error = result;
  return result;
}

}  // namespace

bool nccl::in_group() { return group.depth; }

ncclResult_t ncclGroupStart() {
  group.depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  return api(__func__, [&](Lock&) {
    REQUIRE(group.depth, ncclInvalidUsage, "not in a group call");
    return --group.depth ? ncclSuccess : end_group();
  });
}

ncclResult_t ncclAllReduce(const void* send, void* recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return enqueue({Kind::kAllReduce, count, type, op, 0, false}, send, recv, comm, stream);
}

ncclResult_t ncclBroadcast(const void* send, void* recv, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return enqueue({Kind::kBroadcast, count, type, ncclSum, root, false}, send, recv, comm, stream);
}

ncclResult_t ncclAllGather(const void* send, void* recv, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return enqueue({Kind::kAllGather, count, type, ncclSum, 0, false}, send, recv, comm, stream);
}

ncclResult_t ncclSend(const void* send, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return enqueue({Kind::kSend, count, type, ncclSum, peer, false}, send, nullptr, comm, stream);
}

ncclResult_t ncclRecv(void* recv, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return enqueue({Kind::kReceive, count, type, ncclSum, peer, false}, nullptr, recv, comm, stream);
}
