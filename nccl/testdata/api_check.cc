// Holds api.h to NVIDIA's nccl.h. A mismatch fails to compile, or is printed.
#include <nccl.h>

#include <cstdio>
#include <type_traits>

#include "../api.h"

static_assert(NC_SUCCESS == +ncclSuccess && NC_IN_PROGRESS == +ncclInProgress);
static_assert(NC_UINT8 == +ncclUint8 && NC_FLOAT32 == +ncclFloat32 && NC_BFLOAT16 == +ncclBfloat16 && NC_SUM == +ncclSum);
static_assert(NC_CONFIG_VERSION == NCCL_VERSION(2, 28, 0));
static_assert(sizeof(nc_id) == sizeof(ncclUniqueId) && alignof(nc_id) == alignof(ncclUniqueId));

// Ours<T> is how api.h spells NCCL's type T.
template <class T> struct Spelling { using type = T; };
template <class T> using Ours = typename Spelling<T>::type;
template <class T> struct Enum {
  static_assert(sizeof(T) == sizeof(int));
  using type = int;
};
template <> struct Spelling<ncclResult_t> : Enum<ncclResult_t> {};
template <> struct Spelling<ncclDataType_t> : Enum<ncclDataType_t> {};
template <> struct Spelling<ncclRedOp_t> : Enum<ncclRedOp_t> {};
template <> struct Spelling<ncclComm_t> { using type = void *; };
template <> struct Spelling<cudaStream_t> { using type = void *; };
template <> struct Spelling<ncclUniqueId> { using type = nc_id; };
template <> struct Spelling<ncclConfig_t> { using type = nc_config; };
template <class T> struct Spelling<T *> { using type = Ours<T> *; };
template <class R, class... A> struct Spelling<R(A...)> { using type = Ours<R>(Ours<A>...); };

template <class... T> constexpr size_t count(T...) { return sizeof...(T); }
#define CALL(f) [] { static_assert(std::is_same_v<decltype(nc_api::f), Ours<decltype(&f)>>, #f); }

int main() {
  auto calls = count(CALL(ncclGetVersion), CALL(ncclGetUniqueId), CALL(ncclCommInitRankConfig), CALL(ncclCommGetAsyncError),
                     CALL(ncclCommAbort), CALL(ncclGetErrorString), CALL(ncclGetLastError), CALL(ncclAllReduce),
                     CALL(ncclBroadcast), CALL(ncclAllGather), CALL(ncclGroupStart), CALL(ncclGroupEnd), CALL(ncclSend), CALL(ncclRecv));
  if (calls != sizeof(nc_api) / sizeof(void *)) std::puts("a call of nc_api is not checked");

  const nc_config ours = nc_nonblocking();
  ncclConfig_t theirs = NCCL_CONFIG_INITIALIZER;
  theirs.size = sizeof ours, theirs.version = NC_CONFIG_VERSION, theirs.blocking = 0;
#define FIELD(f)                                                                \
  static_assert(offsetof(nc_config, f) == offsetof(ncclConfig_t, f), #f);       \
  static_assert(std::is_same_v<decltype(ours.f), decltype(theirs.f)>, #f);      \
  if (ours.f != theirs.f) std::puts(#f " starts with a different value");
  FIELD(size) FIELD(magic) FIELD(version) FIELD(blocking) FIELD(cgaClusterSize) FIELD(minCTAs) FIELD(maxCTAs)
  FIELD(netName) FIELD(splitShare) FIELD(trafficClass) FIELD(commName) FIELD(collnetEnable) FIELD(CTAPolicy)
  FIELD(shrinkShare) FIELD(nvlsCTAs) FIELD(nChannelsPerNetPeer) FIELD(nvlinkCentricSched)
  // NCCL would read padding at the end as its next field.
  static_assert(sizeof(nc_config) == offsetof(nc_config, nvlinkCentricSched) + sizeof(int));
}
