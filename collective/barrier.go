package collective

import (
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"lockstep/internal/spin"
)

const (
	// pauseFor covers ranks that arrive together, without a system call.
	pauseFor = 20 * time.Microsecond
	// yieldFor covers the imbalance of a step, since a wake-up from sleep would
	// add tens of microseconds to it.
	yieldFor = 2 * time.Millisecond
	// crowdedYieldFor replaces both when ranks outnumber cores. A yield hands the
	// core to a peer sooner than a futex does, but only sleep lets the kernel
	// move a peer here from another core.
	crowdedYieldFor = 50 * time.Microsecond
	// A yield that lasts slowYield gave a time slice away. That would happen at
	// every barrier, whereas the kernel lets a sleeper back in at once.
	slowYield = time.Millisecond
	// After a wait of longWait the next is likely to be long too.
	longWait = 10 * time.Millisecond
)

// waiter decides how long a rank stays awake at a barrier.
type waiter struct {
	pause, yield time.Duration // how long into a wait each may last
	gosched      bool          // the goroutine waited for may need this one's P
	state        uint32        // what the Watch is told during a sleep

	noYieldUntil time.Duration
	wasLong      bool
}

func now() time.Duration { return spin.Now() }

// barrier returns nil once every rank has reached it, even if one fails just
// afterwards. What a rank wrote before it, all may read after it.
func (g *shm) barrier(w *waiter) error {
	if err := g.unusable(); err != nil {
		return err
	}
	g.barriers++
	g.ctl.gates[g.rank].arrived.Store(g.barriers)
	if g.complete() {
		// The last rank to arrive always gets here. A sleeper counts itself before
		// its last look, so it is either counted or sees this arrival.
		if g.ctl.sleepers.Load() != 0 {
			ring(&g.ctl.bell)
		}
		return nil
	}
	if w.pause > 0 && g.poll() {
		return nil
	}

	start, beats := now(), g.watch.beats.Load()
	g.ctl.statuses[g.rank].since.Store(int64(start))
	var err error
	if !g.stayAwake(w, start) {
		g.watch.state.Store(w.state)
		err = g.sleep()
		g.watch.state.Store(outside)
	}
	end := now()
	w.wasLong = end-start > longWait
	if end-start > slowYield {
		end = g.released(start, end)
	}
	g.watch.countWait(end-start, beats)
	return err
}

// released is the latest time at which a barrier can have completed. If another rank is already
// waiting at the next, this one has been late since then, as when it is stopped or starved in its wait.
func (g *shm) released(start, end time.Duration) time.Duration {
	for r := range g.ctl.statuses {
		if g.ctl.gates[r].arrived.Load() > g.barriers {
			if since := time.Duration(g.ctl.statuses[r].since.Load()); since > start {
				end = min(end, since)
			}
		}
	}
	return end
}

func (g *shm) complete() bool { return g.ctl.missing(g.barriers) < 0 }

// poll watches the barrier for about a microsecond.
func (g *shm) poll() bool {
	for range 32 {
		spin.Pause()
		if g.complete() {
			return true
		}
	}
	return false
}

// stayAwake reports whether the barrier completed before it was time to sleep.
func (g *shm) stayAwake(w *waiter, start time.Duration) bool {
	t := start
	for ; t-start < w.pause; t = now() {
		if g.poll() {
			return true
		}
	}
	return w.offerUntil(g.complete, start, t)
}

// offerUntil yields, from time t of a wait, and reports whether done came true before it was time to sleep.
func (w *waiter) offerUntil(done func() bool, start, t time.Duration) bool {
	for !w.wasLong && t >= w.noYieldUntil && t-start < w.yield {
		before := t
		w.offerCore()
		t = now()
		if t-before > slowYield && !w.gosched {
			w.noYieldUntil = t + min(16*(t-before), 100*time.Millisecond)
		}
		if done() {
			return true
		}
	}
	return false
}

// sleep ends when the barrier is complete, or never can be.
func (g *shm) sleep() error {
	g.ctl.sleepers.Add(1)
	defer g.ctl.sleepers.Add(-1)
	for {
		seen := g.ctl.bell.Load()
		if r := g.ctl.deserter(g.barriers); r >= 0 {
			g.fail(r, errLeft)
		}
		err := g.unusable()
		if g.complete() {
			return nil
		}
		if err != nil {
			return err
		}
		spin.Sleep(&g.ctl.bell, seen)
	}
}

func (w *waiter) offerCore() {
	if w.gosched {
		runtime.Gosched()
		return
	}
	spin.Yield()
}

// newWaiter suits the ranks with these statuses, which have all joined. A positive limit
// caps the cores that they count on.
func newWaiter(statuses []rankStatus, limit int) waiter {
	// Launchers may bind each rank to cores of its own, so count the union.
	var union unix.CPUSet
	inProcess := 0
	for r := range statuses {
		for i, bits := range statuses[r].cores {
			union[i] |= bits
		}
		if statuses[r].pid.Load() == int64(os.Getpid()) {
			inProcess++
		}
	}
	cores := union.Count()
	if limit > 0 {
		cores = min(cores, limit)
	}
	w := waiter{pause: pauseFor, yield: yieldFor, gosched: inProcess > 1, state: needing}
	if len(statuses) > cores {
		w.pause, w.yield = 0, crowdedYieldFor
	}
	return w
}
