package handler

import (
	"slices"
	"sync/atomic"
	"time"

	"lockstep/runner"
)

// With Options.Adapt, a handler that has proved quick holds more than a batch, since a fetch and its
// commit cost far more than such a subtask. What it holds so is never kept from other workers for long.
const (
	aheadTime = 200 * time.Millisecond // of work that is held
	mostAhead = 1024                   // subtasks
	// mostWait is how long a subtask may be queued before those held ahead are handed back.
	mostWait = time.Second
	// unproven is the time that a subtask is taken to need, at first and after that. Some twenty quick batches outweigh it.
	unproven = 10 * aheadTime
)

// pace is the lead's measure of how quick the subtasks are.
type pace struct {
	each  time.Duration // a moving average
	ahead atomic.Int64  // subtasks to hold beyond a batch; any goroutine reads it
}

func (p *pace) set(each time.Duration) {
	p.each = each
	p.ahead.Store(int64(min(aheadTime/max(each, 1), mostAhead)))
}

func (p *pace) add(took time.Duration, subtasks int) {
	p.set(p.each + (took/time.Duration(subtasks)-p.each)/8)
}

// heldTooLong says whether a subtask that was fetched ahead has waited longer than mostWait, so that
// another replica should have it. Only the lead calls it, since only the lead may read the clock.
func (r *Runner) heldTooLong(now time.Time) bool {
	if !r.o.Adapt || len(r.queue)+len(r.batch) <= r.o.BatchSize {
		return false
	}
	i := slices.IndexFunc(r.queue, func(it *item) bool { return !it.alone })
	return i >= 0 && now.Sub(r.queue[i].since) > mostWait
}

// handBack ends what is held beyond a batch as interrupted, which costs it no attempt, and reports
// whether there was any. All ranks call it together. The suspects of a crash stay, to be run alone.
func (r *Runner) handBack(emit runner.Emit) bool {
	keep := len(r.queue)
	for r.o.Adapt && keep > 0 && keep+len(r.batch) > r.o.BatchSize && !r.queue[keep-1].alone {
		keep--
	}
	if keep == len(r.queue) {
		return false
	}
	r.pace.set(unproven)
	for _, it := range r.queue[keep:] {
		delete(r.admitted, it.key)
		if r.leads() {
			emit(it.key, encodeFailure(runner.Interrupted))
		}
	}
	r.queue = slices.Delete(r.queue, keep, len(r.queue))
	return true
}
