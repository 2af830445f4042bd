// Package pool shares the one source of a run among its replicas.
//
// It lives in the owner's process. The owner's own replica is a Member, and the others
// are each a worker.Client, for which the Pool is a worker.Dispatcher.
package pool

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"lockstep/internal/guard"
	"lockstep/rank"
	"lockstep/runner"
	"lockstep/source/worker"
)

// The pool reads ahead by its workers' capacity, within these bounds.
const (
	fewestAhead    = 256
	mostBytesAhead = 64 << 20
)

// Requeuer is a source that wants to hear of crashes. A pool retries the subtasks of any other source by itself.
type Requeuer interface {
	// Requeue takes back, in place of Report, subtasks whose worker failed. Fetch may return them again, even after io.EOF.
	Requeue(subtasks []runner.Subtask) error
}

// Options configures a Pool.
type Options struct {
	// Workers is how many are expected. No worker holds more than its share of what is left.
	Workers int
	// Gather is how long work is held back for them all to join.
	Gather time.Duration
	// Key is equal for payloads that one worker runs more cheaply than two, or 0. It may be nil.
	Key func(payload []byte) uint64
}

// Pool shares one source among workers, by load and by key, and owns it until Close. A worker that fails,
// leaves or falls silent loses its leases to the others. Only a failure of the source fails the pool.
// Its methods may be called from any goroutine.
type Pool struct {
	options Options
	source  rank.Source

	stopping   context.Context // its cause is the source's failure, if that came first
	stop       context.CancelCauseFunc
	background sync.WaitGroup

	// storing is held, before mu, from the end of a lease until the source has heard of it.
	// mu is never held over a call of the source, so stalled storage delays only reports.
	storing sync.Mutex

	mu        guard.Mutex
	queue     *queue
	members   []*Member // all that ever joined
	gathering bool
	unstored  bool // some call of the source is under way with subtasks that the queue has dropped
	drained   bool // the source returned io.EOF, and has taken nothing back since
	requeues  int
	err       error // the source's first failure
}

// New starts to read from source.
func New(source rank.Source, o Options) *Pool {
	p := &Pool{options: o, source: source, queue: newQueue(o.Workers), gathering: true}
	p.stopping, p.stop = context.WithCancelCause(context.Background())
	p.background.Go(p.feed)
	p.background.Go(func() {
		select {
		case <-time.After(o.Gather):
			p.update(func() { p.gathering = false })
		case <-p.stopping.Done():
		}
	})
	if c, ok := source.(rank.Canceller); ok {
		p.background.Go(func() { p.passCancels(c.Cancels()) })
	}
	return p
}

// update makes a change under the lock, and then all that follows from it.
func (p *Pool) update(change func()) {
	p.mu.Update(func() {
		change()
		p.gathering = p.gathering && len(p.queue.workers) < p.options.Workers
		if !p.gathering && p.stopping.Err() == nil {
			p.queue.deal()
		}
	})
}

// await does not call ready once ctx has ended.
func (p *Pool) await(ctx context.Context, ready func() bool) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	return p.mu.Await(ctx, context.Background(), ready)
}

func (p *Pool) feed() {
	var room, requeues int
	hasRoom := func() bool {
		capacity := 0
		for _, w := range p.queue.workers {
			capacity += w.Capacity
		}
		room, requeues = max(capacity, fewestAhead)-p.queue.waiting.Len(), p.requeues
		return room > 0 && p.queue.bytes < mostBytesAhead && !p.drained
	}
	for p.await(p.stopping, hasRoom) == nil {
		subtasks, err := p.source.Fetch(p.stopping, room)
		keys := make([]uint64, len(subtasks))
		for i := 0; i < len(keys) && p.options.Key != nil; i++ {
			keys[i] = p.options.Key(subtasks[i].Payload)
		}
		p.update(func() {
			for i, s := range subtasks {
				p.queue.add(s, keys[i])
			}
			p.queue.scarce = len(subtasks) < room
			if errors.Is(err, io.EOF) {
				p.drained = requeues == p.requeues
			} else if p.stopping.Err() == nil {
				p.fail(err)
			}
		})
	}
}

// fail keeps the source's first error, if err is one. It needs the lock.
func (p *Pool) fail(err error) {
	if err != nil && p.err == nil {
		p.err = err
		p.stop(err)
	}
}

// settled reports whether every subtask that there will ever be is stored. It needs the lock.
func (p *Pool) settled() bool {
	return p.drained && len(p.queue.tickets) == 0 && !p.unstored && p.stopping.Err() == nil
}

// outcome is what the source is to hear.
type outcome struct {
	results []runner.Result
	lost    []runner.Subtask
}

// store calls decide under the lock, and tells the source its outcome.
func (p *Pool) store(decide func(*outcome)) (err error) {
	p.storing.Lock()
	defer p.storing.Unlock()
	var o outcome
	p.update(func() {
		decide(&o)
		p.unstored = true
	})
	if len(o.results) > 0 {
		err = p.source.Report(o.results)
	}
	if len(o.lost) > 0 && err == nil {
		err = p.source.(Requeuer).Requeue(o.lost)
	}
	p.update(func() {
		p.unstored = false
		if len(o.lost) > 0 {
			p.drained = false
			p.requeues++
		}
		p.fail(err)
	})
	return err
}

// retry ends a lease without a result. It needs the lock.
func (p *Pool) retry(t *ticket, crashed bool, o *outcome) {
	_, wantsCrashes := p.source.(Requeuer)
	switch {
	case t.cancelled:
		o.results = append(o.results, p.queue.remove(t, runner.Result{Failure: runner.Cancelled}))
	case crashed && wantsCrashes && p.stopping.Err() == nil:
		p.queue.remove(t, runner.Result{})
		o.lost = append(o.lost, t.Subtask)
	default:
		p.queue.putBack(t)
	}
}

func (p *Pool) passCancels(ids <-chan string) {
	for {
		select {
		case <-p.stopping.Done():
			return
		case id := <-ids:
			_ = p.store(func(o *outcome) { // a failure stops the pool
				switch t := p.queue.tickets[id]; {
				case t == nil:
				case t.holder != nil && t.sent:
					t.cancelled = true
					t.holder.cancel(worker.Lease{ID: id, Attempt: t.lease})
				default:
					o.results = append(o.results, p.queue.remove(t, runner.Result{Failure: runner.Cancelled}))
				}
			})
		}
	}
}

// Stop ends the leasing, and asks the workers elsewhere to report what they hold and leave.
func (p *Pool) Stop() { p.update(func() { p.stop(nil) }) }

// Close stops the pool and gives its workers grace to report. It then reports all
// that is unfinished as interrupted, and returns the source's first failure.
func (p *Pool) Close(grace time.Duration) error {
	p.Stop()
	p.background.Wait()
	ctx, cancel := context.WithTimeout(context.Background(), grace)
	defer cancel()
	_ = p.await(ctx, func() bool { return !p.queue.anySent() }) // the late ones are reported for
	_ = p.store(func(o *outcome) {                              // p.err keeps it
		for _, t := range p.queue.clear() {
			o.results = append(o.results, runner.Result{ID: t.ID, Attempt: t.Attempt, Failure: runner.Interrupted})
		}
	})
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.err
}

// Account is what the workers at one rank have done, over all their sessions.
type Account struct {
	Results int
	runner.Usage
}

// Accounts lists the work done so far, by the rank of a worker's lead.
func (p *Pool) Accounts() map[int]Account {
	p.mu.Lock()
	defer p.mu.Unlock()
	accounts := map[int]Account{}
	for _, m := range p.members {
		a := accounts[m.rank]
		a.Results += m.account.Results
		a.PromptTokens += m.account.PromptTokens
		a.OutputTokens += m.account.OutputTokens
		accounts[m.rank] = a
	}
	return accounts
}
