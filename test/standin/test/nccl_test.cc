// NCCL, between processes and between threads.
#include <nccl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <sstream>
#include <thread>

#include "harness.h"

namespace {

ncclUniqueId new_id() {
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  return id;
}

struct Rank : Gpu {
  ncclComm_t comm;
  ncclResult_t joined;

  Rank(ncclUniqueId id, int rank, int size, int device = -1) : Gpu(device < 0 ? rank : device) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    CHECK(ncclCommInitRankConfig(&comm, size, id, rank, &config) == ncclInProgress);
    joined = settle(ncclInProgress);
  }
  ncclResult_t settle(ncclResult_t state) {
    while (state == ncclInProgress) {
      OK(ncclCommGetAsyncError(comm, &state));
      std::this_thread::yield();
    }
    return state;
  }
  ncclResult_t start_sum(CUdeviceptr p, size_t count) {
    return ncclAllReduce(at(p), at(p), count, ncclFloat, ncclSum, comm, stream);
  }
  void sum(CUdeviceptr p, size_t count) { OK(settle(start_sum(p, count))); }
};

using Body = std::function<void(ncclUniqueId id, int rank)>;

void as_processes(int size, const Body& body) {
  ncclUniqueId id = new_id();
  std::vector<int> children;
  for (int rank = 0; rank < size; rank++) children.push_back(spawn([&] { body(id, rank); }));
  for (int child : children) OK(wait_for(child));
}

void as_threads(int size, const Body& body) {
  ncclUniqueId id = new_id();
  std::vector<std::thread> threads;
  for (int rank = 0; rank < size; rank++) threads.emplace_back(body, id, rank);
  for (auto& thread : threads) thread.join();
}

// Each collective spans several chunks.
void correct_program(ncclUniqueId id, int rank) {
  Rank r(id, rank, 3);
  OK(r.joined);
  size_t n = 150001;
  auto ramp = [&](float scale) {
    Floats values(n);
    for (size_t i = 0; i < n; i++) values[i] = scale * i;
    return values;
  };
  CUdeviceptr p = r.upload(ramp(rank + 1)), all = r.alloc(3 * n), copy = r.alloc(n);
  OK(ncclGroupStart());
  OK(ncclAllGather(at(p), at(all), n, ncclFloat, r.comm, r.stream));
  OK(ncclBroadcast(rank == 2 ? at(p) : nullptr, at(copy), n, ncclFloat, 2, r.comm, r.stream));
  OK(r.settle(ncclGroupEnd()));
  CUgraphExec graph = r.capture([&] { r.sum(p, n); });
  OK(cuGraphLaunch(graph, r.stream));
  OK(cuGraphLaunch(graph, r.stream));
  CHECK(r.read(p, n) == ramp(18) && r.read(copy, n) == ramp(3));
  for (int from = 0; from < 3; from++) CHECK(r.read(all + 4 * n * from, n) == ramp(from + 1));
  OK(cuGraphExecDestroy(graph));
  OK(r.settle(ncclCommFinalize(r.comm)));
  OK(ncclCommDestroy(r.comm));
}

bool owns_shared_memory(int process) {
  std::ifstream table("/proc/sysvipc/shm");
  for (std::string line, key, id, mode, size, creator; getline(table, line);) {
    std::istringstream(line) >> key >> id >> mode >> size >> creator;
    if (creator == std::to_string(process)) return true;
  }
  return false;
}

void outlives_peer(int signal) {
  ncclUniqueId id = new_id();
  int peer = spawn([&] {
    Rank r(id, 1, 2);
    raise(signal);
  });
  Rank r(id, 0, 2);
  r.sum(r.upload({1}), 1);
  for (int i = 0; i < 50; i++) CHECK(cuStreamQuery(r.stream) == CUDA_ERROR_NOT_READY);
  OK(r.settle(ncclInProgress));
  OK(ncclCommAbort(r.comm));
  OK(r.sync());
  kill(peer, SIGKILL);
  CHECK(wait_for(peer) == -SIGKILL);
}

}  // namespace

CASE(collectives_between_processes, "") { as_processes(3, correct_program); }
CASE(collectives_between_threads, "") { as_threads(3, correct_program); }
CASE(a_dead_peer_hangs_the_stream_until_an_abort, "") { outlives_peer(SIGKILL); }
CASE(a_frozen_peer_hangs_the_stream_until_an_abort, "") { outlives_peer(SIGSTOP); }

CASE(sums_are_not_in_rank_order, "") {
  as_processes(3, [](ncclUniqueId id, int rank) {
    Rank r(id, rank, 3);
    CUdeviceptr p = r.upload({rank == 0 ? 1e30f : rank == 1 ? -1e30f : 1});
    r.sum(p, 1);
    CHECK(r.read(p, 1) == Floats{0});
  });
}

CASE(a_rank_that_waits_on_the_host_still_takes_part, "") {
  std::atomic<bool> done = false;
  as_threads(2, [&](ncclUniqueId id, int rank) {
    Rank r(id, rank, 2);
    CUdeviceptr p = r.upload({1});
    r.sum(p, 1);
    while (rank && !done) usleep(100);
    CHECK(r.read(p, 1) == Floats{2});
    done = true;
  });
}

CASE(work_in_progress_is_not_on_the_stream, "before the previous operation returned ncclSuccess") {
  Rank r(new_id(), 0, 1);
  CUdeviceptr p = r.upload({1}), out = r.upload({0});
  CHECK(ncclAllReduce(at(p), at(out), 1, ncclFloat, ncclSum, r.comm, r.stream) == ncclInProgress);
  CHECK(r.read(out, 1) == Floats{0});
  OK(r.settle(ncclInProgress));
  CHECK(r.read(out, 1) == Floats{1});
  int calls = 0;
  while (r.start_sum(p, 1) != ncclInProgress) CHECK(++calls < 100);
  CHECK(r.start_sum(p, 1) == ncclInvalidArgument);
}

CASE(a_capture_must_not_end_while_work_is_in_progress, "a capture began or ended") {
  Rank r(new_id(), 0, 1);
  CUdeviceptr p = r.alloc(1);
  r.capture([&] { CHECK(r.start_sum(p, 1) == ncclInProgress); });
  CHECK(r.settle(ncclInProgress) == ncclInvalidUsage);
}

CASE(mismatched_collectives_fail_and_never_end, "mismatched collectives") {
  as_processes(2, [](ncclUniqueId id, int rank) {
    Rank r(id, rank, 2);
    // The later rank may meet the mismatch at once.
    ncclResult_t started = r.settle(r.start_sum(r.alloc(2), 1 + rank));
    CHECK(started == ncclSuccess || started == ncclInvalidUsage);
    while (r.settle(ncclInProgress) != ncclInvalidUsage) CHECK(cuStreamQuery(r.stream) == CUDA_ERROR_NOT_READY);
    CHECK(cuStreamQuery(r.stream) == CUDA_ERROR_NOT_READY);
    OK(ncclCommAbort(r.comm));
  });
}

CASE(buffers_are_checked, "not as an in-place") {
  Rank r(new_id(), 0, 1);
  CUdeviceptr p = r.alloc(4);
  float host;
  CHECK(r.start_sum(p, 5) == ncclInvalidArgument);
  CHECK(r.start_sum(reinterpret_cast<CUdeviceptr>(&host), 1) == ncclInvalidArgument);
  CHECK(ncclBroadcast(at(p), at(p), 1, ncclFloat, 1, r.comm, r.stream) == ncclInvalidArgument);
  CHECK(ncclAllGather(at(p + 4), at(p), 2, ncclFloat, r.comm, r.stream) == ncclInvalidArgument);
  CHECK(ncclGroupEnd() == ncclInvalidUsage);
}

CASE(an_abort_waits_for_graphs, "") {
  Rank r(new_id(), 0, 1);
  CUdeviceptr p = r.alloc(1);
  CUgraphExec graph = r.capture([&] { r.sum(p, 1); });
  std::atomic<bool> aborted = false;
  std::thread aborter([&] { aborted = ncclCommAbort(r.comm) == ncclSuccess; });
  usleep(20000);
  CHECK(!aborted);
  OK(cuGraphExecDestroy(graph));
  aborter.join();
  CHECK(aborted);
}

CASE(ranks_share_a_gpu_only_with_different_host_ids, "Duplicate GPU detected") {
  for (bool apart : {false, true}) {
    as_processes(2, [&](ncclUniqueId id, int rank) {
      if (apart) setenv("NCCL_HOSTID", rank ? "one" : "other", 1);
      CHECK(Rank(id, rank, 2, 0).joined == (apart ? ncclSuccess : ncclInvalidUsage));
    });
  }
}

CASE(a_killed_rank_leaves_nothing, "") {
  int ready[2];
  OK(pipe(ready));
  int child = spawn([&] {
    Rank r(new_id(), 0, 1);
    CHECK(write(ready[1], "", 1) == 1);
    pause();
  });
  char byte;
  CHECK(read(ready[0], &byte, 1) == 1 && owns_shared_memory(child));
  kill(child, SIGKILL);
  CHECK(wait_for(child) == -SIGKILL && !owns_shared_memory(child));
}
