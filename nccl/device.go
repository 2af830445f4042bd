package nccl

import (
	"unsafe"

	"lockstep/device"
)

// Device is the GPU on whose stream a Group orders its collectives. Its context
// is current on the thread of the goroutine that drives both.
type Device interface {
	device.Device

	// Stream is the CUstream on which the ops run.
	Stream() unsafe.Pointer
	// Pointer is the device address of a view's first element.
	Pointer(t device.Tensor) uintptr
	// Copy copies between views of one type and extent, at any stride. It is
	// ordered with the ops, and may be captured.
	Copy(dst, src device.Tensor)
	// Watch has Wait call check while it polls, and fail with its error. Wait
	// never blocks in the driver. nil ends the watch.
	Watch(check func() error)
	// Reached is the last fence that the device is known to have passed. It may be called from check.
	Reached() device.Fence
	// TryGraph records work, and launches the recording if agree says that every rank could. Otherwise it
	// returns why, and records nothing again. A device that records nothing anyway calls neither.
	TryGraph(work func(), agree func(recorded bool) bool) (launched bool, err error)
	// ReleaseGraphs destroys every recorded pass, without waiting. NCCL cannot
	// end a communicator while a graph holds its work.
	ReleaseGraphs()
}
