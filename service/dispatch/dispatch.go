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

// want is a fetch that waits. The coordinator's lock guards it until done is closed.
type want struct {
	seat     *seat
	urgent   bool
	limit    int
	claiming bool // the store is being asked for it

	done     chan struct{}
	subtasks []runner.Subtask
	err      error
}

// Fetch implements rank.Source.
func (s *seat) Fetch(ctx context.Context, limit int) ([]runner.Subtask, error) {
	return s.fetch(ctx, limit, false)
}

// FetchUrgent implements rank.UrgentSource.
func (s *seat) FetchUrgent(ctx context.Context, limit int) ([]runner.Subtask, error) {
	return s.fetch(ctx, limit, true)
}

func (s *seat) fetch(ctx context.Context, limit int, urgent bool) ([]runner.Subtask, error) {
	w := &want{seat: s, urgent: urgent, limit: limit, done: make(chan struct{})}
	s.c.locked(func() {
		if s.wants[urgent] = w; s.line.Orders().Any() {
			s.answer(w, nil, nil)
		}
	})
	s.c.work.Raise()
	defer context.AfterFunc(ctx, func() {
		s.c.locked(func() { s.answer(w, nil, ctx.Err()) })
		s.c.work.Raise() // its share may go to another
	})()
	<-w.done
	if w.err == nil && len(w.subtasks) == 0 {
		return nil, io.EOF
	}
	return w.subtasks, w.err
}

// answer ends a fetch, and reports whether it was still waiting. It needs the lock.
func (s *seat) answer(w *want, leases []store.Lease, err error) bool {
	if s.wants[w.urgent] != w {
		return false
	}
	delete(s.wants, w.urgent)
	for _, l := range leases {
		s.hold(l)
	}
	s.c.counts.Leased += int64(len(leases))
	w.subtasks, w.err = convert.All(leases, forWorker), err
	close(w.done)
	return true
}

// dispatch answers fetches. Every commit that makes work ready wakes it, so
// its clock matters only for batching deadlines and for news that was missed.
func (c *Coordinator) dispatch() {
	for next := c.interval(); c.rest(c.work, next); {
		next = c.interval()
		// What one worker may not claim, another may: go on until all that could have been tried.
		for tried := map[*want]bool{}; ; {
			shares := c.plan(tried)
			if len(shares) == 0 {
				break
			}
			next = min(next, c.claimAll(shares))
		}
	}
}

// plan chooses the next claims among the fetches that have not been tried.
func (c *Coordinator) plan(tried map[*want]bool) map[*want]int {
	untried := func() (wants []*want) {
		for _, s := range c.joined() {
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
	if c.locked(func() { wants = untried() }); len(wants) == 0 || len(tried) > 0 && len(c.work) > 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(c.open, c.options.LeaseTimeout)
	defer cancel()
	queues, err := c.store.Queues(ctx)
	if err != nil {
		return nil // the keeper tells of a store that fails
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	wants = untried()
	takers := convert.All(wants, func(w *want) taker {
		return taker{offers: w.seat.offers, urgent: w.urgent, room: w.limit, load: len(w.seat.held), slots: max(w.seat.Slots, 1)}
	})
	shares := map[*want]int{}
	for i, n := range deal(queues, takers, c.fleet) {
		if w := wants[i]; n > 0 {
			shares[w], tried[w], w.claiming = n, true, true
		}
	}
	return shares
}

// claimAll claims side by side, so as to share a commit, and returns how soon a batch falls due.
func (c *Coordinator) claimAll(shares map[*want]int) time.Duration {
	next := c.interval()
	var claims sync.WaitGroup
	for w, limit := range shares {
		claims.Go(func() {
			if again := c.claim(w, limit); again > 0 {
				c.locked(func() { next = min(next, again) })
			}
		})
	}
	claims.Wait()
	return next
}

// claim passes any failure to the worker, whose next session frees what may have been leased in spite of it.
func (c *Coordinator) claim(w *want, limit int) time.Duration {
	s := w.seat
	ctx, cancel := context.WithTimeout(c.open, c.options.LeaseTimeout)
	defer cancel()
	ahead := 0
	if s.Handler != "" { // which asks for more than its capacity once its subtasks prove quick
		c.locked(func() { ahead = max(limit+len(s.held)-s.Capacity, 0) })
	}
	leases, again, err := c.store.Claim(ctx, s.session, convert.All(s.offers, func(o store.Offer) store.Offer {
		o.Urgent, o.Ahead = w.urgent, ahead
		return o
	}), limit)
	abandoned := false
	c.locked(func() {
		if w.claiming = false; len(leases) > 0 || err != nil || s.line.Orders().Any() {
			abandoned = !s.answer(w, leases, err)
		}
	})
	if abandoned && len(leases) > 0 {
		_, err = c.store.Report(ctx, s.ID, convert.All(leases, func(l store.Lease) runner.Result {
			return runner.Result{ID: l.ID, Attempt: l.Attempt, Failure: runner.Interrupted}
		}))
	}
	if err != nil {
		s.line.End(err)
	}
	return again
}
