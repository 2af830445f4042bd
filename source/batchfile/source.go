package batchfile

import (
	"cmp"
	"context"
	"fmt"
	"io"

	"lockstep/internal/excerpt"
	"lockstep/runner"
	"lockstep/source/internal/jsonline"
	"lockstep/source/prefix"
)

// Fetch returns the next requests that lack a success: in input order, unless they share
// a prefix (see prefix.LookAhead) or were in a crash. A subtask's ID is the custom_id. Its Payload
// is a JSON object in valid UTF-8 that repeats no key, and has a string url and an object
// body unless Options.AnyObject is set.
//
// While it isolates a crash, Fetch waits until all that it handed out has come back,
// so a caller must not hold subtasks back until it has more.
func (f *File) Fetch(ctx context.Context, limit int) ([]runner.Subtask, error) {
	if err := f.dir.check(); err != nil {
		return nil, err
	}
	limit = max(limit, 1)
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.awaitTurn(ctx); err != nil {
		return nil, err
	}
	switch {
	case len(f.suspects) > 0:
		return f.nextTrial(ctx, limit)
	case len(f.again) > 0:
		next := f.again[:min(limit, len(f.again))]
		f.again = f.again[len(next):]
		return f.handOut(next, eventStart)
	case f.counts.Pending == 0:
		return nil, io.EOF
	}
	wanted := min(limit, f.counts.Pending)
	hurry := f.lines == nil && wanted < f.counts.Pending
	f.mu.Unlock()
	next := f.readOn(ctx, wanted, hurry)
	f.mu.Lock()
	if len(next) == 0 {
		return nil, cmp.Or(f.fetchErr, ctx.Err())
	}
	return f.handOut(next, eventStart) // an error of reading waits for the next call
}

// readOn takes pending requests from the look-ahead, and fills that from the cursor on.
// It needs no lock, since no entry in either place is running. In a hurry it returns
// rather than read ahead, so that the ranks can start while the next call does that.
func (f *File) readOn(ctx context.Context, wanted int, hurry bool) (next []waiting) {
	if f.lines == nil && f.fetchErr == nil {
		// The reader outlives this call, so ctx is heeded between requests instead.
		f.lines, f.fetchErr = f.input.lines(context.WithoutCancel(ctx))
	}
	for len(next) < wanted && f.fetchErr == nil && ctx.Err() == nil {
		if f.cursor < f.index.len && f.ahead.Wants() {
			f.fetchErr = f.readEntry()
			continue
		}
		if f.files.declared() {
			// A handler's lines form no groups, so the oldest is next. If ctx ends, it stays so.
			if w := f.ahead.Oldest(); f.files.read(ctx, f.index.at(w.position), w.Payload) != nil {
				break
			}
		}
		next = append(next, f.ahead.Take())
		if hurry && f.ahead.Gathering() {
			break
		}
	}
	return next
}

// readEntry moves the cursor over one entry.
func (f *File) readEntry() error {
	position := f.cursor
	f.cursor++
	e := f.index.at(position)
	if e.state != pending {
		_, err := f.input.skipTo(f.lines, e)
		return err
	}
	l, req, err := f.input.reread(f.lines, e)
	if err != nil {
		return err
	}
	w := waiting{f.lines.subtask(l, req), position}
	var prompt []byte
	if !f.opts.AnyObject {
		prompt = prefix.Prompt(w.Payload)
	}
	f.ahead.Add(w, len(w.Payload), prompt)
	return nil
}

// handOut marks requests as running, in the ledger before any runner can see them.
func (f *File) handOut(next []waiting, how event) ([]runner.Subtask, error) {
	subtasks := make([]runner.Subtask, len(next))
	for i, w := range next {
		subtasks[i] = w.Subtask
		subtasks[i].Payload = f.stamp(w.Payload)
		f.ledger.note(how, f.index.at(w.position))
	}
	if err := f.flush(); err != nil {
		f.fetchErr = err
		return nil, err
	}
	for _, w := range next {
		f.index.at(w.position).state = running
		f.running[w.ID] = w.position
	}
	f.counts.Pending -= len(next)
	f.counts.Running += len(next)
	return subtasks, nil
}

// Report appends results to this attempt's file. When it returns they survive the
// death of the process, and within a second that of the host. A Result's Output is
// the response body, as JSON.
func (f *File) Report(results []runner.Result) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.dir.check(); err != nil {
		return err
	}
	return f.report(results)
}

func (f *File) report(results []runner.Result) error {
	var misuse error
	counts, answered := f.counts, false
	for _, r := range results {
		i, ok := f.running[r.ID]
		if !ok {
			misuse = fmt.Errorf("a result was reported for %s, which is not running", excerpt.Quote(r.ID))
			continue
		}
		f.release(r.ID)
		if f.isControl(i) {
			answered = !unfinished(r.Failure)
			continue
		}
		counts.Running--
		switch e := f.index.at(i); f.stage(r, e) {
		case succeeded:
			counts.Succeeded++
			counts.add(r.Output, f.opts.AnyObject)
			answered = true
			f.ledger.note(eventSettled, e)
		case failed:
			counts.Failed++
			f.ledger.note(eventSettled, e)
		default:
			// It stays running in the ledger, for a restart to find. Even an interruption
			// may be the echo of a crash: the agent's TERM can come before a peer's death shows.
			counts.Interrupted++
		}
	}
	if err := f.flush(); err != nil {
		return err // the counts stay, so that they claim nothing that was not stored
	}
	f.counts = counts
	if answered {
		f.sound = true
		f.opts.Progress()
	}
	return misuse
}

// unfinished reports whether a failure is that of the job rather than of the request.
func unfinished(f *runner.Failure) bool {
	return f != nil && (f.Code == runner.CodeInterrupted || f.Code == runner.CodeRankFailed)
}

// stage formats a result for the next flush and points e at where it will lie.
func (f *File) stage(r runner.Result, e *entry) state {
	start := len(f.records.buf)
	if r.Failure == nil {
		if err := f.records.success([]byte(r.ID), e, r.Output); err != nil {
			r.Failure = &runner.Failure{Code: codeInvalidOutput, Message: "the response cannot be stored: " + err.Error()}
		}
	}
	e.state = succeeded
	if r.Failure != nil {
		f.records.failure([]byte(r.ID), e, r.Failure)
		e.state = failed
		if unfinished(r.Failure) {
			e.state = interrupted
		}
	}
	f.locate(e, start)
	return e.state
}

// locate completes the last line of the records buffer, which begins at start, and points e at it.
func (f *File) locate(e *entry, start int) {
	f.records.buf = jsonline.EscapeBreaks(f.records.buf, start)
	f.records.seal(start)
	e.file = uint32(len(f.results) - 1)
	e.offset = f.journal.size + int64(start)
	e.length = uint32(len(f.records.buf) - start - len("\n"))
}

// flush writes the staged results, and then the events that speak of them.
func (f *File) flush() error {
	if len(f.records.buf) > 0 {
		err := f.journal.append(f.records.buf)
		f.records.buf = f.records.buf[:0]
		if err != nil {
			return f.dir.failure(f.dir.storing(), err)
		}
		f.opts.afterStep("append")
	}
	if err := f.ledger.flush(); err != nil {
		return f.dir.failure(f.dir.storing(), err)
	}
	return nil
}
