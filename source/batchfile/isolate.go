package batchfile

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"lockstep/internal/excerpt"
	"lockstep/runner"
)

// A request that keeps crashing the group is found by trials, which run while nothing
// else does; crash.Record says when it is to blame.
// A trial is a share of the suspects, or one of them. After every crash the
// group must first answer a control, a request that has succeeded before. So a group
// that crashes whatever it runs condemns nobody and reports no progress, while a sound
// one reports progress between any two crashes of an isolation.
const (
	crashesToSuspect = 2
	// A trial takes this fraction of the equally suspect: a reload costs less than
	// running hundreds of requests one at a time.
	trialDivisor = 8
)

var crashedAlone = &runner.Failure{
	Code:    codeRequestCrashed,
	Message: "this request crashed the ranks each time that it ran alone; it will not run again until it is edited",
}

// waiting is a pending request that Fetch hands out from memory.
type waiting struct {
	runner.Subtask
	position int // in the index
}

// isolation is the part of a File that deals with crashes. File.mu guards it.
type isolation struct {
	again    []waiting // back from a crash, and not yet suspect
	suspects []waiting
	onTrial  bool          // what is running is a trial or the control
	sound    bool          // the group has answered a request since it started or last crashed
	control  *waiting      // once it is needed and there is one
	idle     chan struct{} // signalled when the last running request comes back
}

// judge sorts out the requests that the ledger holds something against, and drops the rest of it.
func (f *File) judge(ctx context.Context) error {
	if len(f.ledger.requests) == 0 {
		return nil
	}
	current := map[uint64]history{}
	var suspects []int
	for i := range f.index.len {
		e := f.index.at(i)
		h, ok := f.ledger.requests[e.request]
		if !ok || e.state != pending {
			continue
		}
		h.line = e.line
		switch {
		case h.ToBlame():
			e.state = condemned
			continue
		case h.Crashes >= crashesToSuspect:
			e.state = suspect
			suspects = append(suspects, i)
		}
		current[e.request] = h
	}
	f.ledger.requests = current
	var err error
	if f.suspects, err = f.load(ctx, suspects...); err != nil {
		return err
	}
	for _, w := range f.suspects {
		if err := f.files.read(ctx, f.index.at(w.position), w.Payload); err != nil {
			return err
		}
	}
	return nil
}

// load reads the requests at some ascending positions of the index.
func (f *File) load(ctx context.Context, positions ...int) (loaded []waiting, err error) {
	lines, err := f.input.lines(ctx)
	if err != nil {
		return nil, err
	}
	defer lines.Close()
	for _, i := range positions {
		l, req, err := f.input.reread(lines, f.index.at(i))
		if err != nil {
			return nil, err
		}
		loaded = append(loaded, waiting{lines.subtask(l, req), i})
	}
	return loaded, nil
}

// Requeue takes back, in place of Report, the fetched subtasks of a group that crashed
// while the job goes on. Fetch returns them again, even after io.EOF, unless one is
// condemned for the crash: so call Fetch again, and be done only when it returns io.EOF
// while no subtask is out.
func (f *File) Requeue(subtasks []runner.Subtask) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.dir.check(); err != nil {
		return err
	}
	f.sound = f.sound && len(subtasks) == 0
	var verdicts []runner.Result
	for _, s := range subtasks {
		i, ok := f.running[s.ID]
		if !ok {
			return fmt.Errorf("%s was requeued, and is not running", excerpt.Quote(s.ID))
		}
		if f.isControl(i) {
			f.release(s.ID)
			continue
		}
		e := f.index.at(i)
		f.ledger.note(eventCrash, e)
		switch h := f.ledger.requests[e.request]; {
		case h.ToBlame():
			f.logCondemned(s.ID, e)
			verdicts = append(verdicts, runner.Result{ID: s.ID, Failure: crashedAlone})
			continue
		case h.Crashes >= crashesToSuspect:
			f.suspects = append(f.suspects, waiting{s, i})
		default:
			f.again = append(f.again, waiting{s, i})
		}
		f.release(s.ID)
		f.counts.Running--
		f.counts.Pending++
	}
	return f.report(verdicts)
}

func (f *File) logCondemned(id string, e *entry) {
	f.opts.Log.Warn("a request crashes the ranks, and is failed until it is edited", "custom_id", id, "line", e.line)
}

func (f *File) isControl(i int) bool { return f.control != nil && f.control.position == i }

// release ends the run of a request.
func (f *File) release(id string) {
	delete(f.running, id)
	if len(f.running) == 0 {
		f.onTrial = false
		select {
		case f.idle <- struct{}{}:
		default:
		}
	}
}

// awaitTurn waits while a trial is running, or is due and others are. It is called
// and returns with f.mu held.
func (f *File) awaitTurn(ctx context.Context) error {
	for len(f.running) > 0 && (f.onTrial || len(f.suspects) > 0) && ctx.Err() == nil {
		f.mu.Unlock()
		select {
		case <-f.idle:
		case <-ctx.Done():
		}
		f.mu.Lock()
	}
	return ctx.Err()
}

// nextTrial hands out the control or some suspects. Nothing is running.
func (f *File) nextTrial(ctx context.Context, limit int) ([]runner.Subtask, error) {
	if !f.sound {
		if err := f.findControl(ctx); err != nil {
			return nil, err
		}
		f.opts.Log.Warn("the same requests were running in several crashes; trying them apart from the rest", "suspects", len(f.suspects))
		if c := f.control; c != nil {
			f.onTrial, f.running[c.ID] = true, c.position
			return []runner.Subtask{c.Subtask}, nil
		}
	}
	// The likeliest to succeed go first: without a control, only they can show that the group is sound.
	crashes := func(w waiting) int { return f.ledger.requests[f.index.at(w.position).request].Crashes }
	slices.SortFunc(f.suspects, func(a, b waiting) int {
		return cmp.Or(crashes(a)-crashes(b), len(a.Payload)-len(b.Payload), a.position-b.position)
	})
	peers := 1
	for f.sound && peers < len(f.suspects) && crashes(f.suspects[peers]) == crashes(f.suspects[0]) {
		peers++
	}
	size, how := min(max(peers/trialDivisor, 1), limit), eventStart
	if size == 1 && f.sound {
		how = eventAlone
	}
	trial := f.suspects[:size]
	f.suspects, f.onTrial = f.suspects[size:], true
	return f.handOut(trial, how)
}

func (f *File) findControl(ctx context.Context) error {
	for i := 0; i < f.index.len && f.control == nil; i++ {
		if s := f.index.at(i).state; s == kept || s == succeeded {
			loaded, err := f.load(ctx, i)
			if err != nil {
				return err
			}
			f.control = &loaded[0]
		}
	}
	return nil
}
