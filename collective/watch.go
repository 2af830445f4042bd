package collective

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// A rank's signs are counters that only grow, so the larger of two readings is the newer.
type signs [signCount]uint64

const (
	pulse   = iota // advances while its process runs
	effort         // advances while it computes, waits for storage or waits for the group
	waiting        // advances while it waits for the group
	calls          // how far it has come in the group's calls
	gone           // hasLeft once it will make no more of them, and then hasClosed

	overlayCalls   // the calls that it has begun in overlays
	overlaysLeft   // the overlays in which it will begin no more
	overlaysClosed // and in which it has none in flight
	signCount
)

const (
	hasLeft = 1 + iota
	hasClosed
)

// What the goroutine that makes a rank's calls is doing.
const (
	outside = iota
	idling  // waiting for an announcement, which may take for ever
	needing // waiting for ranks that should be on their way
)

// maxBeat is the time between signs of life, unless the timeout is short.
const maxBeat = 250 * time.Millisecond

// Watch shows the other ranks that this one lives, and fails the group when one
// of them is frozen: its process does not run, or it keeps a rank waiting while
// it neither computes nor waits for storage.
//
// Its methods are for an overlay: a group of the same ranks, such as NCCL's,
// that moves data by other means and cannot tell which rank is at fault. Any
// goroutine may call them.
type Watch struct {
	g             *shm
	rank          int
	timeout, beat time.Duration
	// These suit one host, unless they are replaced before start.
	calls  func() uint64
	ask    func() // fetches the signs of other hosts, without waiting for them
	direct []bool // ranks whose signs reach this one without the lead's help

	waited time.Duration // only the goroutine that makes the rank's calls touches it

	state           atomic.Uint32
	attended, begun atomic.Uint64
	beats           atomic.Int64
	leadFrozen      chan struct{}
	quit            chan struct{}
	running         sync.WaitGroup

	mu      sync.Mutex
	table   []signs
	still   [][waiting + 1]stillness // of each rank's first signs
	need    stillness                // of this rank's calls, while it is needing
	work    workMeter
	stopped bool
}

// newWatch is for a group of size ranks, of which those in g share memory.
func newWatch(g *shm, size int, timeout time.Duration) *Watch {
	w := &Watch{
		g: g, rank: g.first + g.rank, timeout: timeout, beat: max(min(timeout/20, maxBeat), time.Millisecond),
		calls: g.ctl.gates[g.rank].arrived.Load, ask: func() {}, direct: make([]bool, size),
		leadFrozen: make(chan struct{}), quit: make(chan struct{}),
		table: make([]signs, size), still: make([][waiting + 1]stillness, size),
	}
	for r := range g.size {
		w.direct[g.first+r] = true
	}
	return w
}

// Waited is how long this rank has waited for others, or for the network between hosts. Waits
// of under a microsecond are left out, as is time in which its own process did not run.
// Only the goroutine that makes the rank's calls may ask.
func (w *Watch) Waited() time.Duration {
	if w == nil {
		return 0
	}
	return w.waited
}

// countWait adds a wait, at whose start there had been so many beats. If a whole job is suspended, the
// ranks that were waiting would otherwise seem to have been held up by those that were computing.
func (w *Watch) countWait(d time.Duration, beats int64) {
	w.waited += min(d, time.Duration(w.beats.Load()-beats+2)*w.beat)
}

func (w *Watch) lead() int { return len(w.table) - 1 }

// start begins the beat. It goes on after a failure, since Conclude must still learn of a frozen lead.
func (w *Watch) start() {
	w.running.Go(func() {
		leadFroze := sync.OnceFunc(func() { close(w.leadFrozen); w.g.ctl.alert() })
		ticker := time.NewTicker(w.beat)
		defer ticker.Stop()
		for {
			select {
			case <-w.quit:
				return
			case <-ticker.C:
			}
			w.beats.Add(1)
			w.show()
			w.ask()
			e, lead := w.judge()
			if e != nil && w.g.Err() == nil {
				w.g.blame(e)
			}
			if lead {
				leadFroze()
			}
		}
	})
}

// stop ends all use of the shared memory.
func (w *Watch) stop() {
	close(w.quit)
	w.running.Wait()
	w.mark(w.rank, hasClosed)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.stopped = true
}

// show advances this rank's signs by one beat.
func (w *Watch) show() {
	w.mu.Lock()
	defer w.mu.Unlock()
	mine, reached := &w.table[w.rank], w.calls()
	mine[pulse]++
	waits := w.attended.Swap(0) != 0 || w.state.Load() != outside
	if waits {
		mine[waiting]++
	}
	if w.work.busy(w.beat, max(w.timeout/400, 20*time.Millisecond)) || waits || reached != mine[calls] || w.work.onStorage(w.timeout/8) {
		mine[effort]++
	}
	mine[calls] = reached
	w.share()
}

// share trades signs with the ranks on this host. The caller holds mu.
func (w *Watch) share() {
	if w.stopped {
		return
	}
	w.table[w.rank][overlayCalls] = w.begun.Load()
	for r := range w.g.ctl.statuses {
		shown, known := &w.g.ctl.statuses[r].signs, &w.table[w.g.first+r]
		// A reader that sees a later sign also sees the earlier ones as they then were.
		for i := range shown {
			if last := signCount - 1 - i; r == w.g.rank {
				shown[i].Store(known[i])
			} else {
				known[last] = max(known[last], shown[last].Load())
			}
		}
	}
}

// mark records that a rank, this one or one that it has lost touch with, has left or closed.
func (w *Watch) mark(rank int, stage uint64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.table[rank][gone] = max(w.table[rank][gone], stage)
	w.share()
}

// advance adds one to a sign of this rank.
func (w *Watch) advance(sign int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.table[w.rank][sign]++
	w.share()
}

// judge returns the failure that the signs show, if any, and whether the lead's process has stopped running.
func (w *Watch) judge() (e *Error, leadFrozen bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	t, mine := now(), &w.table[w.rank]
	// A stop shows up to two beats late, and is due within the timeout.
	limit := w.timeout - 2*w.beat
	if w.state.Load() != needing {
		w.need = stillness{}
	}
	w.need.observe(mine[calls], t, w.timeout)
	for r := range w.table {
		theirs, still := &w.table[r], &w.still[r]
		for sign := range still {
			still[sign].observe(theirs[sign], t, w.timeout)
		}
		switch silent := still[pulse].waited; {
		case r == w.rank:
		case theirs[overlaysLeft] > mine[overlaysClosed] && theirs[overlayCalls] < mine[overlayCalls]:
			e = &Error{Rank: r, Cause: errLeft}
		case theirs[gone] != 0:
		case silent >= limit && w.direct[r]:
			e, leadFrozen = w.frozen(r), r == w.lead()
		case silent < limit/2 && still[effort].waited >= limit && w.need.waited >= limit && theirs[calls] < mine[calls]:
			e = &Error{Rank: r, Cause: fmt.Errorf(
				"%w: rank %d waited %v for it, while it did no work; send it SIGQUIT to see where it is stuck", ErrFrozen, w.rank, w.timeout)}
		}
	}
	return e, leadFrozen
}

func (w *Watch) frozen(rank int) *Error {
	return &Error{Rank: rank, Cause: fmt.Errorf(
		"%w: it gave no sign of life for %v; see whether it was stopped, or its host is out of memory", ErrFrozen, w.timeout)}
}

// Timeout is the group's Config.StallTimeout.
func (w *Watch) Timeout() time.Duration { return w.timeout }

// Blame is Abort in the name of any rank.
func (w *Watch) Blame(rank int, cause error) { w.g.blame(&Error{Rank: rank, Cause: orNoCause(cause)}) }

// Begin counts a call of the overlay that needs every rank.
func (w *Watch) Begin() { w.begun.Add(1) }

// Attend says that this rank is waiting for the others or for its device, and so
// is not stuck. It holds for a moment, so call it throughout the wait.
func (w *Watch) Attend() { w.attended.Store(1) }

// Stalled fails the group once this rank has waited in the overlay for Timeout.
// It blames the likeliest rank, or this one with cause if all are taking part.
func (w *Watch) Stalled(cause error) { w.g.blame(w.suspect(cause)) }

func (w *Watch) suspect(cause error) *Error {
	w.mu.Lock()
	defer w.mu.Unlock()
	e := &Error{Rank: w.rank, Cause: cause}
	for r := w.lead(); r >= 0; r-- { // the lead first, since its silence hides the others' signs
		switch {
		case r == w.rank:
		case w.table[r][gone] != 0 || w.table[r][overlaysClosed] > w.table[w.rank][overlaysClosed]:
			e = &Error{Rank: r, Cause: errLeft}
		case w.still[r][pulse].waited > w.timeout/2:
			return w.frozen(r)
		case w.still[r][waiting].waited > w.timeout/2:
			e = &Error{Rank: r, Cause: fmt.Errorf(
				"%w: its process runs, but rank %d waited %v for it to take part; send it SIGQUIT to see where it is stuck", ErrFrozen, w.rank, w.timeout)}
		}
	}
	return e
}

// RollCall returns once every rank has shown that it is alive, or the group has
// failed. An error that outlasts it is not the echo of a death.
func (w *Watch) RollCall() {
	w.mu.Lock()
	w.share()
	seen := make([]uint64, len(w.table))
	for r := range seen {
		seen[r] = w.table[r][pulse]
	}
	w.mu.Unlock()
	// A pulse or two may have been on their way from a rank that is dead by now.
	w.await(w.beat/4, 2*w.timeout, func(r int) bool { return w.table[r][pulse] >= seen[r]+3 })
}

// Leave says that this rank will begin no more calls in the overlay. That fails
// the group if another rank has begun more.
func (w *Watch) Leave() { w.advance(overlaysLeft) }

// Drain follows Leave, once this rank has no call of the overlay in flight. It
// waits, for at most Timeout, until that is true of all ranks.
func (w *Watch) Drain() {
	w.advance(overlaysClosed)
	w.await(time.Millisecond, w.timeout, func(r int) bool { return w.table[r][overlaysClosed] >= w.table[w.rank][overlaysClosed] })
}

// await polls until ready, which runs under mu, holds for every rank that can
// still be heard. It also ends with the group, and after limit.
func (w *Watch) await(every, limit time.Duration, ready func(rank int) bool) {
	pending := func(r int) bool {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.share()
		return w.table[r][gone] < hasClosed && (w.direct[r] || w.table[w.lead()][gone] < hasClosed) && !ready(r)
	}
	var wait Stopwatch
	for r := range w.table {
		for w.ask(); pending(r) && w.g.unusable() == nil && wait.Read(limit) < limit; w.ask() {
			w.Attend()
			time.Sleep(every)
		}
	}
}
