package rank

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"lockstep/collective"
	"lockstep/runner"
)

// earlyCancel is how long the cancel of an unknown id waits for its subtask. A later
// subtask of that id is taken for a new attempt, whose cancel this was not.
const earlyCancel = time.Second

// collect turns what the ticks put out into results, until all is settled or the
// group fails. It does not wait for a tick then, so that a long one cannot delay a shutdown.
func (l *lead) collect(stopFetching func()) {
	defer close(l.collected)
	for cancels := (Relay{l.source}).Cancels(); ; {
		select {
		case output := <-l.outputs:
			l.feed(output)
		case id := <-cancels:
			l.cancel(id)
		case <-l.done:
			return
		case <-l.g.Done():
			stopFetching()
			<-l.fetched
			l.failUnfinished()
			return
		}
	}
}

// feed gives a tick's output to the collectors.
func (l *lead) feed(output records) {
	if l.blocking != nil {
		l.feeding.Lock()
		defer l.feeding.Unlock()
	}
	for key, data := range output.all {
		l.mu.Lock()
		e := l.held[key]
		if e != nil && e.times.First == 0 {
			e.times.First = l.observer.Now()
		}
		l.mu.Unlock()
		if e == nil {
			continue
		}
		ended := e.collector.Add(data)
		l.relay(e)
		if ended {
			body, failure := e.collector.Result()
			l.end(key, body, failure)
		}
	}
	select {
	case l.spare <- output[:0]:
	default:
	}
}

// relay passes on a subtask's partial results, or drops them if the source takes none.
func (l *lead) relay(e *entry) {
	streamer, ok := e.collector.(runner.Streamer)
	if !ok {
		return
	}
	for data := streamer.Partial(); data != nil; data = streamer.Partial() {
		if l.listener != nil {
			l.listener.Partial(e.ID, e.Attempt, data)
		}
	}
}

// tell passes on a partial result from within a tick. The lock keeps it ahead of the report.
func (l *lead) tell(key uint64, data []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if e := l.held[key]; e != nil && l.listener != nil {
		l.listener.Partial(e.ID, e.Attempt, data)
	}
}

// end gives a subtask its result, unless it has one.
func (l *lead) end(key uint64, output []byte, failure *runner.Failure) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if e := l.held[key]; e != nil {
		delete(l.held, key)
		l.finish(e, output, failure)
	}
}

// finish has the ranks drop a subtask that is no longer held, and the source hear of it. It needs the lock.
func (l *lead) finish(e *entry, output []byte, failure *runner.Failure) {
	if e.stopOpening != nil {
		e.stopOpening()
	}
	if e.collector != nil {
		l.aborts = append(l.aborts, e.key)
	}
	l.observer.Ended(e.times, failure)
	e.result, e.collector = runner.Result{ID: e.ID, Attempt: e.Attempt, Output: output, Failure: failure}, nil
	l.ended, l.unsaved = append(l.ended, e), l.unsaved+len(output)
	if !e.HasFiles() { // else it keeps its room until it is reported, since files can be of any size
		e.lane.taken--
		e.lane.room.raise()
	}
	l.toSave.raise()
}

func (l *lead) cancel(id string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	e := l.byID[id]
	if e == nil {
		l.cancelEarly(id)
		return
	}
	if l.held[e.key] == nil {
		return
	}
	delete(l.held, e.key)
	l.finish(e, nil, runner.Cancelled)
}

// cancelEarly needs the lock, as does cancelledEarly.
func (l *lead) cancelEarly(id string) {
	now := time.Now()
	l.early[id] = now
	if now.Sub(l.swept) > earlyCancel {
		l.swept = now
		maps.DeleteFunc(l.early, func(_ string, at time.Time) bool { return now.Sub(at) > earlyCancel })
	}
}

func (l *lead) cancelledEarly(id string) bool {
	at, found := l.early[id]
	delete(l.early, id)
	return found && time.Since(at) <= earlyCancel
}

// failUnfinished ends all that is held once the group has failed, in the order
// in which it was fetched, and keeps what was finished.
func (l *lead) failUnfinished() {
	for len(l.outputs) > 0 {
		l.feed(<-l.outputs)
	}
	cause := l.g.Err()
	failure := &runner.Failure{Code: runner.CodeRankFailed, Message: fmt.Sprintf("the job failed before this request finished: %v", cause)}
	if errors.Is(cause, collective.ErrInterrupted) {
		failure = runner.Interrupted
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, key := range slices.Sorted(maps.Keys(l.held)) {
		l.finish(l.held[key], nil, failure)
	}
	clear(l.held)
}
