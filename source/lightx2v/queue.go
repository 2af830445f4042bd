package lightx2v

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"lockstep/internal/wake"
	"lockstep/runner"
	"lockstep/source/feed"
)

const (
	closePatience = 5 * time.Second
	// pollSpacing bounds the rate of fetches from a server that answers at once with nothing.
	pollSpacing = 100 * time.Millisecond
)

// queue is a rank.Source whose subtasks name their files as the server does.
type queue struct {
	*api
	polling context.Context // of the Fetch in progress
	open    context.Context
	stop    context.CancelFunc
	cancels chan string
	room    wake.Signal // raised when a lease ends

	mu      sync.Mutex
	held    map[string]*lease
	fetched int
}

func newQueue(f *Feed, identity string) *queue {
	q := &queue{api: newAPI(f, identity), cancels: make(chan string), room: wake.New(), held: map[string]*lease{}}
	q.open, q.stop = context.WithCancel(context.Background())
	return q
}

func (q *queue) Cancels() <-chan string { return q.cancels }

func (q *queue) leases() []*lease {
	q.mu.Lock()
	defer q.mu.Unlock()
	return slices.Collect(maps.Values(q.held))
}

// find returns nil once the lease has ended.
func (q *queue) find(id string) *lease {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.held[id]
}

func (q *queue) Fetch(_ context.Context, limit int) ([]runner.Subtask, error) {
	for ctx := q.polling; ctx.Err() == nil; {
		most := min(limit, q.MaxBatch-len(q.leases()))
		if most <= 0 {
			select {
			case <-q.room:
			case <-ctx.Done():
			}
			continue
		}
		spaced := time.After(pollSpacing)
		var sent []subtask
		if err := q.Retry.Do(ctx, "fetch subtasks", func() (err error) { sent, err = q.fetch(ctx, most); return err }); err != nil {
			return nil, cmp.Or(ctx.Err(), fatal(err))
		}
		if subtasks, err := q.admit(sent, most); len(subtasks) > 0 || err != nil {
			return subtasks, err
		}
		<-spaced
	}
	return nil, q.polling.Err()
}

func fatal(err error) error {
	return feed.Fatal(errors.Is(err, errKey) || errors.Is(err, errQueue), err)
}

func (q *queue) admit(sent []subtask, most int) (subtasks []runner.Subtask, _ error) {
	var surplus []runner.Result
	for i, s := range sent {
		l := q.hold(s)
		if i < most {
			subtasks = append(subtasks, runner.Subtask{ID: l.id, Payload: l.Params, Inputs: l.Inputs, Outputs: l.Outputs})
		} else {
			surplus = append(surplus, runner.Result{ID: l.id, Failure: &runner.Failure{Message: "the server sent more subtasks than the worker asked for"}})
		}
	}
	return subtasks, q.Report(surplus)
}

func (q *queue) hold(s subtask) *lease {
	l := &lease{subtask: s, lost: make(chan struct{})}
	l.folders = l.resolveFiles()
	l.ours, l.disown = context.WithCancel(q.open)
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, old := range q.held {
		// It was cancelled and resumed. The server has no attempt numbers, and would take the old report for the new.
		if old.ticket == l.ticket {
			old.withdraw()
			old.disown()
		}
	}
	q.fetched++
	l.id = fmt.Sprint(s.Task, "#", q.fetched)
	q.held[l.id] = l
	q.Retry.Log.Debug("fetched", l.facts()...)
	go q.keepAlive(l)
	return l
}

// Report returns once the server has every result, or has been away too long.
func (q *queue) Report(results []runner.Result) error {
	errs := make([]error, len(results))
	var all sync.WaitGroup
	for i, r := range results {
		if l := q.find(r.ID); l != nil {
			all.Go(func() {
				l.once.Do(func() { l.err = q.end(l, r.Failure) })
				errs[i] = l.err
			})
		}
	}
	all.Wait()
	if err := cmp.Or(errs...); err != nil && q.open.Err() == nil {
		return fatal(err)
	}
	return nil
}

func (q *queue) end(l *lease, failure *runner.Failure) error {
	err := q.deliver(l, failure)
	if l.ours.Err() != nil && q.open.Err() == nil {
		err = nil
	}
	q.mu.Lock()
	delete(q.held, l.id)
	q.mu.Unlock()
	l.disown()
	q.room.Raise()
	return err
}

// close reports as failed whatever has no result yet.
func (q *queue) close() {
	defer q.stop()
	defer time.AfterFunc(closePatience, q.stop).Stop()
	leases := q.leases()
	var results []runner.Result
	for _, l := range leases {
		results = append(results, runner.Result{ID: l.id, Failure: runner.Interrupted})
	}
	_ = q.Report(results) // each lease has its error
	var lost []string
	for _, l := range leases {
		if l.once.Do(func() {}); l.err != nil {
			lost = append(lost, l.Task)
		}
	}
	if len(lost) > 0 {
		q.Retry.Log.Error("the server did not take the last reports, and will fail these tasks at its ping timeout", "tasks", lost)
	}
}
