// Package shell is what the runners of a model have in common: the opened model,
// two passes in flight on a device, and the statistics that other goroutines read.
//
// A runner embeds these types, and adds how it reads a request, plans a pass and
// answers. Only the device or the group can make a call here fail.
package shell

import (
	"cmp"
	"sync"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/runner/schedule"
)

// Stats is a runner's work so far, and its present load.
type Stats = schedule.Stats

// Runner holds the passes of one rank, each described by a P. A tick enqueues the next pass before it
// waits for the one before, so that a device never idles while the host plans: Turn, Launch, then Await.
type Runner[P any] struct {
	Device device.Device
	Group  collective.Group
	// Newer and Older are the two passes that may be in flight.
	Newer, Older Flight[P]

	mu    sync.Mutex
	stats Stats
}

// Flight is a pass on its way through the device.
type Flight[P any] struct {
	Pass P
	// Output receives the pass's result. It is nil on a rank that does not read it.
	Output []byte

	launched bool
	fence    device.Fence
}

// AllocOutputs has this rank read the results of its passes, which take at most that many bytes.
func (r *Runner[P]) AllocOutputs(bytes int) {
	r.Newer.Output = make([]byte, bytes)
	r.Older.Output = make([]byte, bytes)
}

// InFlight reports, between ticks, whether a pass is yet to be awaited.
func (r *Runner[P]) InFlight() bool { return r.Newer.launched }

// Turn makes the newer pass the older, which must have been awaited, and so frees Newer for the next.
func (r *Runner[P]) Turn() { r.Newer, r.Older = r.Older, r.Newer }

// Launch marks Newer as in flight. Its ops have been enqueued, and leave their result in that tensor.
func (r *Runner[P]) Launch(result device.Tensor) {
	if r.Newer.Output != nil {
		r.Device.Read(r.Newer.Output, result)
	}
	r.Newer.fence = r.Device.Fence()
	r.Newer.launched = true
}

// Await waits for f if it is in flight, and reports whether it now has an Output to use.
func (r *Runner[P]) Await(f *Flight[P]) (arrived bool, err error) {
	if !f.launched {
		return false, r.Group.Err()
	}
	// After a failure of either, the output may be anything.
	if err := cmp.Or(r.Device.Wait(f.fence), r.Group.Err()); err != nil {
		return false, err
	}
	f.launched = false
	return true, nil
}

// Stats may be called from any goroutine.
func (r *Runner[P]) Stats() Stats {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.stats
}

// SetStats sets what Stats returns.
func (r *Runner[P]) SetStats(s Stats) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stats = s
}

// OpensConcurrently implements runner.ConcurrentOpener.
func (*Runner[P]) OpensConcurrently() {}
