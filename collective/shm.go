package collective

import (
	"errors"
	"net"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"lockstep/internal/spin"
)

// shm is a Group whose ranks share one memfd. This file holds its life and
// death: a failure is published in the control block, and a rank's death shows
// as the end of its connection to the lead, rank Size-1.
//
// It may be an island of a span. Its errors then count ranks as the span does.
type shm struct {
	rank, size int
	first      int // the span's number for rank 0
	fd         int
	ctl        control
	watch      *Watch
	propose    atomic.Pointer[func(*Error)] // set if the span decides on failures
	firstFailure

	// These belong to the goroutine that makes the calls.
	barriers uint64 // how many this rank has reached
	end      int64  // bytes of the memfd in use
	busy     waiter // for ranks at work
	idle     waiter // for Announce, where a rank may wait for hours

	watchers sync.WaitGroup
	leadGone atomic.Bool

	// mu orders Close against other goroutines' use of ctl.
	mu     sync.Mutex
	closed atomic.Bool
	conns  []*net.UnixConn
	allocs []allocation
}

func (g *shm) Rank() int { return g.rank }

func (g *shm) Size() int { return g.size }

func (g *shm) Hosts() []int { return make([]int, g.size) }

func (g *shm) Watch() *Watch { return g.watch }

func (g *shm) lead() int { return g.size - 1 }

func (g *shm) Abort(cause error) { g.fail(g.rank, orNoCause(cause)) }

// fail blames one of the ranks that share this memory.
func (g *shm) fail(rank int, cause error) { g.blame(&Error{Rank: g.first + rank, Cause: cause}) }

// blame fails the group, unless it has failed already or is closed.
func (g *shm) blame(e *Error) {
	if propose := g.propose.Load(); propose != nil && g.unusable() == nil {
		(*propose)(e)
		return
	}
	g.publish(e)
}

// publish is blame without asking the other islands.
func (g *shm) publish(e *Error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed.Load() {
		return
	}
	if g.ctl.reporter.Load() == 0 {
		// The report is whole before it is claimed, in case this rank dies in between.
		g.ctl.statuses[g.rank].report.store(e)
		if g.ctl.reporter.CompareAndSwap(0, uint32(g.rank)+1) {
			g.set(e)
		}
	}
	g.adopt()
	g.ctl.alert()
}

// adopt takes on the failure that another rank published. The caller holds mu.
func (g *shm) adopt() {
	if r := g.ctl.reporter.Load(); r != 0 && g.get() == nil {
		g.set(g.ctl.statuses[r-1].report.load())
	}
}

func (g *shm) Err() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.closed.Load() {
		g.adopt()
	}
	return g.get()
}

// unusable is why a call cannot go on, or nil. It takes no lock on a sound group.
func (g *shm) unusable() error {
	if !g.closed.Load() && g.ctl.reporter.Load() == 0 {
		return nil
	}
	if err := g.Err(); err != nil {
		return err
	}
	return &Error{Rank: g.first + g.rank, Cause: errClosed}
}

// watchFailure closes Done when another rank fails, even if this one is in no call.
func (g *shm) watchFailure() {
	for {
		seen := g.ctl.events.Load()
		if g.unusable() != nil {
			return
		}
		spin.Sleep(&g.ctl.events, seen)
	}
}

// watchPeer blocks until the connection to a rank ends. Nothing is sent on it
// after the handshake, and the kernel ends it however the process dies.
func (g *shm) watchPeer(conn *net.UnixConn, rank int) {
	_, _ = conn.Read(make([]byte, 1))
	if g.ctl.gates[rank].left.Load() == 0 {
		g.fail(rank, ErrLost)
	}
	if rank == g.lead() {
		g.leadGone.Store(true)
	}
	g.ctl.alert()
}

// leave says that this rank will reach no more barriers. That fails only the
// ranks that wait for it at one.
func (g *shm) leave() {
	g.ctl.gates[g.rank].left.Store(1)
	g.watch.mark(g.watch.rank, hasLeft)
	g.ctl.alert()
}

func (g *shm) Conclude(code int) (int, error) {
	if g.closed.Load() {
		return 0, &Error{Rank: g.rank, Cause: errClosed}
	}
	if g.rank == g.lead() {
		g.ctl.verdict.Store(hasVerdict | uint64(uint32(code)))
	}
	g.leave()
	for {
		seen := g.ctl.events.Load()
		ended := g.leadGone.Load() // before the verdict, which the lead stores before it goes
		if v := g.ctl.verdict.Load(); v != 0 {
			return int(int32(v)), nil
		}
		switch {
		case ended && g.ctl.gates[g.lead()].left.Load() != 0:
			return 0, &Error{Rank: g.lead(), Cause: errLeft}
		case ended:
			return 0, &Error{Rank: g.lead(), Cause: ErrLost}
		case isClosed(g.watch.leadFrozen):
			return 0, g.watch.frozen(g.lead())
		}
		spin.Sleep(&g.ctl.events, seen)
	}
}

func (g *shm) Close() error {
	g.mu.Lock()
	if g.closed.Load() {
		g.mu.Unlock()
		return nil
	}
	g.adopt()
	g.closed.Store(true)
	g.mu.Unlock()

	g.leave()
	g.watch.stop()
	for _, conn := range g.conns {
		_ = conn.Close() // nothing is buffered
	}
	g.watchers.Wait()

	failed := g.get() != nil
	err := errors.Join(release(g.allocs, failed), unix.Close(g.fd))
	if failed {
		// A goroutine may still be on its way out of a wait on the control block.
		return err
	}
	return errors.Join(err, unmap(g.ctl.mem))
}
