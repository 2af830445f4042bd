package rank

import (
	"context"
	"io"

	"lockstep/runner"
)

// Source hands out subtasks and stores their results. Only the lead has one.
// One goroutine calls Fetch while another calls Report.
type Source interface {
	// Fetch returns from 1 to limit subtasks, waiting until there is one or ctx
	// ends. It returns io.EOF when there will be no more.
	Fetch(ctx context.Context, limit int) ([]runner.Subtask, error)
	// Report stores results. Each fetched subtask is reported exactly once. While it
	// lasts the ranks go on fetching and working, so a slow one gets more at a time.
	Report(results []runner.Result) error
}

// Canceller is a Source that can withdraw subtasks that it has handed out.
type Canceller interface {
	// Cancels delivers the ids of withdrawn subtasks that are not yet reported.
	// One may come a moment before the Fetch that has it returns.
	Cancels() <-chan string
}

// Listener is a Source that takes partial results.
type Listener interface {
	// Partial gets a subtask's partial results in order, and before its Report.
	// Any goroutine calls it, and it must not block.
	Partial(id string, attempt int, data []byte)
}

// UrgentSource is a Source that has interactive subtasks, which must not wait for the others to make room.
type UrgentSource interface {
	// FetchUrgent is Fetch for those alone. It runs beside Fetch, which may return them
	// too, and has as much room again. Its context ends when Fetch has returned an error.
	FetchUrgent(ctx context.Context, limit int) ([]runner.Subtask, error)
}

// Relay passes on the optional methods of a Source, whether or not it has them.
// A wrapper embeds it, and overrides what it must. One that overrides Fetch overrides FetchUrgent too.
type Relay struct{ Source }

// Cancels implements Canceller.
func (r Relay) Cancels() <-chan string {
	if c, ok := r.Source.(Canceller); ok {
		return c.Cancels()
	}
	return nil
}

// Partial implements Listener.
func (r Relay) Partial(id string, attempt int, data []byte) {
	if l, ok := r.Source.(Listener); ok {
		l.Partial(id, attempt, data)
	}
}

// FetchUrgent implements UrgentSource.
func (r Relay) FetchUrgent(ctx context.Context, limit int) ([]runner.Subtask, error) {
	if e, ok := r.Source.(UrgentSource); ok {
		return e.FetchUrgent(ctx, limit)
	}
	return nil, io.EOF
}
