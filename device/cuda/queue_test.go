//go:build cuda

package cuda

import (
	"errors"
	"runtime"
	"sync/atomic"
	"testing"
	"unsafe"

	"gorgonia.org/cu"

	"lockstep/device"
	"lockstep/device/nvidia/driver"
)

// stall holds the stream until the test ends, as a collective with a dead peer
// would. The watcher notices only after the wait has begun to nap.
func stall(t *testing.T, d *Device) {
	runtime.LockOSThread() // the cleanup needs the context, even after Close
	pinned, err := driver.AllocPinned(4)
	noError(t, err)
	flag := &device.View[uint32](pinned)[0]
	*flag = 0
	noError(t, d.stream.WaitOnValue32(cu.DevicePtr(uintptr(unsafe.Pointer(flag))), 1, 0))
	t.Cleanup(func() {
		defer runtime.UnlockOSThread()
		atomic.StoreUint32(flag, 1)
		noError(t, d.stream.Synchronize())
		noError(t, driver.FreePinned(pinned))
	})

	polls := 0
	d.Watch(func() error {
		if polls++; polls < spinPolls+10 {
			return nil
		}
		return errPeer
	})
}

func TestWatchEndsWait(t *testing.T) {
	d := open(t, Options{})
	stall(t, d)
	for range 2 {
		if err := device.Sync(d); !errors.Is(err, errPeer) {
			t.Fatalf("got %v, want %v", err, errPeer)
		}
	}
}

func TestOpsStopBeforeTheyFillTheDriversQueue(t *testing.T) {
	d := open(t, Options{})
	c := newCopier(t, d)
	stall(t, d)
	for range 512 {
		c.ops(1, 1)
	}
	if !errors.Is(d.err, errPeer) {
		t.Fatalf("got %v, want %v", d.err, errPeer)
	}
}

func TestCloseLeavesAStuckStream(t *testing.T) {
	d := open(t, Options{})
	stall(t, d)
	if err := d.Close(); !errors.Is(err, errPeer) {
		t.Fatalf("got %v, want %v", err, errPeer)
	}
}
