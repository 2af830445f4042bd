//go:build cuda

package driver

/*
#include <cuda.h>

static CUresult copy_2d(CUmemorytype dst_type, uintptr_t dst, size_t dst_pitch,
                        CUmemorytype src_type, uintptr_t src, size_t src_pitch,
                        size_t width, size_t rows, uintptr_t stream) {
	CUDA_MEMCPY2D c = {
		.dstMemoryType = dst_type, .dstPitch = dst_pitch,
		.srcMemoryType = src_type, .srcPitch = src_pitch,
		.WidthInBytes = width, .Height = rows,
	};
	if (dst_type == CU_MEMORYTYPE_HOST) c.dstHost = (void *)dst; else c.dstDevice = dst;
	if (src_type == CU_MEMORYTYPE_HOST) c.srcHost = (void *)src; else c.srcDevice = src;
	return cuMemcpy2DAsync(&c, (CUstream)stream);
}
*/
import "C"

import (
	"unsafe"

	"gorgonia.org/cu"
)

// AllocPinned returns page-locked host memory, not zeroed, that lives until
// FreePinned. Copies to and from any other host memory may block the caller.
func AllocPinned(bytes int) ([]byte, error) {
	var p unsafe.Pointer
	if err := check("cuMemHostAlloc", C.cuMemHostAlloc(&p, C.size_t(max(bytes, 1)), 0)); err != nil {
		return nil, err
	}
	return unsafe.Slice((*byte)(p), max(bytes, 1))[:bytes], nil
}

// FreePinned frees what AllocPinned returned. It may wait for all work on the device.
func FreePinned(b []byte) error {
	return check("cuMemFreeHost", C.cuMemFreeHost(unsafe.Pointer(unsafe.SliceData(b))))
}

// Rows is one side of a Copy2D.
type Rows struct {
	kind    C.CUmemorytype
	address uintptr
	pitch   int
}

// DeviceRows start at p, and are pitch bytes apart.
func DeviceRows(p cu.DevicePtr, pitch int) Rows {
	return Rows{C.CU_MEMORYTYPE_DEVICE, uintptr(p), pitch}
}

// PinnedRows start at b, which is part of memory from AllocPinned, and are pitch bytes apart.
func PinnedRows(b []byte, pitch int) Rows {
	return Rows{C.CU_MEMORYTYPE_HOST, uintptr(unsafe.Pointer(unsafe.SliceData(b))), pitch}
}

// Copy2D enqueues a copy of the first width bytes of so many rows. Between
// device rows the driver may refuse pitches that cuMemAllocPitch would not choose.
func Copy2D(dst, src Rows, width, rows int, s cu.Stream) error {
	if width == 0 || rows == 0 {
		return nil
	}
	return check("cuMemcpy2DAsync", C.copy_2d(
		dst.kind, C.uintptr_t(dst.address), C.size_t(dst.pitch),
		src.kind, C.uintptr_t(src.address), C.size_t(src.pitch),
		C.size_t(width), C.size_t(rows), handle(s)))
}
