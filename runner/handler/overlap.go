package handler

import (
	"slices"
	"time"

	"lockstep/runner"
)

// overlap is what lets the copies prepare the next batch, and finish the last, while they run one.
//
// There is still one meeting at a time. Its request shows the next items, which stay queued. Rank 0 may end it without
// results, and sends those during the next meeting, which cannot end well before they have come.
// All ranks hold the same, and a restart clears it.
type overlap struct {
	wanted   bool    // by a copy, when it was ready
	mixed    bool    // the copies have had several batches at once, and may still be at work on any item of those
	behind   []*item // the batch whose results rank 0 has put off; nil if none
	finished message // those results, in the round in which they come
}

// OverlapBatches is how many batches keep overlapping copies busy: one for each step, and one that is being fetched.
const OverlapBatches = 4

// MayOverlap reports whether the copies have asked to. It must not run beside Step.
func (r *Runner) MayOverlap() bool { return r.wanted }

// HoldMore adds to Options.Prefetch. It must come before the Runner is used.
func (r *Runner) HoldMore(subtasks int) { r.o.Prefetch += subtasks }

// heed acts on what the copies have said with a batch's done.
func (r *Runner) heed() {
	r.mixed = r.mixed || r.said[0].Later
	if r.said[0].Repeats && !r.warned {
		r.warned = true
		r.o.Log.Warn("the handler has no process group, so all its ranks repeat the same work; "+
			"pass --tensor-parallel-size 1 to give each copy its own share", "ranks", r.g.Size())
	}
}

// showNext returns the items that are likely to follow the batch. New copies run the suspects of a crash with no company.
func (r *Runner) showNext() (next []*item) {
	if !r.mixed && len(r.batch) > 0 && r.batch[0].alone {
		return nil
	}
	for _, it := range r.queue {
		if len(next) == r.o.BatchSize {
			break
		}
		if !it.alone {
			it.shown, r.mixed = true, true
			next = append(next, it)
		}
	}
	return next
}

// takeShown removes from the queue what the copies may have begun to prepare.
func (r *Runner) takeShown() (shown []*item) {
	r.queue = slices.DeleteFunc(r.queue, func(it *item) bool {
		if it.shown {
			shown = append(shown, it)
		}
		return it.shown
	})
	return shown
}

// misfit says how a message of this rank's copy breaks the rules for results that are put off, if it does.
func (r *Runner) misfit(m message) string {
	owes := r.g.Rank() == 0 && r.behind != nil
	switch {
	case m.Later && !r.wanted:
		return "it put off its results and had not asked for overlap"
	case m.kind == finished && !owes:
		return "it sent finished, and had put off no results"
	case m.kind == finished && len(m.Items) != 0 && len(m.Items) != len(r.behind):
		return "it sent finished with the wrong number of items"
	case owes && (m.kind == done || m.kind == failed):
		return "it ended a batch before it had finished the one before"
	}
	return ""
}

// hearFinished gives all ranks the results that were put off.
func (r *Runner) hearFinished() error {
	line, err := r.g.Announce(r.finished.line, 0)
	if err == nil && r.g.Rank() != 0 {
		err = decode(line, &r.finished)
	}
	r.finished.kind = finished
	return err
}

// concludeBehind emits those results if they have come, without waiting for the batch in hand.
func (r *Runner) concludeBehind(emit runner.Emit) {
	if r.finished.kind == finished {
		dropFailed(r.behind, r.finished.Items, 0)
		r.conclude(r.behind, r.finished.Items, emit)
		r.behind, r.finished = nil, message{}
		r.deadline = time.Now().Add(r.o.Timeout) // the batch in hand may have spent its time waiting for that one
	}
}
