// The part of NCCL's interface that this package uses, as of NCCL 2.28. It is
// declared here so that a build needs no nccl.h; a test holds it to the real one.
#pragma once
#include <limits.h>
#include <stddef.h>

enum { NC_SUCCESS = 0, NC_IN_PROGRESS = 7 };
enum { NC_UINT8 = 1, NC_FLOAT32 = 7, NC_BFLOAT16 = 9 };
enum { NC_SUM = 0 };
enum { NC_CONFIG_VERSION = 22800 };

typedef struct { char bytes[128]; } nc_id;

// A later NCCL reads size and version, and gives the fields it has added their defaults.
// An earlier one reads as many fields as it knows.
typedef struct {
  size_t size;
  unsigned magic, version;
  int blocking, cgaClusterSize, minCTAs, maxCTAs;
  const char *netName;
  int splitShare, trafficClass;
  const char *commName;
  int collnetEnable, CTAPolicy, shrinkShare, nvlsCTAs, nChannelsPerNetPeer, nvlinkCentricSched;
} nc_config;

// INT_MIN leaves a choice to NCCL.
static inline nc_config nc_nonblocking(void) {
  nc_config c = {sizeof(nc_config), 0xcafebeef, NC_CONFIG_VERSION, 0, INT_MIN, INT_MIN, INT_MIN, NULL,
                 INT_MIN, INT_MIN, NULL, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN};
  return c;
}

// Each field is the function of that name.
typedef struct {
  int (*ncclGetVersion)(int *version);
  int (*ncclGetUniqueId)(nc_id *id);
  int (*ncclCommInitRankConfig)(void **comm, int size, nc_id id, int rank, nc_config *config);
  int (*ncclCommGetAsyncError)(void *comm, int *state);
  int (*ncclCommAbort)(void *comm);
  const char *(*ncclGetErrorString)(int result);
  const char *(*ncclGetLastError)(void *comm);
  int (*ncclAllReduce)(const void *send, void *recv, size_t count, int type, int op, void *comm, void *stream);
  int (*ncclBroadcast)(const void *send, void *recv, size_t count, int type, int root, void *comm, void *stream);
  int (*ncclAllGather)(const void *send, void *recv, size_t count, int type, void *comm, void *stream);
  int (*ncclGroupStart)(void);
  int (*ncclGroupEnd)(void);
  int (*ncclSend)(const void *send, size_t count, int type, int peer, void *comm, void *stream);
  int (*ncclRecv)(void *recv, size_t count, int type, int peer, void *comm, void *stream);
} nc_api;
