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
	"lockstep/source/feed"
	"lockstep/source/worker"
)

// session is one connection of a worker. The dispatcher's lock guards what changes.
type session struct {
	feed.Profile
	d        *Dispatcher
	notifier *worker.Notifier
	offers   []store.Offer
	since    time.Time

	joined bool          // the store knows the session
	stored store.Session // set with joined
	held   map[store.Held]*holding
	wants  map[bool]*want // the fetches that wait, by whether they are urgent
	busy   time.Time      // when it last held a lease
	vitals worker.Vitals
	due    bool // for a heartbeat in the store
}

// holding is a lease, without its payload.
type holding struct {
	store.Lease
	since    time.Time
	progress json.RawMessage // the last partial result, unless they are streamed
}

var _ worker.DurableSession = (*session)(nil)

// Open implements worker.Dispatcher.
func (d *Dispatcher) Open(ctx context.Context, a worker.Arrival, notifier *worker.Notifier) (worker.Session, error) {
	s := &session{Profile: a.Profile, d: d, notifier: notifier, offers: offers(a.Profile), since: time.Now(), busy: time.Now(),
		held: map[store.Held]*holding{}, wants: map[bool]*want{}}
	if a.Name() == "" || len(s.offers) == 0 && !a.Assignable {
		return nil, fmt.Errorf("%w: a worker needs a name, and a model or a handler unless it takes the model that it is given", worker.ErrRefused)
	}
	notifier.Order(a.Orders)
	replaced := false
	d.locked(func() {
		// Two with one ID, on two servers, would end each other's sessions and leases for ever.
		replaced = slices.ContainsFunc(d.fleet, func(w Worker) bool { return w.ID == a.ID && w.Started.After(a.Started) })
		if !replaced {
			d.sessions[a.ID] = s // before the join, so that it misses no revocation that follows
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
	d.options.Log.Info("a worker has attached", "worker", a.ID, "model", a.Model, "handler", a.Handler, "holds", len(a.Held))
	d.news.Raise()
	return s, nil
}

func (s *session) join(ctx context.Context, a worker.Arrival) error {
	d := s.d
	leases, err := d.store.Leases(ctx, s.ID)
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
	stored, stale, err := d.store.Join(ctx, s.ID, info, claimed)
	if err != nil {
		return err
	}
	d.locked(func() {
		for _, l := range leases {
			if held[store.Held{ID: l.ID, Attempt: l.Attempt}] {
				s.hold(l)
			}
		}
		for _, l := range stale {
			s.revoke(l)
		}
		s.stored = stored
		s.joined = true
		s.due = true
		d.counts.Sessions++
	})
	return nil
}

// hold needs the lock.
func (s *session) hold(l store.Lease) {
	l.Payload = nil
	s.held[store.Held{ID: l.ID, Attempt: l.Attempt}] = &holding{Lease: l, since: time.Now()}
}

// revoke needs the lock.
func (s *session) revoke(l store.Held) {
	delete(s.held, l)
	s.busy = time.Now()
	s.d.counts.Revoked++
	s.notifier.Cancel(worker.Lease(l))
}

// order gives the worker no more work from now on. It needs the lock.
func (s *session) order(o feed.Orders) {
	s.notifier.Order(o)
	for _, w := range s.wants {
		if !w.claiming {
			s.answer(w, nil, nil)
		}
	}
}

// Report implements rank.Source.
func (s *session) Report(results []runner.Result) error {
	d := s.d
	d.locked(func() {
		for _, r := range results {
			key := store.Held{ID: r.ID, Attempt: r.Attempt}
			if h := s.held[key]; h != nil && d.options.Reported != nil {
				d.options.Reported(h.Lease, h.since)
			}
			delete(s.held, key)
		}
		s.busy = time.Now()
	})
	d.work.Raise() // its load has fallen, and a claim may share this commit
	// An older worker does not bound its own.
	results = convert.All(results, func(r runner.Result) runner.Result { return worker.Bounded(r, worker.MaxOutputBytes) })
	verdicts, err := d.store.Report(d.open, s.ID, results)
	d.locked(func() {
		for _, v := range verdicts {
			switch v {
			case store.Stored:
				d.counts.Stored++
			case store.Stale:
				d.counts.Stale++
			case store.Repeated:
				d.counts.Repeated++
			}
		}
	})
	return err
}

// lose ends leases as a crash does, which uses an attempt.
func (s *session) lose(ctx context.Context, leases []worker.Lease) error {
	if len(leases) == 0 {
		return nil
	}
	failure := &runner.Failure{Code: store.CodeWorkerLost, Message: fmt.Sprintf("worker %s ended without reporting it", s.ID)}
	_, err := s.d.store.Report(ctx, s.ID, convert.All(leases, func(l worker.Lease) runner.Result {
		return runner.Result{ID: l.ID, Attempt: l.Attempt, Failure: failure}
	}))
	return err
}

// Leave implements worker.DurableSession.
func (s *session) Leave(ctx context.Context, lost []worker.Lease) error {
	s.unlist()
	if err := s.lose(ctx, lost); err != nil {
		return err
	}
	s.d.options.Log.Info("a worker has left", "worker", s.ID)
	return s.d.store.Leave(ctx, s.stored, nil)
}

// Heard implements worker.Session.
func (s *session) Heard(v worker.Vitals) { s.d.locked(func() { s.vitals, s.due = v, true }) }

// Used implements worker.Session.
func (s *session) Used(u runner.Usage) { s.d.locked(func() { s.vitals.Usage = u }) }

// Close implements worker.Session. The leases stay for a while, for the worker's next session.
func (s *session) Close() {
	if listed, held := s.unlist(); listed && s.d.open.Err() == nil {
		s.d.options.Log.Warn("lost touch with a worker; what it holds goes to others unless it joins a server again soon",
			"worker", s.ID, "host", s.Host, "holds", held, "within", s.d.options.Rejoin)
		go s.awaitReturn()
	}
}

// awaitReturn takes a worker for dead unless it starts a new session, as a live one does at once. If
// the store fails meanwhile, no worker could join, and the sweep is left to judge this one.
func (s *session) awaitReturn() {
	const steps = 4 // so that a time in which this server was frozen counts as one
	d := s.d
	for range steps {
		if _, err := d.store.Heartbeat(d.open); err != nil || !d.rest(nil, d.options.Rejoin/steps) {
			return
		}
	}
	failure := &runner.Failure{Code: store.CodeWorkerLost, Message: fmt.Sprintf("worker %s lost its connection, and did not come back within %v", s.ID, d.options.Rejoin)}
	_ = d.store.Leave(d.open, s.stored, failure) // else the sweep does it
}

// unlist reports whether this was its worker's latest session, and how many leases it had.
func (s *session) unlist() (listed bool, held int) {
	s.d.mu.Lock()
	defer s.d.mu.Unlock()
	if listed = s.d.sessions[s.ID] == s; listed {
		delete(s.d.sessions, s.ID)
	}
	return listed, len(s.held)
}
