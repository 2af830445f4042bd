package lightx2v

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"lockstep/internal/feed"
	"lockstep/internal/retry"
	"lockstep/internal/wake"
	"lockstep/runner"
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

// lease is a subtask from its fetch until the server has its report.
type lease struct {
	subtask
	id        string
	folders   []string        // the inputs that are directories
	ours      context.Context // ends when the server is to hear no more of it
	disown    context.CancelFunc
	withdrawn atomic.Bool

	once sync.Once
	err  error // of its report, after once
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

func fatal(err error) error { return &feed.Error{Refused: errors.Is(err, errKey), Err: err} }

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
	l := &lease{subtask: s}
	l.folders = l.resolveFiles()
	l.ours, l.disown = context.WithCancel(q.open)
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, old := range q.held {
		// It was cancelled and resumed. The server has no attempt numbers, and would take the old report for the new.
		if old.ticket == l.ticket {
			old.disown()
		}
	}
	q.fetched++
	l.id = fmt.Sprint(s.Task, "#", q.fetched)
	q.held[l.id] = l
	q.Retry.Log.Debug("fetched", "task", l.Task, "worker", l.Worker)
	go q.keepAlive(l)
	return l
}

// keepAlive pings for as long as the lease lasts, whatever the ranks are doing.
func (q *queue) keepAlive(l *lease) {
	for tick := time.Tick(q.PingInterval); l.ours.Err() == nil && !l.withdrawn.Load(); {
		_ = retry.Policy{Log: q.Retry.Log}.Do(l.ours, "ping task "+l.Task, func() error {
			withdrawn, err := q.ping(l.ours, l.ticket)
			l.withdrawn.Store(withdrawn)
			return err
		}) // it fails only when the lease has ended
		if !l.withdrawn.Load() {
			select {
			case <-tick:
			case <-l.ours.Done():
			}
		}
	}
	// The ranks forget a cancel that comes long before its subtask, so it is repeated.
	for ; q.find(l.id) != nil; time.Sleep(pollSpacing) {
		select {
		case q.cancels <- l.id:
		case <-q.open.Done():
			return
		}
	}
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

func (q *queue) end(l *lease, failure *runner.Failure) (err error) {
	if failure != nil {
		q.Retry.Log.Warn("subtask failed", "task", l.Task, "worker", l.Worker, "cause", brief(failure.Message))
	} else {
		q.Retry.Log.Info("subtask succeeded", "task", l.Task, "worker", l.Worker)
	}
	err = q.Retry.Do(l.ours, "report task "+l.Task, func() error {
		if err := q.report(l.ours, l.ticket, failure); !l.withdrawn.Load() {
			return err
		}
		return nil // the server may have deleted the task, and would then fail this call for ever
	})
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
