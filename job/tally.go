package job

import (
	"context"
	"sync"

	"lockstep/rank"
	"lockstep/runner"
)

// fetcher is Fetch or FetchUrgent.
type fetcher func(ctx context.Context, limit int) ([]runner.Subtask, error)

// tally is a source that knows whether its lead still has anything to report.
type tally struct {
	rank.Relay
	opening sync.Mutex // held while Source is made

	mu   sync.Mutex
	owed int   // subtasks not yet reported, and calls of Fetch under way
	err  error // of a report
}

func (t *tally) add(n int, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.owed += n
	if t.err == nil {
		t.err = err
	}
}

func (t *tally) Fetch(ctx context.Context, limit int) ([]runner.Subtask, error) {
	return t.count(ctx, limit, t.Source.Fetch)
}

func (t *tally) FetchUrgent(ctx context.Context, limit int) ([]runner.Subtask, error) {
	return t.count(ctx, limit, t.Relay.FetchUrgent)
}

func (t *tally) count(ctx context.Context, limit int, fetch fetcher) ([]runner.Subtask, error) {
	t.add(1, nil)
	subtasks, err := fetch(ctx, limit)
	t.add(len(subtasks)-1, nil)
	return subtasks, err
}

func (t *tally) Report(results []runner.Result) error {
	err := t.Source.Report(results)
	t.add(-len(results), err)
	return err
}

// idle also returns the first failure to report.
func (t *tally) idle() (bool, error) {
	t.opening.Lock()
	defer t.opening.Unlock()
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.owed == 0, t.err
}
