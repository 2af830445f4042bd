#include "nccl/segment.h"

#include <sys/shm.h>

#include <cerrno>
#include <cstring>
#include <map>
#include <random>

#include "common/report.h"

namespace standin {
namespace {

struct Id {
  uint64_t nonce;
  int segment;
};

// As with NCCL's bootstrap, the process that made an id must live until the ranks have used it.
auto& made_here = *new std::map<uint64_t, std::shared_ptr<Segment>>;

std::shared_ptr<Segment> attach(int segment) {
  void* start = shmat(segment, nullptr, 0);
  if (start == reinterpret_cast<void*>(-1)) return nullptr;
  return {static_cast<Segment*>(start), shmdt};
}

}  // namespace

ncclUniqueId create_segment() {
  std::random_device random;
  Id id = {uint64_t{random()} << 32 | random() | 1, shmget(IPC_PRIVATE, sizeof(Segment), 0600)};
  auto segment = attach(id.segment);
  shmctl(id.segment, IPC_RMID, nullptr);
  REQUIRE(segment, ncclSystemError, "cannot make shared memory: %s", strerror(errno));
  segment->nonce = id.nonce;
  made_here[id.nonce] = segment;
  ncclUniqueId unique = {};
  memcpy(unique.internal, &id, sizeof id);
  return unique;
}

std::shared_ptr<Segment> attach_segment(const ncclUniqueId& unique) {
  Id id;
  memcpy(&id, unique.internal, sizeof id);
  auto segment = id.nonce ? attach(id.segment) : nullptr;
  REQUIRE(segment && segment->nonce == id.nonce, ncclSystemError, "the id is not valid, or its maker has gone");
  made_here.erase(id.nonce);
  return segment;
}

}  // namespace standin
