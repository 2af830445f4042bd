// The version, and the text of errors.
#include "nccl/comm.h"

namespace {

char last_error[1024];

}  // namespace

void standin::nccl::complain(const std::string& who, const std::string& why) {
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  snprintf(last_error, sizeof last_error, "%s", why.c_str());
  report(who, why);
}

ncclResult_t ncclGetVersion(int* version) {
  if (!version) return ncclInvalidArgument;
  *version = standin::setting("LOCKSTEP_STANDIN_NCCL_VERSION", NCCL_VERSION_CODE);
  return ncclSuccess;
}

const char* ncclGetLastError(ncclComm_t) { return last_error; }

const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclSuccess: return "no error";
    case ncclUnhandledCudaError: return "unhandled cuda error";
    case ncclSystemError: return "unhandled system error";
    case ncclInternalError: return "internal error";
    case ncclInvalidArgument: return "invalid argument";
    case ncclInvalidUsage: return "invalid usage";
    case ncclRemoteError: return "remote process exited or there was a network error";
    case ncclInProgress: return "NCCL operation in progress";
    default: return "unknown result code";
  }
}
