//go:build cuda

package driver

/*
#cgo LDFLAGS: -L${SRCDIR}/link -ldl
#include <cuda.h>

int lockstep_load_driver(char *why, size_t size);
*/
import "C"

import (
	"errors"
	"fmt"
	"sync"
)

// oldest is the first driver Version with all the calls in calls.h.
const oldest = 12000

// ErrMissing is in Load's error when the host has no driver library.
var ErrMissing = errors.New("the NVIDIA driver's library is missing")

// Load opens libcuda.so.1 and initialises it, which creates no context. Only the
// first call does any work, and all return its result. The driver reads
// CUDA_VISIBLE_DEVICES at this point.
func Load() error { return load() }

var load = sync.OnceValue(func() error {
	var why [512]C.char
	code := C.lockstep_load_driver(&why[0], C.size_t(len(why)))
	if code < 0 {
		return fmt.Errorf("%w (%s); install the driver, or start the container with its GPUs (docker run --gpus all)",
			ErrMissing, C.GoString(&why[0]))
	}
	if err := check("cuInit", C.CUresult(code)); err != nil {
		return fmt.Errorf("start the NVIDIA driver: %w; %s", err, remedy(C.CUresult(code)))
	}
	if v := Version(); v < oldest {
		return fmt.Errorf("the NVIDIA driver supports CUDA %s, and Lockstep needs %s; upgrade the driver",
			FormatVersion(v), FormatVersion(oldest))
	}
	return nil
})

func remedy(code C.CUresult) string {
	switch code {
	case C.CUDA_ERROR_NO_DEVICE, C.CUDA_ERROR_INVALID_DEVICE:
		return "check CUDA_VISIBLE_DEVICES, and that this job was given a GPU"
	case C.CUDA_ERROR_STUB_LIBRARY:
		return "take the toolkit's stubs folder out of LD_LIBRARY_PATH"
	case C.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, C.CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE:
		return "libcuda.so.1 does not match the kernel module: reboot after a driver upgrade, or take a compat folder out of LD_LIBRARY_PATH"
	case C.CUDA_ERROR_SYSTEM_NOT_READY:
		return "check that nvidia-fabricmanager is running"
	}
	return "check that nvidia-smi works here"
}

// Version is the newest CUDA that the driver supports, as 1000*major + 10*minor. It is 0 before Load.
func Version() int {
	var v C.int
	if C.cuDriverGetVersion(&v) != C.CUDA_SUCCESS {
		return 0
	}
	return int(v)
}

// FormatVersion writes a Version as MAJOR.MINOR.
func FormatVersion(v int) string { return fmt.Sprintf("%d.%d", v/1000, v%1000/10) }
