package pool

import (
	"context"
	"errors"
	"io"
	"slices"

	"lockstep/rank"
	"lockstep/runner"
	"lockstep/source/feed"
	"lockstep/source/worker"
)

var errLeft = errors.New("this worker has left the pool")

// Member is one worker's view of a Pool.
type Member struct {
	workerLoad
	rank    int // of its lead
	pool    *Pool
	local   bool
	account Account
	cancels chan string

	present context.Context // until it leaves or the pool stops
	depart  context.CancelFunc
	left    bool
}

var _ interface {
	rank.Source
	rank.Canceller
} = (*Member)(nil)

// Join adds a worker that lives and dies with the pool's process. Its failure
// stops the pool, and its Fetch returns a failure of the source.
func (p *Pool) Join(w feed.Profile) *Member { return p.join(w, nil) }

// join adds a worker in another process, or without a notifier a local one.
func (p *Pool) join(w feed.Profile, notifier *worker.Notifier) *Member {
	m := &Member{workerLoad: newWorkerLoad(w.Slots, w.Capacity), rank: w.Rank, pool: p, local: notifier == nil, cancels: make(chan string)}
	m.present, m.depart = context.WithCancel(p.stopping)
	m.cancel = func(leases ...worker.Lease) { go worker.SendIDs(m.present, m.cancels, leases) }
	if notifier != nil {
		m.cancel = notifier.Cancel
	}
	p.update(func() {
		p.members = append(p.members, m)
		p.queue.workers = append(p.queue.workers, &m.workerLoad)
	})
	return m
}

// Fetch implements rank.Source. It returns io.EOF only once no worker holds anything.
func (m *Member) Fetch(ctx context.Context, limit int) (subtasks []runner.Subtask, err error) {
	p := m.pool
	ended := p.await(ctx, func() bool {
		switch {
		case m.left:
			err = errLeft
		case p.stopping.Err() != nil:
			if m.local {
				err = p.err
			}
		case p.settled():
			err = io.EOF
		default:
			for bytes := 0; len(m.unsent) > 0 && len(subtasks) < limit && bytes < worker.MessageBytes; m.unsent = m.unsent[1:] {
				t := m.unsent[0]
				s := t.Subtask
				t.sent, s.Attempt = true, t.lease
				subtasks, bytes = append(subtasks, s), bytes+len(s.Payload)
			}
		}
		return err != nil || len(subtasks) > 0
	})
	if ended != nil {
		return nil, ended
	}
	return subtasks, err
}

// Report implements rank.Source. A worker that reports a subtask as interrupted
// or as failed with its ranks gets no more, and the subtask goes to another.
func (m *Member) Report(results []runner.Result) error {
	p := m.pool
	return p.store(func(o *outcome) {
		for _, r := range slices.Backward(results) { // putBack reverses them again
			t := p.queue.leased(&m.workerLoad, r.ID, r.Attempt)
			crashed := r.Failure != nil && r.Failure.Code == runner.CodeRankFailed
			switch {
			case t == nil:
			case crashed && m.local:
				p.stop(nil)
				o.results = append(o.results, p.queue.remove(t, r))
			case crashed || r.Failure != nil && r.Failure.Code == runner.CodeInterrupted:
				p.queue.dismiss(&m.workerLoad)
				p.retry(t, crashed, o)
			default:
				m.account.Results++
				o.results = append(o.results, p.queue.remove(t, r))
			}
		}
		slices.Reverse(o.results)
	})
}

// leave ends the member's leases. Unless it has said that it was stopping, the lost ones count as a crash.
func (m *Member) leave(lost func(worker.Lease) bool) error {
	m.depart()
	p := m.pool
	return p.store(func(o *outcome) {
		crashed := !m.dismissed
		m.left = true
		p.queue.dismiss(&m.workerLoad)
		for _, t := range slices.Backward(p.queue.heldBy(&m.workerLoad)) {
			p.retry(t, crashed && lost(worker.Lease{ID: t.ID, Attempt: t.lease}), o)
		}
	})
}

// Cancels implements rank.Canceller.
func (m *Member) Cancels() <-chan string { return m.cancels }

// used records the member's total so far. Totals may arrive out of order.
func (m *Member) used(u runner.Usage) {
	m.pool.mu.Lock()
	defer m.pool.mu.Unlock()
	a := &m.account
	a.PromptTokens, a.OutputTokens = max(a.PromptTokens, u.PromptTokens), max(a.OutputTokens, u.OutputTokens)
}
