package handler

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"lockstep/runner"
)

const (
	mostErrorBytes = 16 << 10
	mostLogged     = 5 // errors that the handler reports; each is in its subtask's result too
)

// begin sends the copies a batch from the queue, at whose head are the items that must run alone.
// With nothing queued the batch is empty, and only waits for the results of the one before.
func (r *Runner) begin() {
	size := min(len(r.queue), r.o.BatchSize)
	if size > 0 && r.queue[0].alone {
		size = 1
	}
	r.batch = append([]*item{}, r.queue[:size]...)
	clear(r.queue[:size])
	r.queue = r.queue[size:]
	for _, it := range r.batch {
		if it.queued = false; r.started != nil {
			r.started(it.key)
		}
	}
	r.began = time.Now()
	r.deadline = r.began.Add(r.o.Timeout)
	if !r.wanted {
		r.ask(appendBatch)
		return
	}
	r.ask(func(line []byte, batch []*item) []byte { return appendOverlapping(line, batch, r.showNext()) })
}

// OnStart implements runner.Queuer.
func (r *Runner) OnStart(started func(key uint64)) { r.started = started }

func (r *Runner) ask(request func([]byte, []*item) []byte) {
	r.request = request(r.request[:0], r.batch)
	r.child.send(r.request)
	r.convene()
}

// advance acts on the end of a meeting. If the batch is over, each item has ended or is back in the queue.
func (r *Runner) advance(how ending, emit runner.Emit) error {
	if how == together && r.said[0].kind == check {
		r.ask(appendChecked)
		return nil
	}
	if how == together {
		clear(r.guilty)
	}
	broke := how != together || r.said[0].kind == failed
	if broke {
		r.batch = r.recover(r.batch, how)
	}
	if r.o.Adapt && len(r.batch) > 0 {
		r.pace.add(time.Since(r.began), len(r.batch))
	}
	if !broke {
		r.heed()
	}
	if !broke && r.said[0].Later {
		r.behind = r.batch
	} else {
		r.conclude(r.batch, r.said[0].Items, emit)
	}
	r.batch, r.cancelledAt = nil, time.Time{}
	if broke {
		// No copy may start the next try while a slow rank has yet to remove the files of the last.
		return r.g.Exchange(0, make([]uint64, r.g.Size()))
	}
	return nil
}

// recover deals with a batch that failed as a whole. The failure is an item's only if it had no company.
// It returns the batch, with the items before and after it that a restart has taken from the copies.
func (r *Runner) recover(batch []*item, how ending) []*item {
	failure := r.diagnose(how)
	// A copy reports an error for the batch in hand, but it may crash or hang in any that it has seen.
	certain := len(batch) == 1 && (!r.mixed || failure.Code != CodeCrashed && failure.Code != CodeTimeout)
	affected := batch
	if how != together {
		affected = slices.Concat(r.behind, batch, r.takeShown())
		r.cause, _, _ = strings.Cut(failure.Message, "\n")
		r.o.Log.Warn("restarting the handler", "cause", r.cause, "subtask", firstID(batch), "batch", len(batch))
		r.kill()
	}
	if certain && !batch[0].dropped {
		it := batch[0]
		crashed := failure.Code == CodeCrashed
		if crashed {
			it.crashes.Add(true)
		}
		if !crashed || it.crashes.ToBlame() {
			it.failure = failure
			it.dropped = true
			if how != together && failure.Code != CodeError && !failure.Invalid {
				r.guilty[it.subtask().ID] = true
			}
		}
	}
	live := slices.DeleteFunc(slices.Clone(affected), func(it *item) bool { return it.dropped })
	for _, it := range live {
		it.alone, it.queued, it.shown = true, true, false
		for _, path := range it.subtask().Outputs {
			_ = os.RemoveAll(path) // so that half of a file cannot pass for the next try's
		}
	}
	r.queue = append(live, r.queue...)
	return affected
}

func (r *Runner) diagnose(how ending) *runner.Failure {
	failure := &runner.Failure{Code: CodeCrashed}
	switch {
	case how == fallen:
		failure.Message = fmt.Sprintf("the handler crashed on rank %d: %s", r.culprit, clip(r.said[r.culprit].Error))
	case how == together: // all said the same, and the name must not depend on which was quickest
		return reported(0, r.said[0].Error, r.said[0].Invalid)
	case r.culprit >= 0:
		return reported(r.culprit, r.said[r.culprit].Error, r.said[r.culprit].Invalid)
	case how == late:
		failure.Code, failure.Message = CodeTimeout, fmt.Sprintf("the handler did not finish within %v, which is --handler-timeout", r.o.Timeout)
	case how == ignored:
		failure.Message = fmt.Sprintf("the handler went on for %v after a cancel; have it check for one at each step", r.o.Grace)
	default:
		failure.Code, failure.Message = CodeError, "some ranks checked for a cancel while others finished; every rank must check equally often"
	}
	return failure
}

// clip makes a copy's text fit for a result.
func clip(text string) string {
	if len(text) > mostErrorBytes {
		text = text[:mostErrorBytes/2] + " [...] " + text[len(text)-mostErrorBytes/2:]
	}
	return strings.ToValidUTF8(text, "\uFFFD")
}

// reported is the failure that a copy has named.
func reported(rank int, text string, invalid bool) *runner.Failure {
	if text = clip(text); invalid {
		return &runner.Failure{Code: CodeInvalid, Message: text, Invalid: true}
	}
	return &runner.Failure{Code: CodeError, Message: fmt.Sprintf("the handler failed on rank %d: %s", rank, text)}
}

// conclude emits the result of each item that has one.
func (r *Runner) conclude(batch []*item, outcomes []outcome, emit runner.Emit) {
	for i, it := range batch {
		if !it.queued {
			delete(r.admitted, it.key)
		}
		switch {
		case !r.leads():
		case it.failure != nil:
			if r.logged++; r.logged <= mostLogged {
				cause, _, _ := strings.Cut(it.failure.Message, "\n")
				r.o.Log.Warn("a subtask failed", "subtask", it.subtask().ID, "cause", cause)
			}
			emit(it.key, encodeFailure(it.failure))
		case it.dropped || it.queued:
		case len(outcomes) == 0 || outcomes[i].Output == nil:
			emit(it.key, []byte("null"))
		default:
			emit(it.key, outcomes[i].Output)
		}
	}
}

func firstID(batch []*item) string {
	if len(batch) == 0 {
		return ""
	}
	return batch[0].subtask().ID
}

func (it *item) subtask() (s subtask) {
	_ = decode(it.work, &s) // Open wrote it
	return s
}
