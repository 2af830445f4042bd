// A communicator's life, by "Creating a Communicator" and "Fault Tolerance" in NCCL's user guide.
#include "nccl/comm.h"

#include <unistd.h>

#include <cstring>
#include <map>

using namespace standin;
using namespace standin::nccl;

namespace {

// An ended communicator stays as a weak pointer, which keeps its address from being reused.
auto& comms = *new std::map<ncclComm_t, std::shared_ptr<ncclComm>>;
auto& ended = *new std::vector<std::weak_ptr<ncclComm>>;

void pause_unlocked(Lock& lock) {
  lock.unlock();
  usleep(500);
  lock.lock();
}

// NCCL reads NCCL_HOSTID once in a process.
const char* host_id() {
  static const char* id = strdup(getenv("NCCL_HOSTID") ? getenv("NCCL_HOSTID") : "");
  return id;
}

bool is_blocking(const ncclConfig_t* config) {
  REQUIRE(!config || (config->magic == NCCL_API_MAGIC && config->size > offsetof(ncclConfig_t, blocking)),
          ncclInvalidArgument, "the config was not initialized with NCCL_CONFIG_INITIALIZER");
  int blocking = config && config->blocking != NCCL_CONFIG_UNDEF_INT ? config->blocking : 1;
  REQUIRE(blocking == 0 || blocking == 1, ncclInvalidArgument, "blocking is %d", blocking);
  return setting("NCCL_COMM_BLOCKING", blocking);
}

void join(ncclComm& comm, const ncclUniqueId& id) {
  comm.segment = attach_segment(id);
  Member& self = comm.member(comm.rank);
  REQUIRE(!self.claimed.exchange(1), ncclInvalidUsage, "rank %d has already checked in", comm.rank);
  self.size = comm.size;
  self.gpu = service::gpu_of(comm.context);
  snprintf(self.host, sizeof self.host, "%s", host_id());
  self.joined = 1;
}

bool all_joined(const ncclComm& comm) {
  for (int r = 0; r < comm.size; r++) {
    const Member& member = comm.member(r);
    if (!member.joined) return false;
    REQUIRE(member.size == comm.size, ncclInvalidUsage, "rank %d counts %d ranks, not %d", r, member.size, comm.size);
  }
  for (int r = 0; r < comm.size; r++) {
    for (int s = 0; s < r; s++) {
      const Member &a = comm.member(s), &b = comm.member(r);
      REQUIRE(a.gpu != b.gpu || strcmp(a.host, b.host), ncclInvalidUsage,
              "Duplicate GPU detected : rank %d and rank %d both on CUDA device %d", s, r, a.gpu);
    }
    // NCCL takes a neighbour's GPU to be reachable even if it is hidden, and then fails to import its memory.
    const Member& peer = comm.member(r);
    REQUIRE(!setting("LOCKSTEP_STANDIN_CONFINED", 0) || strcmp(peer.host, host_id()) || service::sees(peer.gpu),
            ncclUnhandledCudaError, "Cuda failure 101 'invalid device ordinal'");
  }
  return true;
}

ncclResult_t state(ncclComm& comm) {
  try {
    if (!comm.error && comm.pending && comm.pending()) comm.pending = nullptr;
  } catch (const Refusal& refusal) {
    complain("in the background", refusal.why);
    comm.error = static_cast<ncclResult_t>(refusal.code);
  }
  return comm.error ? comm.error.load() : comm.pending ? ncclInProgress : ncclSuccess;
}

bool flushed(const ncclComm& comm) { return service::flush(*comm.chain); }

// Abort and destroy both wait until no graph holds the communicator's work.
ncclResult_t end(Lock& lock, const char* name, ncclComm_t handle) {
  auto comm = live(handle).shared_from_this();
  comms.erase(handle);
  ended.push_back(comm);
  comm->pending = nullptr;
  for (int pauses = 0; comm->graph_token.use_count() > 1; pauses++) {
    if (pauses == 2000) report(name, "waiting until the graphs that hold this communicator's work are destroyed");
    pause_unlocked(lock);
  }
  while (!flushed(*comm)) pause_unlocked(lock);
  return ncclSuccess;
}

}  // namespace

std::mutex& nccl::mutex() {
  static auto* mutex = new std::mutex;
  return *mutex;
}

ncclComm& nccl::live(ncclComm_t handle) {
  REQUIRE(comms.count(handle), ncclInvalidArgument, "not a live communicator");
  return *handle;
}

// Using a communicator too early ruins it.
ncclComm& nccl::ready(ncclComm_t handle) {
  ncclComm& comm = live(handle);
  REQUIRE(!comm.error, comm.error, "the communicator has failed");
  if (comm.pending) comm.error = ncclInvalidArgument;
  REQUIRE(!comm.pending, ncclInvalidArgument,
          "Attempt to use communicator before the previous operation returned ncclSuccess");
  return comm;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return api(__func__, [&](Lock&) {
    REQUIRE(id, ncclInvalidArgument, "the id is null");
    *id = create_segment();
    return ncclSuccess;
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  return api(__func__, [&](Lock& lock) {
    if (in_group() || size > kMaxRanks) die("ncclCommInitRank", "not implemented in a group, or for so many ranks");
    REQUIRE(handle, ncclInvalidArgument, "the communicator is null");
    *handle = nullptr;
    REQUIRE(rank >= 0 && rank < size, ncclInvalidArgument, "Invalid rank requested : %d/%d", rank, size);
    auto comm = std::make_shared<ncclComm>();
    comm->rank = rank;
    comm->size = size;
    comm->blocking = is_blocking(config);
    comm->context = service::current_context();
    REQUIRE(comm->context, ncclUnhandledCudaError, "no context is current on this thread");
    driver([&] { service::allocating(comm->context); });
    join(*comm, id);
    while (comm->blocking && !all_joined(*comm)) pause_unlocked(lock);
    comms[*handle = comm.get()] = comm;
    if (comm->blocking) return ncclSuccess;
    comm->pending = [self = comm.get(), polls = 0]() mutable { return polls++ && all_joined(*self); };
    return ncclInProgress;
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* handle, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(handle, size, id, rank, nullptr);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* result) {
  return api(__func__, [&](Lock&) {
    REQUIRE(result, ncclInvalidArgument, "the result is null");
    *result = state(live(handle));
    return ncclSuccess;
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  return api(__func__, [&](Lock& lock) {
    auto comm = ready(handle).shared_from_this();
    while (comm->blocking && !flushed(*comm)) pause_unlocked(lock);
    if (comm->blocking) return ncclSuccess;
    comm->pending = [handle] { return flushed(*handle); };
    return ncclInProgress;
  });
}

// Destroy waits for the communicator's work, and so for ever if a peer has died.
ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  if (!handle) return ncclSuccess;
  return api(__func__, [&](Lock& lock) { return end(lock, "ncclCommDestroy", &ready(handle)); });
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  if (!handle) return ncclSuccess;
  return api(__func__, [&](Lock& lock) {
    live(handle).aborted = true;
    return end(lock, "ncclCommAbort", handle);
  });
}

ncclResult_t ncclCommCount(const ncclComm_t handle, int* count) {
  return api(__func__, [&](Lock&) {
    *count = ready(handle).size;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommUserRank(const ncclComm_t handle, int* rank) {
  return api(__func__, [&](Lock&) {
    *rank = ready(handle).rank;
    return ncclSuccess;
  });
}
