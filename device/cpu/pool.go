package cpu

import (
	"runtime"
	"sync/atomic"

	"lockstep/device/internal/intmath"
	"lockstep/internal/spin"
)

// op is work in numbered, independent tasks.
type op interface {
	run(w *worker, task int)
}

// spins is how often a thread with nothing to do polls before it sleeps: about a millisecond.
const spins = 30_000

// pool runs an op's tasks on several threads, of which the caller's is the first.
//
// Each thread starts on its own run of consecutive tasks, which lets it
// prefetch, and then steals from the ends of the others'. An op ends when its
// tasks are done, not when all threads have seen it, so a thread that is asleep
// or has lost its core holds nobody up.
type pool struct {
	workers []*worker
	spins   int
	op      op // written only while no task is left

	_      [64]byte
	left   atomic.Int64 // tasks not yet done
	_      [64]byte
	round  atomic.Uint64
	closed atomic.Bool
}

// worker is one thread's state.
type worker struct {
	*kernels
	scratch    []float32
	totals     *[group * panelCols]float32 // for a scaledFunc; this size of allocation starts at a cache line
	pieces     []*byte                     // empty, with room for attention's list
	rowStarts  [columnsAtOnce]*byte
	tail       [2 * group]float32 // for formula
	warmer     warmer
	turn       turn
	gathered   gathered
	packer     packer
	candidates []candidate

	_      [64]byte
	tasks  atomic.Uint64 // unclaimed: the first in the low half, one past the last in the high half
	_      [64]byte
	asleep atomic.Bool
	wake   chan struct{}
}

// In a crowded pool there are more threads than cores, so a waiting one hardly spins.
func newPool(threads int, crowded bool, k *kernels) *pool {
	p := &pool{spins: spins}
	if crowded {
		p.spins = 50
	}
	for range threads {
		p.workers = append(p.workers, &worker{kernels: k, totals: new([group * panelCols]float32), wake: make(chan struct{}, 1), turn: turn{kept: threads < runtime.GOMAXPROCS(0)}})
	}
	for i := 1; i < threads; i++ {
		go p.serve(i)
	}
	return p
}

// run returns once all n tasks of o are done.
func (p *pool) run(o op, n int) {
	if n <= 1 || len(p.workers) == 1 {
		for task := range n {
			o.run(p.workers[0], task)
			p.workers[0].turn.renew()
		}
		return
	}
	p.op = o
	p.left.Store(int64(n))
	for i, w := range p.workers {
		first, end := p.share(i, n)
		w.tasks.Store(uint64(end)<<32 | uint64(first))
	}
	p.announce()
	p.work(0)
	for i := 0; p.left.Load() > 0; i++ {
		if i < p.spins {
			spin.Pause()
		} else {
			runtime.Gosched()
			spin.Yield()
		}
	}
}

// share is the range of n tasks on which a thread starts.
func (p *pool) share(thread, n int) (first, end int) {
	return intmath.CeilDiv(thread*n, len(p.workers)), intmath.CeilDiv((thread+1)*n, len(p.workers))
}

func (p *pool) announce() {
	p.round.Add(1)
	for _, w := range p.workers[1:] {
		if w.asleep.Load() && w.asleep.Swap(false) {
			w.wake <- struct{}{}
		}
	}
}

func (p *pool) serve(self int) {
	w := p.workers[self]
	var seen uint64
	for !p.closed.Load() {
		for i := 0; i < p.spins && p.round.Load() == seen; i++ {
			spin.Pause()
		}
		if p.round.Load() == seen {
			w.asleep.Store(true)
			// Whoever clears the flag decides whether a wake-up is sent.
			if p.round.Load() == seen || !w.asleep.Swap(false) {
				<-w.wake
			}
		}
		seen = p.round.Load()
		p.work(self)
	}
}

// work runs tasks until none is unclaimed. A claimed task keeps the op from
// ending, which makes it safe to read p.op.
func (p *pool) work(self int) {
	w, done := p.workers[self], int64(0)
	for i := range p.workers {
		owner := p.workers[(self+i)%len(p.workers)]
		for {
			task, ok := owner.claim(i == 0)
			if !ok {
				break
			}
			p.op.run(w, task)
			w.turn.renew()
			done++
		}
	}
	if done > 0 {
		p.left.Add(-done)
	}
}

// claim takes the worker's first or last task.
func (w *worker) claim(fromFront bool) (int, bool) {
	for {
		tasks := w.tasks.Load()
		first, end := int(uint32(tasks)), int(tasks>>32)
		switch {
		case first >= end:
			return 0, false
		case fromFront && w.tasks.CompareAndSwap(tasks, tasks+1):
			return first, true
		case !fromFront && w.tasks.CompareAndSwap(tasks, tasks-1<<32):
			return end - 1, true
		}
	}
}

func (p *pool) close() {
	p.closed.Store(true)
	p.announce()
}

// floats returns the thread's scratch memory, with arbitrary contents.
func (w *worker) floats(n int) []float32 {
	if n > len(w.scratch) {
		// At this size Go aligns an allocation to a page, and so to a cache line.
		w.scratch = make([]float32, max(n+n/2, 16<<10))
	}
	return w.scratch[:n]
}
