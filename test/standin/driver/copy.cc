// Copies and fills, timed as "API synchronization behavior" in the driver's manual allows:
//
//   pageable to device   the source is read during the call; the device is written later
//   device to pageable   done when the call returns, as is host to host
//   pinned, either way   touched only when the stream gets there; a call without Async waits for that
//   device to device     never waited for; nor is a fill of device memory
#include <algorithm>
#include <climits>
#include <cstring>

#include "driver/memory.h"

namespace standin {
namespace {

enum Side { kHost, kDevice, kEither };
enum Timing { kSync, kAsync };

struct End {
  Side side;
  uintptr_t address;
  size_t pitch = 0;
};

End host(const void* pointer) { return {kHost, reinterpret_cast<uintptr_t>(pointer)}; }
End device(CUdeviceptr pointer) { return {kDevice, pointer}; }

struct Place {
  char* bytes;
  bool on_device, pageable;
};

Place locate(End end, size_t width, size_t rows, const char* what) {
  bool on_device = is_device_address(reinterpret_cast<void*>(end.address));
  REQUIRE(end.address, CUDA_ERROR_INVALID_VALUE, "%s is null", what);
  REQUIRE(end.side != kHost || !on_device, CUDA_ERROR_INVALID_VALUE, "%s is not host memory", what);
  REQUIRE(rows == 1 || (end.pitch >= width && end.pitch <= INT_MAX), CUDA_ERROR_INVALID_VALUE,
          "%s has a pitch of %zu for rows of %zu bytes", what, end.pitch, width);
  if (end.side != kDevice && !on_device && !allocation_at(end.address)) {
    return {reinterpret_cast<char*>(end.address), false, true};
  }
  return {span(end.address, (rows - 1) * end.pitch + width, what), on_device, false};
}

void copy_rows(char* to, size_t to_pitch, const char* from, size_t from_pitch, size_t width, size_t rows) {
  for (size_t r = 0; r < rows; r++) memcpy(to + r * to_pitch, from + r * from_pitch, width);
}

void copy(Lock& lock, End dst, End src, size_t width, size_t rows, CUstream handle, Timing timing) {
  CUstream_st& stream = stream_of(handle);
  if (!width || !rows) return;
  Place to = locate(dst, width, rows, "the destination"), from = locate(src, width, rows, "the source");
  REQUIRE(rows > 1 || to.bytes + width <= from.bytes || from.bytes + width <= to.bytes, CUDA_ERROR_INVALID_VALUE,
          "the source and the destination overlap");
  bool on_host = !to.on_device && !from.on_device;
  if (stream.capture && (to.pageable || from.pageable || on_host)) {
    invalidate(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a copy of pageable memory, or within the host, may synchronize");
  }
  if (timing == kSync) forbid_unsafe_call();
  std::shared_ptr<char[]> staged;
  if (from.pageable) {
    if (timing == kSync) await(lock, stream.end());
    staged.reset(new char[width * rows]);
    copy_rows(staged.get(), width, from.bytes, src.pitch, width, rows);
    src.pitch = width;
  }
  auto step = [=] {
    copy_rows(to.bytes, dst.pitch, staged ? staged.get() : from.bytes, src.pitch, width, rows);
    return true;
  };
  submit(stream, {"a copy", step});
  bool host_waits = !to.on_device || (!from.on_device && !from.pageable);
  if (to.pageable || on_host || (timing == kSync && host_waits)) await(lock, stream.end());
}

CUresult copy(const char* name, End dst, End src, size_t bytes, CUstream stream, Timing timing) {
  return api(name, [&](Lock& lock) { copy(lock, dst, src, bytes, 1, stream, timing); });
}

End corner(CUmemorytype type, const void* on_host, CUdeviceptr on_device, size_t x, size_t y, size_t pitch) {
  REQUIRE(type == CU_MEMORYTYPE_HOST || type == CU_MEMORYTYPE_DEVICE || type == CU_MEMORYTYPE_UNIFIED,
          CUDA_ERROR_INVALID_VALUE, "memory type %d", type);
  End end = type == CU_MEMORYTYPE_HOST ? host(on_host) : device(on_device);
  return {type == CU_MEMORYTYPE_UNIFIED ? kEither : end.side, end.address + y * pitch + x, pitch};
}

CUresult copy_2d(const char* name, const CUDA_MEMCPY2D* plan, CUstream stream, Timing timing) {
  return api(name, [&](Lock& lock) {
    const CUDA_MEMCPY2D& p = out(plan);
    copy(lock, corner(p.dstMemoryType, p.dstHost, p.dstDevice, p.dstXInBytes, p.dstY, p.dstPitch),
         corner(p.srcMemoryType, p.srcHost, p.srcDevice, p.srcXInBytes, p.srcY, p.srcPitch), p.WidthInBytes, p.Height,
         stream, timing);
  });
}

template <class T>
CUresult fill(const char* name, CUdeviceptr dst, T value, size_t count, CUstream handle, Timing timing) {
  return api(name, [&](Lock& lock) {
    CUstream_st& stream = stream_of(handle);
    if (!count) return;
    REQUIRE(dst % sizeof(T) == 0, CUDA_ERROR_INVALID_VALUE, "the destination is not aligned to %zu", sizeof(T));
    Place to = locate(device(dst), count * sizeof(T), 1, "the destination");
    auto step = [=] {
      if (value == 0 && to.on_device) {
        zero(to.bytes, count * sizeof(T));
      } else {
        std::fill_n(reinterpret_cast<T*>(to.bytes), count, value);
      }
      return true;
    };
    submit(stream, {"a fill", step});
    if (timing == kSync && !to.on_device) await(lock, stream.end());
  });
}

}  // namespace
}  // namespace standin

using namespace standin;

CUresult cuMemcpy(CUdeviceptr dst, CUdeviceptr src, size_t n) {
  return copy(__func__, {kEither, dst}, {kEither, src}, n, nullptr, kSync);
}
CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t n, CUstream stream) {
  return copy(__func__, {kEither, dst}, {kEither, src}, n, stream, kAsync);
}
CUresult cuMemcpyHtoD(CUdeviceptr dst, const void* src, size_t n) {
  return copy(__func__, device(dst), host(src), n, nullptr, kSync);
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr dst, const void* src, size_t n, CUstream stream) {
  return copy(__func__, device(dst), host(src), n, stream, kAsync);
}
CUresult cuMemcpyDtoH(void* dst, CUdeviceptr src, size_t n) {
  return copy(__func__, host(dst), device(src), n, nullptr, kSync);
}
CUresult cuMemcpyDtoHAsync(void* dst, CUdeviceptr src, size_t n, CUstream stream) {
  return copy(__func__, host(dst), device(src), n, stream, kAsync);
}
CUresult cuMemcpyDtoD(CUdeviceptr dst, CUdeviceptr src, size_t n) {
  return copy(__func__, device(dst), device(src), n, nullptr, kSync);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr dst, CUdeviceptr src, size_t n, CUstream stream) {
  return copy(__func__, device(dst), device(src), n, stream, kAsync);
}
CUresult cuMemcpyPeerAsync(CUdeviceptr dst, CUcontext, CUdeviceptr src, CUcontext, size_t n, CUstream stream) {
  return copy(__func__, device(dst), device(src), n, stream, kAsync);
}
CUresult cuMemcpy2D(const CUDA_MEMCPY2D* plan) { return copy_2d(__func__, plan, nullptr, kSync); }
CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* plan, CUstream stream) { return copy_2d(__func__, plan, stream, kAsync); }

CUresult cuMemsetD8(CUdeviceptr dst, unsigned char x, size_t n) { return fill(__func__, dst, x, n, nullptr, kSync); }
CUresult cuMemsetD16(CUdeviceptr dst, unsigned short x, size_t n) { return fill(__func__, dst, x, n, nullptr, kSync); }
CUresult cuMemsetD32(CUdeviceptr dst, unsigned x, size_t n) { return fill(__func__, dst, x, n, nullptr, kSync); }
CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char x, size_t n, CUstream stream) {
  return fill(__func__, dst, x, n, stream, kAsync);
}
CUresult cuMemsetD16Async(CUdeviceptr dst, unsigned short x, size_t n, CUstream stream) {
  return fill(__func__, dst, x, n, stream, kAsync);
}
CUresult cuMemsetD32Async(CUdeviceptr dst, unsigned x, size_t n, CUstream stream) {
  return fill(__func__, dst, x, n, stream, kAsync);
}
