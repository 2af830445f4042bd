package store

import (
	"slices"

	"lockstep/runner"
)

// A crash ends all of a worker's leases, and nothing says which of them caused it. These rules keep
// the others, of which many may only have been fetched ahead, from failing for good on its account.
// Package runner/crash says why they differ from those of a run.

// The values of a subtask's crashed.
const (
	// suspected: a crash has left it one attempt. A worker gets one such subtask at a time, beside other work.
	suspected = 1
	// pardoned: a crash took that attempt too, while its worker held others. It gets one more, alone.
	pardoned = 2
)

func isCrash(f *runner.Failure) bool {
	return f != nil && (f.Code == runner.CodeRankFailed || f.Code == CodeWorkerLost)
}

// pardon comes before conclude, for a lease whose worker held others. It gives back a last attempt that f is
// about to take by a crash, once. A stage without retries must not run twice, and an interactive request cannot wait.
func (s *subtask) pardon(f *runner.Failure) {
	retries := s.lane.stage().Retries
	if isCrash(f) && s.crashed < pardoned && s.used == retries && retries > 0 && !s.lane.interactive() {
		s.used, s.crashed = s.used-1, pardoned
	}
}

func (l *lane) interactive() bool { return l.priority == MaxPriority }

// isolate gives a pardoned subtask to a worker that holds nothing. It reports whether the worker is to get only
// interactive requests, as it is while it has such a subtask, and while one waits for it to finish what it holds.
func (c *claim) isolate(matches []match) (bool, error) {
	rows, err := c.subtasks(`crashed = ` + sqlPardoned + ` AND state < ` + sqlSucceeded)
	if err != nil || slices.ContainsFunc(rows, func(s subtask) bool { return s.state == running && s.worker == c.worker }) {
		return true, err
	}
	i := slices.IndexFunc(matches, func(m match) bool {
		return slices.ContainsFunc(rows, func(s subtask) bool { return s.state == suspect && s.lane == m.lane }) && c.roomIn(m.lane) > 0
	})
	if i < 0 {
		return false, nil
	}
	held, err := c.tx.leases(c.worker)
	if err != nil || slices.ContainsFunc(held, func(s subtask) bool { return !s.lane.interactive() }) {
		return true, err
	}
	return true, c.takeOne(matches[i], `s.state = `+sqlSuspect+` AND s.crashed = `+sqlPardoned)
}

// takeSuspect gives the worker a suspected subtask, unless it has one.
func (c *claim) takeSuspect(m match) error {
	var held int
	err := c.query(c.ctx, `SELECT COUNT(*) FROM subtasks WHERE worker = $1 AND state = `+sqlRunning+` AND crashed = `+sqlSuspected, []any{c.worker}, into(&held))
	if err != nil || held > 0 {
		return err
	}
	return c.takeOne(m, `s.state = `+sqlSuspect)
}

func (c *claim) takeOne(m match, where string) error {
	front, err := c.front(m.lane, where, 1)
	if err != nil {
		return err
	}
	return c.lease(m, suspect, front)
}
