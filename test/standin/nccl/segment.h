// The memory that a communicator's ranks share. It is System V memory, marked for removal as soon
// as it is made: Linux still lets ranks attach, and frees it when the last has gone, however it went.
#pragma once

#include <nccl.h>

#include <atomic>
#include <memory>

namespace standin {

constexpr int kMaxRanks = 16;
constexpr size_t kChunk = 256 << 10;

// A kExchange is a group in which every rank sends one size to every other, and receives it from each.
enum class Kind { kAllReduce, kBroadcast, kAllGather, kExchange, kSend, kReceive };

// Call is what all ranks must agree on.
struct Call {
  Kind kind;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t op;
  int root;
  bool captured;
};

// In round r a rank fills post r%2 and sets round. It cannot reach round r+2, and fill that post
// again, before every rank has posted r+1 and so has finished reading r.
struct Member {
  std::atomic<int> claimed, joined;
  int size, gpu;
  char host[256];

  std::atomic<uint64_t> round;
  struct Post {
    Call call;
    alignas(64) char data[kChunk];
  } posts[2];
};

struct Segment {
  uint64_t nonce;
  Member members[kMaxRanks];
};

ncclUniqueId create_segment();
std::shared_ptr<Segment> attach_segment(const ncclUniqueId& id);

}  // namespace standin
