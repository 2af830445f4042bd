package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"lockstep/runner"
	"lockstep/service/pipeline"
)

// maxClaimBytes ends a claim early, so that its answer stays small. The subtask that passes it is the last.
const maxClaimBytes = 8 << 20

// claim is one call of Claim.
type claim struct {
	*tx
	worker string
	room   int
	given  int // up, of its room
	leases []Lease
	bytes  int
	due    moment // of the next batch that is still filling
}

// Claim leases up to limit subtasks to a worker, by priority and then by age, but a batch's lines by their turns. It does not wait for any.
// A stage with a batch size gives one batch a call. If again is not 0, a batch falls due after that long.
func (s *Store) Claim(ctx context.Context, session Session, offers []Offer, limit int) (leases []Lease, again time.Duration, err error) {
	c, err := written(ctx, s, func(t *tx) (*claim, error) {
		c := &claim{tx: t, worker: session.Worker, room: limit}
		reply, err := t.reply(session)
		if reply.Gone && err == nil {
			err = refuse(ErrSession, "the session of worker %s has ended", session.Worker)
		}
		if reply.Orders.Any() || err != nil {
			return c, err
		}
		return c, c.fill(offers)
	})
	if err != nil {
		return nil, 0, err
	}
	if c.due != 0 {
		again = c.due.time().Sub(c.now.time())
	}
	return c.leases, again, nil
}

// match is a lane that a worker can serve.
type match struct {
	*lane
	fingerprint string
	ahead       int
}

// canWait reports whether a subtask may be leased well before its turn: no timeout runs meanwhile,
// no file is fetched, no limited lease is tied up, and a crash does not take its only attempt.
func canWait(s *pipeline.Stage) bool {
	return s.Timeout == 0 && len(s.Inputs)+len(s.Outputs) == 0 && s.Concurrency == 0 && s.Retries > 0
}

func (c *claim) matches(offers []Offer) (matches []match, err error) {
	if err := c.loadLanes(); err != nil {
		return nil, err
	}
	var ids []int64
	for _, l := range c.lanes {
		if i := slices.IndexFunc(offers, l.suits); i >= 0 && l.queued() > 0 {
			matches, ids = append(matches, match{l, offers[i].Fingerprint, offers[i].Ahead}), append(ids, l.id)
		}
	}
	if len(matches) < 2 {
		return matches, nil
	}
	oldest := map[int64]int64{}
	err = c.query(c.ctx, selectOldest, []any{ids}, func(r row) error {
		var id, subtask int64
		err := r.Scan(&id, &subtask)
		oldest[id] = subtask
		return err
	})
	slices.SortFunc(matches, func(a, b match) int {
		return cmp.Or(cmp.Compare(b.priority, a.priority), cmp.Compare(oldest[a.id], oldest[b.id]), cmp.Compare(a.id, b.id))
	})
	return matches, err
}

func (l *lane) suits(o Offer) bool {
	return o.Runner == l.stage().Runner && o.Fits(l.fingerprint) && (!o.Urgent || l.interactive())
}

func (c *claim) fill(offers []Offer) error {
	matches, err := c.matches(offers)
	if err != nil || len(matches) == 0 {
		return err
	}
	if isolated, err := c.isolate(matches); err != nil {
		return err
	} else if isolated {
		matches = slices.DeleteFunc(matches, func(m match) bool { return !m.interactive() })
	}
	for _, m := range matches {
		if !canWait(m.stage()) && c.roomIn(m.lane) > 0 {
			// The room ahead is given up for later lanes too, whose work could keep this one's out for ever.
			c.room, c.given = c.room-max(m.ahead-c.given, 0), max(m.ahead, c.given)
		}
		if m.counts[suspect] > 0 && c.roomIn(m.lane) > 0 {
			if err := c.takeSuspect(m); err != nil {
				return err
			}
		}
		n, stage := c.roomIn(m.lane), m.stage()
		if n <= 0 || m.counts[ready] == 0 {
			continue
		}
		if stage.BatchSize > 0 {
			if len(c.leases) > 0 {
				return nil // the batch goes whole, in the next claim
			}
			n = min(n, stage.BatchSize)
		}
		front, err := c.front(m.lane, `s.state = `+sqlReady, n)
		if err != nil {
			return err
		}
		if len(front) > 0 && m.counts[ready] < n {
			due := slices.MinFunc(front, func(a, b candidate) int { return cmp.Compare(a.queued, b.queued) }).queued.add(stage.BatchDeadline)
			if stage.BatchDeadline > 0 && due > c.now {
				c.due = min(due, cmp.Or(c.due, due))
				continue
			}
		}
		if err := c.lease(m, ready, front); err != nil || stage.BatchSize > 0 {
			return err
		}
	}
	return nil
}

// roomIn is how many more of a lane's subtasks the claim may take.
func (c *claim) roomIn(l *lane) int {
	free := l.stage().Concurrency
	switch {
	case c.bytes >= maxClaimBytes:
		return 0
	case free == 0:
		return c.room
	}
	for _, other := range c.lanes {
		if other.pipeline.Name == l.pipeline.Name && other.stage().Name == l.stage().Name {
			free -= other.counts[running]
		}
	}
	return min(c.room, free)
}

var (
	// selectOldest gives each lane's next subtask, whose id stands for the age of the lane's work.
	selectOldest = `SELECT l.id, COALESCE((SELECT s.id FROM subtasks s WHERE s.lane BETWEEN l.id AND l.id AND s.state = ` + sqlReady + `
		ORDER BY s.lane, s.turn, s.id LIMIT 1), 0) FROM lanes l WHERE l.id IN $1`
	selectFront = `SELECT s.id, s.attempt, s.queued, t.created, t.listener, t.salt, t.inputs, t.params FROM subtasks s LEFT JOIN tasks t ON t.id = s.id / 64
		WHERE s.lane BETWEEN $1 AND $1 AND %s ORDER BY s.lane, s.turn, s.id LIMIT $2`
)

var errEnough = errors.New("enough rows")

func (c *claim) front(l *lane, where string, n int) (front []candidate, err error) {
	err = c.query(c.ctx, fmt.Sprintf(selectFront, where), []any{l.id, n}, func(r row) error {
		var s candidate
		if err := r.Scan((*int64)(&s.id), &s.attempt, (*int64)(&s.queued), (*int64)(&s.created), &s.listener, &s.salt, &s.inputs, &s.params); err != nil {
			return err
		}
		front = append(front, s)
		if c.bytes += len(s.params); c.bytes >= maxClaimBytes && l.stage().BatchSize == 0 {
			return errEnough
		}
		return nil
	})
	if errors.Is(err, errEnough) {
		err = nil
	}
	return front, err
}

func (c *claim) lease(m match, from state, front []candidate) error {
	stage := m.stage()
	var deadline moment
	if stage.Timeout > 0 {
		deadline = c.now.add(stage.Timeout)
	}
	ids := make([]int64, len(front))
	for i, s := range front {
		ids[i] = int64(s.id)
	}
	c.exec(`UPDATE subtasks SET state = `+sqlRunning+`, attempt = attempt + 1, worker = $2, started = $3, deadline = $4 WHERE id IN $1`,
		ids, c.worker, c.now, deadline)
	m.count(from, -len(front))
	m.count(running, len(front))
	if m.batch != "" {
		m.lane.fingerprint = m.fingerprint
	}
	c.leases = slices.Grow(c.leases, len(front))
	for _, s := range front {
		s.attempt++
		l, results, err := s.describe(c.ctx, c, m.pipeline, m.priority)
		if err != nil {
			return err
		}
		var failure *runner.Failure
		l.Payload, failure = m.pipeline.Payload(m.index, s.params, results)
		if len(l.Payload) > maxPayloadBytes {
			failure = &runner.Failure{Code: CodePayloadTooLarge, Invalid: true,
				Message: fmt.Sprintf("stage %s reads over %d GiB from the stages before it; pass large values as files", stage.Name, maxPayloadBytes>>30)}
		}
		if failure == nil {
			l.Payload = stage.Dated(l.Payload, s.created.time())
			c.leases, c.room = append(c.leases, l), c.room-1
			c.bytes += max(0, len(l.Payload)-len(s.params))
			continue
		}
		// An earlier stage did not give what this one reads.
		rows, err := c.subtasks(`id = $1`, int64(s.id))
		if err == nil {
			err = c.conclude(&rows[0], nil, failure)
		}
		if err != nil {
			return err
		}
		c.news.Ready = include(c.news.Ready, stage.Runner) // the worker has room for the next
	}
	return nil
}
