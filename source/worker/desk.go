package worker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"

	"lockstep/internal/wake"
	"lockstep/rank"
	"lockstep/runner"
)

// ErrRefused is in an error that trying again would not mend. A Desk wraps it to turn a worker away for good.
var ErrRefused = errors.New("refused")

// Replaced is the refusal of a worker whose ID a later one has taken.
func Replaced() error {
	return fmt.Errorf("%w: a newer worker has joined in the place of this one; give each its own name", ErrRefused)
}

// ErrNoLease is the answer to a request for a file of a subtask that the worker does not hold.
var ErrNoLease = errors.New("the worker no longer holds the subtask")

// Desk is the owner of the work, as a Server sees it.
type Desk interface {
	// Seat starts a session. An earlier session of the same worker may not have been vacated yet.
	Seat(ctx context.Context, a Arrival, line *Line) (Seat, error)
}

// Commander is a Desk that takes orders for its workers.
type Commander interface {
	// Order gives orders to the worker of that name or ID, or with "" to all, and returns how many there are.
	Order(ctx context.Context, worker string, o Orders) (int, error)
}

// Arrival is what a worker says as a session starts.
type Arrival struct {
	Profile
	Resumed bool    // its process has had a session before, here or with another server
	Held    []Lease // from those sessions
	Orders  Orders  // likewise
}

// Seat is one session at a Desk. Fetch returns io.EOF once the session will get no more.
type Seat interface {
	rank.Source
	// Heard takes a heartbeat, and Used the total that comes with a report.
	Heard(Vitals)
	Used(runner.Usage)
	// Leave ends the worker's leases. Those in lost count as a crash.
	Leave(ctx context.Context, lost []Lease) error
	// Vacate is called as the session ends. Other calls may still be under way.
	Vacate()
}

// Tenancy is a Seat whose leases outlive it, and whose subtasks may be urgent, streamed or have files.
type Tenancy interface {
	Seat
	rank.UrgentSource
	Relay([]Partial)
	Download(ctx context.Context, l Lease, name string) (io.ReadCloser, error)
	Upload(ctx context.Context, l Lease, name string, content io.Reader) error
}

// Line carries a Desk's news to one session. Its methods never wait.
type Line struct {
	due wake.Signal
	end context.CancelCauseFunc

	mu      sync.Mutex
	cancels []Lease
	orders  Orders
}

// Cancel tells the worker to drop subtasks, which it may not have received yet.
func (l *Line) Cancel(leases ...Lease) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.cancels = append(l.cancels, leases...)
	l.due.Raise()
}

// Order adds to the worker's orders.
func (l *Line) Order(o Orders) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.orders = l.orders.And(o)
	l.due.Raise()
}

// End ends the session. The worker starts another, here or elsewhere.
func (l *Line) End(cause error) { l.end(cause) }

// Orders returns the orders so far.
func (l *Line) Orders() Orders {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.orders
}

func (l *Line) takeCancels() (leases []Lease) {
	l.mu.Lock()
	defer l.mu.Unlock()
	leases, l.cancels = l.cancels, nil
	return leases
}
