package store

import (
	"context"
	"encoding/json"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

const (
	pollInterval = 20 * time.Millisecond // between looks at the other servers' commits
	eventLife    = 2 * time.Minute
	// These bound the partial results that are kept while the database is away. One commit must hold them all.
	maxOutbox, maxOutboxBytes = 1 << 18, 256 << 20
	// recheckInterval is how often Wait looks for itself, in case it has missed news.
	recheckInterval = 5 * time.Second
)

// event is what one commit tells the servers.
type event struct {
	Changes
	Partials []Partial `json:",omitempty"`
}

func (e *event) empty() bool {
	return len(e.Ready)+len(e.Revoked)+len(e.Ended)+len(e.Workers)+len(e.Batches)+len(e.Partials) == 0
}

func (t *tx) saveNews() error {
	serial, err := t.serial()
	if err != nil {
		return err
	}
	body, err := json.Marshal(t.news)
	t.exec(`INSERT INTO events VALUES ($1, $2, $3, $4)`, serial, t.store.server, t.now, body)
	return err
}

// hub passes news to those in this process who wait for it.
type hub struct {
	hearing sync.Mutex
	heard   int64 // the serial of the last event read

	mu        sync.Mutex
	last      int
	watchers  map[int]func(Changes)
	listeners map[string]func(Partial)
	waiters   map[int64][]chan struct{}
}

func (h *hub) publish(e event) {
	if e.empty() {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, p := range e.Partials {
		if listener := h.listeners[p.Listener]; listener != nil {
			listener(p)
		}
	}
	if e.Partials = nil; e.empty() {
		return
	}
	for _, watcher := range h.watchers {
		watcher(e.Changes)
	}
	for _, ending := range e.Ended {
		for _, waiter := range h.waiters[ending.Task] {
			waiter <- struct{}{} // it has room for each of its tasks
		}
		delete(h.waiters, ending.Task)
	}
}

// subscribe adds fn to a map of the hub's, under a new key.
func subscribe[K comparable, F any](h *hub, all *map[K]F, name func(int) K, fn F) (K, func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if *all == nil {
		*all = map[K]F{}
	}
	h.last++
	key := name(h.last)
	(*all)[key] = fn
	return key, func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		delete(*all, key)
	}
}

// Watch calls fn after each commit of any server. fn must not block, call the store or modify the Changes.
// It may hear that a lease is revoked before the Claim that gave it has returned.
// A server that cannot reach PostgreSQL for minutes misses some.
func (s *Store) Watch(fn func(Changes)) (stop func()) {
	_, stop = subscribe(&s.hub, &s.hub.watchers, func(n int) int { return n }, fn)
	return stop
}

// Listen returns a name for Submission.Listener. fn gets that task's partial results, in order and
// before Wait returns. It must not block or call the store.
func (s *Store) Listen(fn func(Partial)) (name string, stop func()) {
	return subscribe(&s.hub, &s.hub.listeners, func(n int) string { return s.server + strconv.Itoa(n) }, fn)
}

// Tell passes a partial result to its listener, on whichever server that is. It does not block, and keeps p.Data.
func (s *Store) Tell(p Partial) {
	if !s.shared || strings.HasPrefix(p.Listener, s.server) {
		s.hub.publish(event{Partials: []Partial{p}})
		return
	}
	s.writer.mu.Lock()
	if len(s.writer.outbox) < maxOutbox && s.writer.unsent+len(p.Data) <= maxOutboxBytes {
		s.writer.outbox = append(s.writer.outbox, p)
		s.writer.unsent += len(p.Data)
	}
	s.writer.mu.Unlock()
	s.writer.due.Raise()
}

// hearAll polls, since notifications are lost with a connection and cannot carry much.
func (s *Store) hearAll(life context.Context) {
	for failing := false; life.Err() == nil; {
		ctx, cancel := context.WithTimeout(life, writeTimeout)
		err := s.hear(ctx)
		cancel()
		if err != nil && !failing && life.Err() == nil {
			s.options.Log.Warn("cannot read from the database; trying again", "database", s.String(), "error", err)
		}
		pause := pollInterval
		if failing = err != nil; failing {
			pause = time.Second
		}
		select {
		case <-time.After(pause):
		case <-life.Done():
		}
	}
}

// hear publishes what the other servers have committed. Writes are serial, so no event appears behind one already read.
func (s *Store) hear(ctx context.Context) error {
	h := &s.hub
	h.hearing.Lock()
	defer h.hearing.Unlock()
	return s.engine.query(ctx, `SELECT serial, CASE WHEN server <> $2 THEN body END FROM events WHERE serial > $1 ORDER BY serial`,
		[]any{h.heard, s.server}, func(r row) error {
			var body []byte
			if err := r.Scan(&h.heard, &body); err != nil || body == nil {
				return err
			}
			var e event
			err := json.Unmarshal(body, &e)
			h.publish(e)
			return err
		})
}

// Wait returns the tasks, with their data and in the order of ids, once all have ended.
func (s *Store) Wait(ctx context.Context, ids ...int64) ([]Task, error) {
	for pending := ids; ; {
		var err error
		if pending, err = s.await(ctx, pending); err != nil {
			return nil, err
		} else if len(pending) > 0 {
			continue
		}
		tasks, err := s.Get(ctx, ids...)
		if err != nil {
			return nil, err
		}
		for _, task := range tasks {
			if !task.Status.Ended() { // it has been resumed
				pending = append(pending, task.ID)
			}
		}
		if len(pending) > 0 {
			continue
		}
		if s.shared {
			err = s.hear(ctx) // the last partial results
		}
		return tasks, err
	}
}

// await waits a while for tasks to end, and returns those that may not have.
func (s *Store) await(ctx context.Context, ids []int64) (pending []int64, err error) {
	h, ended := &s.hub, make(chan struct{}, len(ids))
	defer func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		for _, id := range ids {
			if h.waiters[id] = slices.DeleteFunc(h.waiters[id], func(c chan struct{}) bool { return c == ended }); len(h.waiters[id]) == 0 {
				delete(h.waiters, id)
			}
		}
	}()
	h.mu.Lock()
	if h.waiters == nil {
		h.waiters = map[int64][]chan struct{}{}
	}
	for _, id := range ids {
		h.waiters[id] = append(h.waiters[id], ended)
	}
	h.mu.Unlock()

	pending, err = collect(ctx, s.engine, column[int64], `SELECT id FROM tasks WHERE id IN $1 AND batch + 0 = 0 AND ended = 0`, ids)
	if err != nil {
		return nil, err
	}
	recheck := time.NewTimer(recheckInterval)
	defer recheck.Stop()
	// News of a task that ended before the query can make this return early, which Wait notices.
	for range pending {
		select {
		case <-ended:
		case <-recheck.C:
			return pending, nil
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return nil, nil
}
