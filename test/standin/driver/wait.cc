// A stream that waits for a word of memory, with which a test can hold it for as long as it likes.
#include "driver/memory.h"

using namespace standin;

CUresult cuStreamWaitValue32(CUstream handle, CUdeviceptr address, cuuint32_t value, unsigned flags) {
  return api(__func__, [&] {
    CUstream_st& stream = stream_of(handle);
    if (flags != CU_STREAM_WAIT_VALUE_GEQ) die("cuStreamWaitValue32 with flags", "not implemented");
    REQUIRE(address % 4 == 0, CUDA_ERROR_INVALID_VALUE, "the address is not aligned to 4");
    auto* word = reinterpret_cast<cuuint32_t*>(span(address, 4, "the word"));
    submit(stream, {"a wait for a value", [=] { return int32_t(__atomic_load_n(word, __ATOMIC_ACQUIRE) - value) >= 0; }});
  });
}
