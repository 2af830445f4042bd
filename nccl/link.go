//go:build cuda

package nccl

import (
	"fmt"
	"runtime"
	"sync"
	"time"

	"gorgonia.org/cu"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/device/nvidia/driver"
	"lockstep/internal/spin"
)

const (
	// spinFor covers the thread on which NCCL launches each collective of a nonblocking communicator.
	spinFor = 2 * time.Millisecond
	// callFor is the least that a call gets, since it may be loading kernels, however short a pass is.
	callFor = time.Minute
	// connectFor takes its place at start-up. A rank that dies or freezes meanwhile is still named as soon.
	connectFor = 10 * time.Minute
	// lookEvery keeps the watch on the stream out of the cost of a short wait.
	lookEvery = 10 * time.Millisecond
	// abortFor is how long Close gives ncclCommAbort, which has no deadline of its own.
	abortFor = 20 * time.Second
)

// link is a communicator whose calls cannot hang. They return nothing: a
// failure goes to the host group, and after one they do nothing.
type link struct {
	lib    *Library
	host   collective.Host
	watch  *collective.Watch
	d      Device
	stream cu.Stream

	// While connecting, calls get longer, and their errors end with the advice.
	connecting bool
	advice     string

	// mu keeps the abort out of NCCL while another call is in it.
	mu    sync.Mutex
	comm  comm
	ended bool

	closing chan struct{}
	aborted chan error

	// The stream has made progress once it passes marker or, in a long pass, one of the device's fences.
	reached device.Fence
	marker  cu.Event
	marked  bool
	behind  collective.Stopwatch // since then
	looked  time.Time
}

func newLink(lib *Library, d Device, host collective.Host) (*link, error) {
	context, err := cu.CurrentContext()
	if err != nil {
		return nil, driver.Wrap("cuCtxGetCurrent", err)
	}
	marker, err := cu.MakeEvent(cu.DisableTiming)
	if err != nil {
		return nil, driver.Wrap("cuEventCreate", err)
	}
	l := &link{
		lib: lib, host: host, watch: host.Watch(), d: d, stream: driver.StreamAt(d.Stream()), marker: marker,
		closing: make(chan struct{}), aborted: make(chan error, 1),
	}
	go func() { l.aborted <- l.abortAtEnd(context) }()
	return l, nil
}

// abortAtEnd has a thread of its own for two reasons. The device's thread may be
// held in the driver, by a launch queue that is full behind a kernel that waits
// for a dead rank. And the abort may never return.
//
// A sound communicator ends this way too, once it is idle on all ranks:
// ncclCommDestroy can wait for a rank that dies meanwhile.
func (l *link) abortAtEnd(context cu.CUContext) error {
	select {
	case <-l.host.Done():
	case <-l.closing:
	}
	l.mu.Lock()
	c := l.comm
	l.ended = true
	l.mu.Unlock()
	if !c.exists() {
		return nil
	}
	runtime.LockOSThread() // the thread ends with the goroutine, and its context with it
	// This fails once a kernel has faulted, and the abort is needed all the same.
	_ = cu.SetCurrentContext(context)
	if r := c.abort(); r != success && r != inProgress && l.host.Err() == nil {
		return l.lib.explain("ncclCommAbort", r)
	}
	return nil
}

// close needs the device's graphs to have been released.
func (l *link) close() error {
	close(l.closing)
	_ = cu.DestroyEvent(&l.marker) // it fails only on a broken context, which the device reports
	select {
	case err := <-l.aborted:
		return err
	case <-time.After(abortFor):
		return fmt.Errorf("ncclCommAbort did not return within %v; end this process to free its GPU", abortFor)
	}
}

func (l *link) connect(id uniqueID) {
	l.call("ncclCommInitRankConfig", func() (r result) {
		l.comm, r = l.lib.newComm(id, l.host.Rank(), l.host.Size(), driver.StreamPointer(l.stream))
		return r
	})
}

func (l *link) allReduce(p uintptr, count int, t device.DType) {
	l.call("ncclAllReduce", func() result { return l.comm.allReduce(p, count, t) })
}

func (l *link) broadcast(p uintptr, bytes, root int) {
	l.call("ncclBroadcast", func() result { return l.comm.broadcast(p, bytes, root) })
}

func (l *link) allGather(p uintptr, bytes int) {
	l.call("ncclAllGather", func() result { return l.comm.allGather(p, bytes, l.host.Rank()) })
}

func (l *link) exchange(p uintptr, bytes int) {
	l.call("ncclSend and ncclRecv", func() result { return l.comm.exchange(p, bytes, l.host.Rank(), l.host.Size()) })
}

// call returns once the work is on the stream, so that later ops follow it.
func (l *link) call(name string, start func() result) {
	l.watch.Begin()
	limit := max(l.watch.Timeout(), callFor)
	if l.connecting {
		limit = max(limit, connectFor)
	}
	r := l.enter(start)
	for wait := (collective.Stopwatch{}); r == inProgress; r = l.enter(l.state) {
		l.watch.Attend()
		switch waited := wait.Read(limit); {
		case waited < spinFor:
			spin.Yield()
		case waited < limit:
			time.Sleep(200 * time.Microsecond)
		default:
			l.stalled(name, limit)
		}
	}
	if r != success {
		l.fail(l.lib.explain(name, r))
	}
}

// enter makes a call into NCCL, unless the group has failed.
func (l *link) enter(call func() result) result {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ended || l.host.Err() != nil {
		return success
	}
	return call()
}

func (l *link) state() result { return l.comm.state() }

// fail takes the blame for an error only if no rank's death explains it.
func (l *link) fail(err error) {
	l.watch.RollCall()
	l.host.Abort(l.advise(err))
}

func (l *link) advise(err error) error {
	if !l.connecting {
		return err
	}
	return fmt.Errorf("%w; %s", err, l.advice)
}

// whileConnecting runs calls for which NCCL may have to connect the ranks.
func (l *link) whileConnecting(calls func() error) error {
	l.connecting = true
	defer func() { l.connecting = false }()
	return calls()
}

// watchStream fails the group if NCCL has met an error, or the stream has
// stopped. It is called while the device waits, and so never during a capture.
func (l *link) watchStream() {
	l.watch.Attend()
	if time.Since(l.looked) < lookEvery || l.host.Err() != nil {
		return
	}
	l.looked = time.Now()
	if r := l.enter(l.state); r != success && r != inProgress {
		l.fail(l.lib.explain("a collective", r))
		return
	}
	if err := l.advanceMarker(); err != nil {
		l.fail(fmt.Errorf("the GPU failed: %w", err))
		return
	}
	if reached := l.d.Reached(); reached != l.reached {
		l.reached, l.behind = reached, collective.Stopwatch{}
	}
	if limit := l.watch.Timeout(); l.behind.Read(limit) >= limit {
		l.stalled("the GPU's stream", limit)
	}
}

// stalled fails the group once this rank has waited in vain for what.
func (l *link) stalled(what string, waited time.Duration) {
	l.watch.Stalled(l.advise(fmt.Errorf(
		"%w: %s made no progress for %v, with every rank taking part; check the GPUs with nvidia-smi, and their links with NCCL_DEBUG=INFO",
		collective.ErrStalled, what, waited)))
}

// advanceMarker moves the marker to the end of the stream, if the stream has passed it.
func (l *link) advanceMarker() error {
	if l.marked {
		if passed, err := driver.EventDone(l.marker); !passed {
			return err
		}
	}
	l.marked, l.behind = true, collective.Stopwatch{}
	return driver.Wrap("cuEventRecord", l.marker.Record(l.stream))
}
