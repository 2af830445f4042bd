//go:build cuda

package driver

/*
#include <cuda.h>
#include <stdbool.h>

#cgo noescape launch
#cgo nocallback launch

enum { MAX_ARGS = 64 };

static CUresult launch(uintptr_t f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                       unsigned shared, bool overlap, uintptr_t stream, char *args, const uintptr_t *offsets, int n) {
	void *params[MAX_ARGS];
	for (int i = 0; i < n; i++) params[i] = args + offsets[i];
	CUlaunchAttribute early = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, .value.programmaticStreamSerializationAllowed = 1};
	CUlaunchConfig config = {gx, gy, gz, bx, by, bz, shared, (CUstream)stream, &early, overlap};
	return cuLaunchKernelEx(&config, (CUfunction)f, params, NULL);
}

static CUresult allow_shared(uintptr_t f, int bytes) {
	return cuFuncSetAttribute((CUfunction)f, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes);
}

static CUresult query_stream(uintptr_t stream) { return cuStreamQuery((CUstream)stream); }
static CUresult query_event(uintptr_t event) { return cuEventQuery((CUevent)event); }
*/
import "C"

import (
	"unsafe"

	"gorgonia.org/cu"
)

// handle is the driver's pointer, the only field of each of these types. It
// goes to C as an integer, which cgo neither checks nor moves to the heap.
func handle[T cu.Stream | cu.Event | cu.Function](h T) C.uintptr_t {
	return *(*C.uintptr_t)(unsafe.Pointer(&h))
}

// StreamPointer is s as the cudaStream_t that cuBLAS and NCCL take.
func StreamPointer(s cu.Stream) unsafe.Pointer { return unsafe.Pointer(s.C()) }

// StreamAt is the inverse of StreamPointer.
func StreamAt(p unsafe.Pointer) cu.Stream { return *(*cu.Stream)(unsafe.Pointer(&p)) }

// Dim is the extent of a grid or a block. A Y or Z of zero means 1.
type Dim struct{ X, Y, Z int }

// Launch enqueues a kernel. Each of its parameters, 64 at most, is read from args
// at one of offsets, during the call. args holds no Go pointer.
// With overlap it may start before the kernel ahead of it has ended, and must wait for that one itself.
func Launch(f cu.Function, grid, block Dim, sharedBytes int, overlap bool, s cu.Stream, args unsafe.Pointer, offsets []uintptr) error {
	if len(offsets) > C.MAX_ARGS {
		panic("driver: too many kernel arguments")
	}
	return check("cuLaunchKernelEx", C.launch(handle(f),
		C.uint(grid.X), C.uint(max(grid.Y, 1)), C.uint(max(grid.Z, 1)),
		C.uint(block.X), C.uint(max(block.Y, 1)), C.uint(max(block.Z, 1)),
		C.uint(sharedBytes), C.bool(overlap), handle(s),
		(*C.char)(args), (*C.uintptr_t)(unsafe.Pointer(unsafe.SliceData(offsets))), C.int(len(offsets))))
}

// AllowSharedMemory lets f be launched with so much dynamic shared memory. Without it the limit is 48 KiB.
func AllowSharedMemory(f cu.Function, bytes int) error {
	return check("cuFuncSetAttribute", C.allow_shared(handle(f), C.int(bytes)))
}

// StreamDone reports, without waiting, whether all work on s is done. It must not be called during a capture.
func StreamDone(s cu.Stream) (bool, error) { return done("cuStreamQuery", C.query_stream(handle(s))) }

// EventDone reports, without waiting, whether the work before e's last record is done.
func EventDone(e cu.Event) (bool, error) { return done("cuEventQuery", C.query_event(handle(e))) }

func done(call string, code C.CUresult) (bool, error) {
	if code == C.CUDA_ERROR_NOT_READY {
		return false, nil
	}
	return code == C.CUDA_SUCCESS, check(call, code)
}
