// One collective, as work for the engine.
#pragma once

#include <vector>

#include "nccl/comm.h"

namespace standin::nccl {

const char* name_of(Kind kind);
size_t size_of(ncclDataType_t type);

// The buffers of an exchange with one rank.
struct Peer {
  const char* send = nullptr;
  char* recv = nullptr;
};

// send and recv are the addresses at which work finds the buffers.
Work collective(std::shared_ptr<ncclComm> comm, Call call, const char* send, char* recv, std::vector<Peer> peers);

}  // namespace standin::nccl
