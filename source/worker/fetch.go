package worker

import (
	"context"
	"io"
	"maps"
	"slices"
	"time"

	"lockstep/internal/convert"
	"lockstep/runner"
	"lockstep/source/worker/workerpb"
)

// earlyCancelLife is how long a cancel waits for a subtask that it may have overtaken.
const earlyCancelLife = time.Minute

// holding is a lease that a Client has fetched.
type holding struct {
	Lease
	stream   bool
	partials int64 // sent so far
	revoked  bool
}

// Fetch implements rank.Source.
func (c *Client) Fetch(ctx context.Context, limit int) ([]runner.Subtask, error) {
	return c.fetch(ctx, ordinary, limit)
}

// FetchUrgent implements rank.UrgentSource.
func (c *Client) FetchUrgent(ctx context.Context, limit int) ([]runner.Subtask, error) {
	if !c.lasting() {
		return nil, io.EOF
	}
	return c.fetch(ctx, urgent, limit)
}

func (c *Client) fetch(ctx context.Context, lane, limit int) ([]runner.Subtask, error) {
	if c.Orders().Any() {
		return nil, io.EOF
	}
	var subtasks []runner.Subtask
	var holdings []*holding
	err := c.call(ctx, func(ctx context.Context, l *link) error {
		c.fetching.RLock()
		defer c.fetching.RUnlock()
		answer, err := l.Fetch(ctx, &workerpb.FetchRequest{Session: l.session, Sequence: l.answers[lane], Limit: int64(limit), Urgent: lane == urgent})
		if err != nil {
			return err
		}
		l.answers[lane]++
		subtasks = convert.All(answer.GetSubtasks(), decodeSubtask)
		c.mu.Update(func() {
			c.obey(answer.GetOrders())
			holdings = convert.All(subtasks, c.hold)
		})
		return nil
	})
	switch {
	case err != nil:
		return nil, err
	case len(subtasks) == 0:
		return nil, io.EOF
	}
	return c.handOver(ctx, subtasks, holdings)
}

// hold records a new lease, which ends any older one of the same subtask. It needs the lock.
func (c *Client) hold(s runner.Subtask) *holding {
	h := &holding{Lease: Lease{s.ID, s.Attempt}, stream: s.Stream}
	_, h.revoked = c.early[h.Lease]
	c.held[h.Lease] = h
	if other := c.running[s.ID]; other != nil && other.Attempt < h.Attempt {
		c.revoke([]Lease{other.Lease})
	}
	return h
}

// handOver waits until the caller has reported the older attempts at these subtasks, since it knows them by id alone.
func (c *Client) handOver(ctx context.Context, subtasks []runner.Subtask, holdings []*holding) ([]runner.Subtask, error) {
	err := c.await(ctx, func() bool {
		if slices.ContainsFunc(holdings, func(h *holding) bool { return c.running[h.ID] != nil }) {
			return false
		}
		var revoked []Lease
		for _, h := range holdings {
			if c.running[h.ID] = h; h.revoked {
				revoked = append(revoked, h.Lease)
			}
		}
		c.passOn(revoked)
		return true
	})
	if err != nil {
		c.mu.Update(func() {
			for _, h := range holdings {
				c.results = append(c.results, encodeResult(runner.Result{ID: h.ID, Attempt: h.Attempt, Failure: runner.Interrupted}))
			}
		})
		return nil, err
	}
	return subtasks, nil
}

// revoke has the caller drop the subtasks of leases that have ended. It needs the lock.
func (c *Client) revoke(leases []Lease) {
	now := time.Now()
	maps.DeleteFunc(c.early, func(_ Lease, since time.Time) bool { return now.Sub(since) > earlyCancelLife })
	var running []Lease
	for _, l := range leases {
		h := c.held[l]
		if h == nil {
			c.early[l] = now
			continue
		}
		if !h.revoked && c.running[l.ID] == h {
			running = append(running, l)
		}
		h.revoked = true
	}
	c.passOn(running)
}

func (c *Client) passOn(revoked []Lease) {
	if len(revoked) > 0 {
		go SendIDs(c.alive, c.cancels, revoked)
	}
}
