package dispatch

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"lockstep/internal/convert"
	"lockstep/runner"
	"lockstep/service/store"
	"lockstep/source/worker"
)

// seat is one session of a worker. The coordinator's lock guards what changes.
type seat struct {
	worker.Profile
	c      *Coordinator
	line   *worker.Line
	offers []store.Offer
	since  time.Time

	joined  bool          // the store knows the session
	session store.Session // set with joined
	held    map[store.Held]*holding
	wants   map[bool]*want // the fetches that wait, by whether they are urgent
	busy    time.Time      // when it last held a lease
	vitals  worker.Vitals
	due     bool // for a heartbeat in the store
}

// holding is a lease, without its payload.
type holding struct {
	store.Lease
	since    time.Time
	progress json.RawMessage // the last partial result, unless they are streamed
}

var _ worker.Tenancy = (*seat)(nil)

// Seat implements worker.Desk.
func (c *Coordinator) Seat(ctx context.Context, a worker.Arrival, line *worker.Line) (worker.Seat, error) {
	s := &seat{Profile: a.Profile, c: c, line: line, offers: offers(a.Profile), since: time.Now(), busy: time.Now(),
		held: map[store.Held]*holding{}, wants: map[bool]*want{}}
	if a.Name() == "" || len(s.offers) == 0 && !a.Assignable {
		return nil, fmt.Errorf("%w: a worker needs a name, and a model or a handler unless it takes the model that it is given", worker.ErrRefused)
	}
	line.Order(a.Orders)
	replaced := false
	c.locked(func() {
		// Two with one ID, on two servers, would end each other's sessions and leases for ever.
		replaced = slices.ContainsFunc(c.fleet, func(w Worker) bool { return w.ID == a.ID && w.Started.After(a.Started) })
		if !replaced {
			c.seats[a.ID] = s // before the join, so that it misses no revocation that follows
		}
	})
	if replaced {
		return nil, worker.Replaced()
	}
	if err := s.join(ctx, a); err != nil {
		s.unlist()
		if errors.Is(err, store.ErrInvalid) {
			err = fmt.Errorf("%w: %w", worker.ErrRefused, err)
		}
		return nil, err
	}
	c.options.Log.Info("a worker has attached", "worker", a.ID, "model", a.Model, "handler", a.Handler, "holds", len(a.Held))
	c.news.Raise()
	return s, nil
}

func (s *seat) join(ctx context.Context, a worker.Arrival) error {
	c := s.c
	leases, err := c.store.Leases(ctx, s.ID)
	if err != nil {
		return err
	}
	if !a.Resumed { // so its last process died with these
		crashed := convert.All(leases, func(l store.Lease) worker.Lease { return worker.Lease{ID: l.ID, Attempt: l.Attempt} })
		if err := s.lose(ctx, crashed); err != nil {
			return err
		}
	}
	held := map[store.Held]bool{}
	claimed := convert.All(a.Held, func(l worker.Lease) store.Held { held[store.Held(l)] = true; return store.Held(l) })
	info, err := json.Marshal(s.Profile)
	if err != nil {
		return err
	}
	session, stale, err := c.store.Join(ctx, s.ID, info, claimed)
	if err != nil {
		return err
	}
	c.locked(func() {
		for _, l := range leases {
			if held[store.Held{ID: l.ID, Attempt: l.Attempt}] {
				s.hold(l)
			}
		}
		for _, l := range stale {
			s.revoke(l)
		}
		s.session, s.joined, s.due = session, true, true
		c.counts.Sessions++
	})
	return nil
}

// hold needs the lock.
func (s *seat) hold(l store.Lease) {
	l.Payload = nil
	s.held[store.Held{ID: l.ID, Attempt: l.Attempt}] = &holding{Lease: l, since: time.Now()}
}

// revoke needs the lock.
func (s *seat) revoke(l store.Held) {
	delete(s.held, l)
	s.busy = time.Now()
	s.c.counts.Revoked++
	s.line.Cancel(worker.Lease(l))
}

// order gives the worker no more work from now on. It needs the lock.
func (s *seat) order(o worker.Orders) {
	s.line.Order(o)
	for _, w := range s.wants {
		if !w.claiming {
			s.answer(w, nil, nil)
		}
	}
}

// Report implements rank.Source.
func (s *seat) Report(results []runner.Result) error {
	c := s.c
	c.locked(func() {
		for _, r := range results {
			key := store.Held{ID: r.ID, Attempt: r.Attempt}
			if h := s.held[key]; h != nil && c.options.Reported != nil {
				c.options.Reported(h.Lease, h.since)
			}
			delete(s.held, key)
		}
		s.busy = time.Now()
	})
	c.work.Raise() // its load has fallen, and a claim may share this commit
	// An older worker does not bound its own.
	results = convert.All(results, func(r runner.Result) runner.Result { return worker.Bounded(r, worker.MaxOutputBytes) })
	verdicts, err := c.store.Report(c.open, s.ID, results)
	c.locked(func() {
		for _, v := range verdicts {
			switch v {
			case store.Stored:
				c.counts.Stored++
			case store.Stale:
				c.counts.Stale++
			case store.Repeated:
				c.counts.Repeated++
			}
		}
	})
	return err
}

// lose ends leases as a crash does, which uses an attempt.
func (s *seat) lose(ctx context.Context, leases []worker.Lease) error {
	if len(leases) == 0 {
		return nil
	}
	failure := &runner.Failure{Code: store.CodeWorkerLost, Message: fmt.Sprintf("worker %s ended without reporting it", s.ID)}
	_, err := s.c.store.Report(ctx, s.ID, convert.All(leases, func(l worker.Lease) runner.Result {
		return runner.Result{ID: l.ID, Attempt: l.Attempt, Failure: failure}
	}))
	return err
}

// Leave implements worker.Tenancy.
func (s *seat) Leave(ctx context.Context, lost []worker.Lease) error {
	s.unlist()
	if err := s.lose(ctx, lost); err != nil {
		return err
	}
	s.c.options.Log.Info("a worker has left", "worker", s.ID)
	return s.c.store.Leave(ctx, s.session, nil)
}

// Heard implements worker.Seat.
func (s *seat) Heard(v worker.Vitals) { s.c.locked(func() { s.vitals, s.due = v, true }) }

// Used implements worker.Seat.
func (s *seat) Used(u runner.Usage) { s.c.locked(func() { s.vitals.Usage = u }) }

// Vacate implements worker.Seat. The leases stay for a while, for the worker's next session.
func (s *seat) Vacate() {
	if listed, held := s.unlist(); listed && s.c.open.Err() == nil {
		s.c.options.Log.Warn("lost touch with a worker; what it holds goes to others unless it joins a server again soon",
			"worker", s.ID, "host", s.Host, "holds", held, "within", s.c.options.Rejoin)
		go s.awaitReturn()
	}
}

// awaitReturn takes a worker for dead unless it starts a new session, as a live one does at once. If
// the store fails meanwhile, no worker could join, and the sweep is left to judge this one.
func (s *seat) awaitReturn() {
	const steps = 4 // so that a time in which this server was frozen counts as one
	c := s.c
	for range steps {
		if _, err := c.store.Heartbeat(c.open); err != nil || !c.rest(nil, c.options.Rejoin/steps) {
			return
		}
	}
	failure := &runner.Failure{Code: store.CodeWorkerLost, Message: fmt.Sprintf("worker %s lost its connection, and did not come back within %v", s.ID, c.options.Rejoin)}
	_ = c.store.Leave(c.open, s.session, failure) // else the sweep does it
}

// unlist reports whether this was its worker's latest session, and how many leases it had.
func (s *seat) unlist() (listed bool, held int) {
	s.c.mu.Lock()
	defer s.c.mu.Unlock()
	if listed = s.c.seats[s.ID] == s; listed {
		delete(s.c.seats, s.ID)
	}
	return listed, len(s.held)
}
