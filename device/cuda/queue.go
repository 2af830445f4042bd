//go:build cuda

package cuda

import (
	"fmt"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
	"gorgonia.org/cu"

	"lockstep/device"
	"lockstep/device/nvidia/driver"
	"lockstep/internal/spin"
)

const (
	// The driver blocks a launch, out of Watch's reach, once about a thousand are
	// pending. A fence after every opsPerFence ops, with at most fencesInFlight of
	// them pending, keeps below that and leaves room for NCCL's launches.
	opsPerFence    = 48
	fencesInFlight = 8

	// A wait spins for a short op, and then naps. The next pass is enqueued
	// before the wait for this one, so a nap does not idle the GPU.
	spinPolls = 200
	nap       = 50 * time.Microsecond
	// After a gap of longestPoll between two polls it is the process that is late, and not the GPU.
	longestPoll = 5 * time.Millisecond

	// drainLimit is how long Close gives the stream of a failed device to empty.
	drainLimit = 2 * time.Second
)

// queue is the fences on the stream, and its first failure.
type queue struct {
	events          [fencesInFlight]cu.Event // fence f is events[f%fencesInFlight]
	issued, reached device.Fence
	unfenced        int // ops since the last fence
	waited          time.Duration
	watch           func() error
	err             error
	opened, closed  bool
}

func (d *Device) openQueue() (err error) {
	if d.stream, err = cu.MakeStream(cu.NonBlocking); err != nil {
		return driver.Wrap("cuStreamCreate", err)
	}
	d.atClose("cuStreamDestroy", d.stream.Destroy)
	for i := range d.events {
		event, err := cu.MakeEvent(cu.DisableTiming)
		if err != nil {
			return driver.Wrap("cuEventCreate", err)
		}
		d.events[i] = event
		d.atClose("cuEventDestroy", func() error { return cu.DestroyEvent(&event) })
	}
	d.opened = true
	return nil
}

// Stream is the CUstream on which the ops run.
func (d *Device) Stream() unsafe.Pointer { return driver.StreamPointer(d.stream) }

// Watch has every wait call check between its polls, and fail the device with
// check's error. An op may wait too, when the host is far ahead. check may call
// Reached and ReleaseGraphs, and nothing else of d. nil ends the watch.
func (d *Device) Watch(check func() error) { d.watch = check }

// Reached is the last fence that a wait has seen the GPU pass. Ops make fences of
// their own, so it moves on within a long pass.
func (d *Device) Reached() device.Fence { return d.reached }

// Waited is how long this process has been ready, and waiting for the GPU.
func (d *Device) Waited() time.Duration { return d.waited }

// fail keeps err, which may be nil, if it is the first failure.
func (d *Device) fail(err error) {
	if err != nil && d.err == nil {
		d.err = fmt.Errorf("%s: %w", d.Name(), err)
	}
}

// watched asks the watcher, whose error is not the GPU's and so is kept as it is.
func (d *Device) watched() {
	if d.watch == nil {
		return
	}
	if err := d.watch(); err != nil && d.err == nil {
		d.err = err
	}
}

// enqueued takes the result of a call that put work on the stream.
func (d *Device) enqueued(err error) {
	d.fail(err)
	d.forgetRounded()
	if d.passes.recording || d.lanes.forked {
		return
	}
	if d.unfenced++; d.unfenced >= opsPerFence {
		d.Fence()
	}
}

// Fence implements device.Device.
func (d *Device) Fence() device.Fence {
	d.outsidePass("Fence")
	if d.issued >= fencesInFlight {
		d.await(d.issued + 1 - fencesInFlight)
	}
	d.issued, d.unfenced = d.issued+1, 0
	if d.err == nil {
		d.fail(driver.Wrap("cuEventRecord", d.events[d.issued%fencesInFlight].Record(d.stream)))
	}
	return d.issued
}

// Wait implements device.Device.
func (d *Device) Wait(f device.Fence) error {
	d.outsidePass("Wait")
	d.await(f)
	return d.err
}

// await returns once f is reached and the reads before it are delivered, or the device has failed.
func (d *Device) await(f device.Fence) {
	for polls, last := 0, spin.Now(); d.err == nil && d.reached < f; polls++ {
		done, err := driver.EventDone(d.events[f%fencesInFlight])
		now := spin.Now()
		d.waited, last = d.waited+min(now-last, longestPoll), now
		if done {
			d.reached = f
			d.staging.deliver(f)
			return
		}
		// A dead peer can also fault the stream, and is the better explanation.
		d.watched()
		d.fail(err)
		if polls >= spinPolls {
			pause()
		}
	}
}

// pause sleeps in the kernel, since the runtime's timers may round up to a millisecond.
func pause() {
	length := unix.NsecToTimespec(int64(nap))
	_ = unix.Nanosleep(&length, nil) // a signal only makes the nap shorter
}

// drain waits for the stream, and reports whether nothing runs on it any more.
func (d *Device) drain() (idle bool, err error) {
	if !d.opened {
		return true, nil
	}
	if err = device.Sync(d); err == nil {
		return true, nil
	}
	for start := time.Now(); time.Since(start) < drainLimit; pause() {
		if done, fault := driver.StreamDone(d.stream); done || fault != nil {
			return true, err
		}
	}
	return false, err
}
