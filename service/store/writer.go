package store

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"lockstep/internal/wake"
)

const (
	maxGroup     = 1024        // calls in one transaction
	writeTimeout = time.Minute // bounds a wait on a connection that has died in silence
)

var errClosed = errors.New("the store is closed")

// call is a write that waits for its transaction.
type call struct {
	run   func(*tx) error
	taken atomic.Bool // by the writer, or back by the caller
	done  chan error
}

type writer struct {
	due wake.Signal

	mu     sync.Mutex
	calls  []*call
	outbox []Partial // for listeners on other servers
	unsent int       // bytes in the outbox
	closed bool
}

// write runs fn in a transaction, and returns once that is durable. fn may run again after a rollback.
// ctx withdraws only a call that has not begun, so that no caller misses leases that it was given.
func (s *Store) write(ctx context.Context, fn func(*tx) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	c, w := &call{run: fn, done: make(chan error, 1)}, &s.writer
	w.mu.Lock()
	if w.closed {
		w.mu.Unlock()
		return errClosed
	}
	w.calls = append(w.calls, c)
	w.mu.Unlock()
	w.due.Raise()
	select {
	case err := <-c.done:
		return err
	case <-ctx.Done():
		if c.taken.CompareAndSwap(false, true) {
			return ctx.Err()
		}
		return <-c.done
	}
}

// written is write for a call with a result.
func written[T any](ctx context.Context, s *Store, fn func(*tx) (T, error)) (result T, err error) {
	err = s.write(ctx, func(t *tx) (err error) {
		result, err = fn(t)
		return err
	})
	if err != nil {
		result = *new(T)
	}
	return result, err
}

// commitAll is the writer. The calls that arrive during one commit share the next.
func (s *Store) commitAll(life context.Context) {
	w := &s.writer
	for closed := false; !closed; {
		select {
		case <-w.due:
		case <-life.Done():
		}
		closed = life.Err() != nil
		w.mu.Lock()
		waiting := w.calls
		w.calls, w.closed = nil, closed
		w.mu.Unlock()
		for more := true; more; more = len(waiting) > 0 {
			var group []*call
			for ; len(waiting) > 0 && len(group) < maxGroup; waiting = waiting[1:] {
				if waiting[0].taken.CompareAndSwap(false, true) {
					group = append(group, waiting[0])
				}
			}
			if closed {
				answer(group, errClosed)
			} else {
				s.commit(life, group)
			}
		}
	}
}

func answer(group []*call, err error) {
	for _, c := range group {
		c.done <- err
	}
}

// commit runs calls in one transaction. If a statement fails, it halves the group to find whose it was.
func (s *Store) commit(life context.Context, group []*call) {
	s.writer.mu.Lock()
	partials := s.writer.outbox
	s.writer.mu.Unlock()
	if len(group) == 0 && len(partials) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(life, writeTimeout)
	defer cancel()
	open, err := s.engine.begin(ctx)
	if err != nil {
		s.fail(group, err)
		return
	}
	t := &tx{transaction: open, ctx: ctx, store: s, now: momentOf(s.options.Now()), news: event{Partials: partials}}
	refusals, err := t.run(group)
	if err != nil {
		_ = open.end(ctx, false)
		if len(group) > 1 {
			s.commit(life, group[:len(group)/2])
			s.commit(life, group[len(group)/2:])
			return
		}
	} else {
		err = open.end(ctx, true)
	}
	if err != nil {
		s.fail(group, err)
		return
	}
	s.writer.mu.Lock()
	s.writer.outbox = s.writer.outbox[len(partials):]
	for _, p := range partials {
		s.writer.unsent -= len(p.Data)
	}
	s.writer.mu.Unlock()

	for i, c := range group {
		c.done <- refusals[i]
	}
	t.news.Local = true
	s.hub.publish(event{Changes: t.news.Changes})
}

func (s *Store) fail(group []*call, err error) {
	s.writeFailed.Store(true)
	answer(group, fmt.Errorf("write to %s: %w", s, err))
}

// tx is a transaction, with the rows that it holds in memory until its end.
type tx struct {
	transaction
	ctx   context.Context
	store *Store
	now   moment
	news  event

	last  *counters
	lanes map[int64]*lane // all that are live, and others that were asked for; nil until needed
}

type counters struct{ task, serial int64 }

const selectCounters = `SELECT last_task, last_serial FROM counters WHERE id = 1`

func (t *tx) run(group []*call) (refusals []error, err error) {
	refusals = make([]error, len(group))
	for i, c := range group {
		if refusals[i] = c.run(t); refusals[i] != nil && !errors.As(refusals[i], new(refusal)) {
			return nil, refusals[i]
		}
	}
	t.saveLanes()
	if t.store.shared && !t.news.empty() {
		if err := t.saveNews(); err != nil {
			return nil, err
		}
	}
	if t.last != nil {
		t.exec(`UPDATE counters SET last_task = $1, last_serial = $2 WHERE id = 1`, t.last.task, t.last.serial)
	}
	return refusals, t.flush(t.ctx)
}

// counters returns the last numbers given out, for the caller to raise.
func (t *tx) counters() (*counters, error) {
	if t.last != nil {
		return t.last, nil
	}
	t.last = new(counters)
	return t.last, t.query(t.ctx, selectCounters, nil, into(&t.last.task, &t.last.serial))
}

// serial returns a number above all that were committed before.
func (t *tx) serial() (int64, error) {
	last, err := t.counters()
	last.serial++
	return last.serial, err
}
