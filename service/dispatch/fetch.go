package dispatch

import (
	"context"
	"io"
	"sync"
	"time"

	"lockstep/internal/convert"
	"lockstep/runner"
	"lockstep/service/store"
)

// want is a fetch that waits. The dispatcher's lock guards it until done is closed.
type want struct {
	session  *session
	urgent   bool
	limit    int
	claiming bool // the store is being asked for it

	done     chan struct{}
	subtasks []runner.Subtask
	err      error
}

// Fetch implements rank.Source.
func (s *session) Fetch(ctx context.Context, limit int) ([]runner.Subtask, error) {
	return s.fetch(ctx, limit, false)
}

// FetchUrgent implements rank.UrgentSource.
func (s *session) FetchUrgent(ctx context.Context, limit int) ([]runner.Subtask, error) {
	return s.fetch(ctx, limit, true)
}

func (s *session) fetch(ctx context.Context, limit int, urgent bool) ([]runner.Subtask, error) {
	w := &want{session: s, urgent: urgent, limit: limit, done: make(chan struct{})}
	s.d.locked(func() {
		if s.wants[urgent] = w; s.notifier.Orders().Any() {
			s.answer(w, nil, nil)
		}
	})
	s.d.work.Raise()
	defer context.AfterFunc(ctx, func() {
		s.d.locked(func() { s.answer(w, nil, ctx.Err()) })
		s.d.work.Raise() // its share may go to another
	})()
	<-w.done
	if w.err == nil && len(w.subtasks) == 0 {
		return nil, io.EOF
	}
	return w.subtasks, w.err
}

// answer ends a fetch, and reports whether it was still waiting. It needs the lock.
func (s *session) answer(w *want, leases []store.Lease, err error) bool {
	if s.wants[w.urgent] != w {
		return false
	}
	delete(s.wants, w.urgent)
	for _, l := range leases {
		s.hold(l)
	}
	s.d.counts.Leased += int64(len(leases))
	w.subtasks, w.err = convert.All(leases, forWorker), err
	close(w.done)
	return true
}

// answerFetches runs until Close. Every commit that makes work ready wakes it, so
// its clock matters only for batching deadlines and for news that was missed.
func (d *Dispatcher) answerFetches() {
	for next := d.interval(); d.rest(d.work, next); {
		next = d.interval()
		// What one worker may not claim, another may: go on until all that could have been tried.
		for tried := map[*want]bool{}; ; {
			shares := d.plan(tried)
			if len(shares) == 0 {
				break
			}
			next = min(next, d.claimAll(shares))
		}
	}
}

// plan chooses the next claims among the fetches that have not been tried.
func (d *Dispatcher) plan(tried map[*want]bool) map[*want]int {
	untried := func() (wants []*want) {
		for _, s := range d.joined() {
			for _, w := range s.wants {
				if !tried[w] {
					wants = append(wants, w)
				}
			}
		}
		return wants
	}
	var wants []*want
	// After news, all deserve another try, which they get in the next round.
	if d.locked(func() { wants = untried() }); len(wants) == 0 || len(tried) > 0 && len(d.work) > 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(d.open, d.options.LeaseTimeout)
	defer cancel()
	queues, err := d.store.Queues(ctx)
	if err != nil {
		return nil // the keeper tells of a store that fails
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	wants = untried()
	takers := convert.All(wants, func(w *want) taker {
		return taker{offers: w.session.offers, urgent: w.urgent, room: w.limit, load: len(w.session.held), slots: max(w.session.Slots, 1)}
	})
	shares := map[*want]int{}
	for i, n := range deal(queues, takers, d.fleet) {
		if w := wants[i]; n > 0 {
			shares[w], tried[w], w.claiming = n, true, true
		}
	}
	return shares
}

// claimAll claims side by side, so as to share a commit, and returns how soon a batch falls due.
func (d *Dispatcher) claimAll(shares map[*want]int) time.Duration {
	next := d.interval()
	var claims sync.WaitGroup
	for w, limit := range shares {
		claims.Go(func() {
			if again := d.claim(w, limit); again > 0 {
				d.locked(func() { next = min(next, again) })
			}
		})
	}
	claims.Wait()
	return next
}

// claim passes any failure to the worker, whose next session frees what may have been leased in spite of it.
func (d *Dispatcher) claim(w *want, limit int) time.Duration {
	s := w.session
	ctx, cancel := context.WithTimeout(d.open, d.options.LeaseTimeout)
	defer cancel()
	ahead := 0
	if s.Handler != "" { // which asks for more than its capacity once its subtasks prove quick
		d.locked(func() { ahead = max(limit+len(s.held)-s.Capacity, 0) })
	}
	leases, again, err := d.store.Claim(ctx, s.stored, convert.All(s.offers, func(o store.Offer) store.Offer {
		o.Urgent, o.Ahead = w.urgent, ahead
		return o
	}), limit)
	abandoned := false
	d.locked(func() {
		if w.claiming = false; len(leases) > 0 || err != nil || s.notifier.Orders().Any() {
			abandoned = !s.answer(w, leases, err)
		}
	})
	if abandoned && len(leases) > 0 {
		_, err = d.store.Report(ctx, s.ID, convert.All(leases, func(l store.Lease) runner.Result {
			return runner.Result{ID: l.ID, Attempt: l.Attempt, Failure: runner.Interrupted}
		}))
	}
	if err != nil {
		s.notifier.End(err)
	}
	return again
}
