// Ranks move a collective in rounds of one chunk each. A round that a peer never posts never
// ends, as on a GPU; nor does one that ranks disagree on, which also fails the communicator.
#include "nccl/collective.h"

#include <algorithm>
#include <cstring>

#include "common/number.h"

namespace standin::nccl {
namespace {

std::string describe(const Call& c) {
  return format("%s(count %zu, type %d, op %d, root %d)%s", name_of(c.kind), c.count, c.type, c.op, c.root,
                c.captured ? " in a graph" : "");
}

bool same(const Call& a, const Call& b) {
  return std::tie(a.kind, a.count, a.type, a.op, a.root, a.captured) ==
         std::tie(b.kind, b.count, b.type, b.op, b.root, b.captured);
}

template <class T>
T combine(ncclRedOp_t op, T a, T b) {
  if (op == ncclMax) return a > b ? a : b;
  if (op == ncclMin) return a < b ? a : b;
  return op == ncclProd ? a * b : a + b;
}

// As in a ring, each part of the buffer starts at another rank, and is rounded at every hop.
// The ring runs downwards, so no part is summed in rank order. All ranks get the same bits.
template <class T>
void reduce(ncclRedOp_t op, char* to, const char* const* from, int ranks, size_t count) {
  for (int part = 0; part < ranks; part++) {
    int first = (ranks - 1 + part) % ranks;
    auto input = [&](int hop) { return reinterpret_cast<const T*>(from[(first + ranks - hop) % ranks]); };
    T* sums = reinterpret_cast<T*>(to);
    size_t begin = (count * part + ranks - 1) / ranks, end = (count * (part + 1) + ranks - 1) / ranks;
    std::copy(input(0) + begin, input(0) + end, sums + begin);
    for (int hop = 1; hop < ranks; hop++) {
      const T* terms = input(hop);
      for (size_t i = begin; i < end; i++) sums[i] = combine(op, sums[i], terms[i]);
    }
    for (size_t i = begin; op == ncclAvg && i < end; i++) sums[i] = sums[i] / static_cast<T>(ranks);
  }
}

auto reducer(ncclDataType_t type) {
  switch (type) {
    case ncclInt8: return reduce<int8_t>;
    case ncclUint8: return reduce<uint8_t>;
    case ncclInt32: return reduce<int32_t>;
    case ncclUint32: return reduce<uint32_t>;
    case ncclInt64: return reduce<int64_t>;
    case ncclUint64: return reduce<uint64_t>;
    case ncclFloat16: return reduce<F16>;
    case ncclBfloat16: return reduce<BF16>;
    case ncclFloat32: return reduce<float>;
    case ncclFloat64: return reduce<double>;
    default: die("NCCL", format("reducing type %d is not implemented", type));
  }
}

struct Transfer {
  std::shared_ptr<ncclComm> comm;
  Call call;
  const char* send;
  char* recv;
  std::vector<Peer> peers = {};
  size_t offset = 0;
  bool posted = false;

  size_t total() const { return call.count * size_of(call.type); }

  void post(size_t bytes) {
    Member& self = comm->member(comm->rank);
    Member::Post& post = self.posts[(self.round + 1) % 2];
    post.call = call;
    for (size_t r = 0; r < peers.size(); r++) {
      if (peers[r].send) memcpy(post.data + r * bytes, peers[r].send + offset, bytes);
    }
    if (send) memcpy(post.data, send + offset, bytes);
    self.round++;
  }

  bool collect(size_t bytes) {
    uint64_t round = comm->member(comm->rank).round;
    const char* parts[kMaxRanks];
    for (int r = 0; r < comm->size; r++) {
      if (comm->member(r).round < round) return false;
      const Member::Post& post = comm->member(r).posts[round % 2];
      if (!same(post.call, call)) {
        complain("mismatched collectives", format("rank %d is in %s, and rank %d in %s", comm->rank,
                                                  describe(call).c_str(), r, describe(post.call).c_str()));
        comm->error = ncclInvalidUsage;
        return false;
      }
      parts[r] = post.data;
    }
    if (call.kind == Kind::kAllReduce) {
      reducer(call.type)(call.op, recv + offset, parts, comm->size, bytes / size_of(call.type));
    } else if (call.kind == Kind::kBroadcast) {
      memcpy(recv + offset, parts[call.root], bytes);
    } else if (call.kind == Kind::kExchange) {
      for (int r = 0; r < comm->size; r++) {
        if (peers[r].recv) memcpy(peers[r].recv + offset, parts[r] + comm->rank * bytes, bytes);
      }
    } else {
      for (int r = 0; r < comm->size; r++) memcpy(recv + r * total() + offset, parts[r], bytes);
    }
    return true;
  }

  // An aborted collective ends at once, with its output unfinished.
  bool operator()() {
    while (!comm->aborted && offset < total()) {
      size_t bytes = std::min(kChunk / std::max<size_t>(peers.size(), 1), total() - offset);
      if (comm->error) return false;
      if (!posted) post(bytes);
      posted = !collect(bytes);
      if (posted) return false;
      offset += bytes;
    }
    return true;
  }
};

}  // namespace

const char* name_of(Kind kind) {
  const char* const names[] = {"ncclAllReduce", "ncclBroadcast", "ncclAllGather", "an exchange", "ncclSend", "ncclRecv"};
  return names[static_cast<int>(kind)];
}

size_t size_of(ncclDataType_t type) {
  switch (type) {
    case ncclFloat16:
    case ncclBfloat16: return 2;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32: return 4;
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64: return 8;
    default: return 1;
  }
}

Work collective(std::shared_ptr<ncclComm> comm, Call call, const char* send, char* recv, std::vector<Peer> peers) {
  auto wanted = [comm] {
    for (int r = 0; r < comm->size; r++) {
      if (comm->member(r).round > comm->member(comm->rank).round) return true;
    }
    return false;
  };
  return {name_of(call.kind), Transfer{comm, call, send, recv, std::move(peers)}, wanted, comm->chain, comm->graph_token};
}

}  // namespace standin::nccl
