package lightx2v

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"lockstep/internal/excerpt"
	"lockstep/internal/retry"
	"lockstep/runner"
)

// The server answers 500 to a ping for a subtask that has gone to another worker, as it does when its own database fails.
// So a lease is taken for lost only if that answer lasts.
const (
	// mostDenials is for the answer with no message, which is the one that a lost lease gets.
	mostDenials = 3
	// pingTimeout is for any other. By default the server fails a subtask that it has had no ping of for so long.
	pingTimeout = 30 * time.Second
)

var errWithdrawn = errors.New("the server has withdrawn the subtask, or given it to another worker")

// lease is a subtask from its fetch until the server has its report.
type lease struct {
	subtask
	id      string
	folders []string        // the inputs that are directories
	ours    context.Context // ends when the server is to hear no more of it
	disown  context.CancelFunc

	lost   chan struct{} // closed once the subtask is known not to be this worker's
	losing sync.Once
	outage atomic.Pointer[error] // that has outlasted the worker's patience

	once sync.Once
	err  error // of its report, after once
}

func (l *lease) withdraw() { l.losing.Do(func() { close(l.lost) }) }

func (l *lease) withdrawn() bool {
	select {
	case <-l.lost:
		return true
	default:
		return false
	}
}

func (l *lease) facts(more ...any) []any {
	return append([]any{"task", brief(l.Task), "worker", brief(l.Worker)}, more...)
}

// renew pings until the server says whether the lease stands. It returns errWithdrawn if it does not.
func (q *queue) renew(ctx context.Context, l *lease, policy retry.Policy) error {
	var denials int
	var failingSince time.Time
	return policy.Do(ctx, "ping task "+excerpt.Quote(l.Task), func() error {
		deleted, err := q.ping(ctx, l.ticket)
		switch e, raised := errors.AsType[*exception](err); {
		case !raised:
			denials, failingSince = 0, time.Time{}
		case e.message == "":
			denials++
		case failingSince.IsZero():
			failingSince = time.Now()
		}
		if deleted || denials >= mostDenials || !failingSince.IsZero() && time.Since(failingSince) > pingTimeout {
			l.withdraw()
		}
		if l.withdrawn() {
			return retry.Final(errWithdrawn)
		}
		return err
	})
}

// keepAlive pings for as long as the lease lasts, whatever the ranks are doing.
func (q *queue) keepAlive(l *lease) {
	for tick := time.Tick(q.PingInterval); q.renew(l.ours, l, retry.Policy{Log: q.Retry.Log}) == nil; {
		select {
		case <-tick:
		case <-l.lost:
		case <-l.ours.Done():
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

// fence returns a check that must pass just before a subtask's file is stored. Every attempt
// at a task writes the same names, so one that has lost its lease would replace its successor's output.
func (q *queue) fence(id string) func(context.Context) error {
	return func(ctx context.Context) error {
		l := q.find(id)
		if l == nil {
			return errWithdrawn
		}
		err := q.renew(ctx, l, q.Retry)
		if err != nil && ctx.Err() == nil && !errors.Is(err, errWithdrawn) {
			l.outage.Store(&err)
		}
		return err
	}
}

// deliver reports how a subtask has ended, and logs what that came to.
func (q *queue) deliver(l *lease, failure *runner.Failure) error {
	if outage := l.outage.Load(); outage != nil {
		return *outage
	}
	var withdrawn bool
	err := q.Retry.Do(l.ours, "report task "+excerpt.Quote(l.Task), func() error {
		// The server answers a report alike whether it counts or not, so only a ping tells.
		if failure == nil {
			if deleted, _ := q.ping(l.ours, l.ticket); deleted { // the report tells of an outage
				l.withdraw()
			}
		}
		withdrawn = l.withdrawn()
		if err := q.report(l.ours, l.ticket, failure); !l.withdrawn() {
			return err
		}
		return nil // the server may have deleted the task, and would then fail this call for ever
	})
	switch log := q.Retry.Log; {
	case withdrawn:
		log.Warn("subtask withdrawn: its task was cancelled, has timed out, or has gone to another worker", l.facts()...)
	case failure != nil:
		log.Warn("subtask failed", l.facts("cause", brief(failure.Message))...)
	case err == nil:
		log.Info("subtask succeeded", l.facts()...)
	}
	return err
}
