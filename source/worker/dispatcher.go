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
	"lockstep/source/feed"
)

// ErrRefused is in an error that trying again would not mend. A Dispatcher wraps it to turn a worker away for good.
var ErrRefused = errors.New("refused")

// Replaced is the refusal of a worker whose ID a later one has taken.
func Replaced() error {
	return fmt.Errorf("%w: a newer worker has joined in the place of this one; give each its own name", ErrRefused)
}

// ErrNoLease is the answer to a request for a file of a subtask that the worker does not hold.
var ErrNoLease = errors.New("the worker no longer holds the subtask")

// Dispatcher is the owner of the work, as a Server sees it.
type Dispatcher interface {
	// Open starts a session. An earlier session of the same worker may not have been closed yet.
	Open(ctx context.Context, a Arrival, notifier *Notifier) (Session, error)
}

// Commander is a Dispatcher that takes orders for its workers.
type Commander interface {
	// Order gives orders to the worker of that name or ID, or with "" to all, and returns how many there are.
	Order(ctx context.Context, worker string, o feed.Orders) (int, error)
}

// Arrival is what a worker says as a session starts.
type Arrival struct {
	feed.Profile
	Resumed bool        // its process has had a session before, here or with another server
	Held    []Lease     // from those sessions
	Orders  feed.Orders // likewise
}

// Session is one connection of a worker to a Dispatcher. Fetch returns io.EOF once the session will get no more.
type Session interface {
	rank.Source
	// Heard takes a heartbeat, and Used the total that comes with a report.
	Heard(Vitals)
	Used(runner.Usage)
	// Leave ends the worker's leases. Those in lost count as a crash.
	Leave(ctx context.Context, lost []Lease) error
	// Close is called as the session ends. Other calls may still be under way.
	Close()
}

// DurableSession is a Session whose leases outlive it, and whose subtasks may be urgent, streamed or have files.
type DurableSession interface {
	Session
	rank.UrgentSource
	Relay([]Partial)
	Download(ctx context.Context, l Lease, name string) (io.ReadCloser, error)
	Upload(ctx context.Context, l Lease, name string, content io.Reader) error
}

// Notifier carries a Dispatcher's news to one session. Its methods never wait.
type Notifier struct {
	due wake.Signal
	end context.CancelCauseFunc

	mu      sync.Mutex
	cancels []Lease
	orders  feed.Orders
}

// Cancel tells the worker to drop subtasks, which it may not have received yet.
func (n *Notifier) Cancel(leases ...Lease) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.cancels = append(n.cancels, leases...)
	n.due.Raise()
}

// Order adds to the worker's orders.
func (n *Notifier) Order(o feed.Orders) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.orders = n.orders.And(o)
	n.due.Raise()
}

// End ends the session. The worker starts another, here or elsewhere.
func (n *Notifier) End(cause error) { n.end(cause) }

// Orders returns the orders so far.
func (n *Notifier) Orders() feed.Orders {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.orders
}

func (n *Notifier) takeCancels() (leases []Lease) {
	n.mu.Lock()
	defer n.mu.Unlock()
	leases, n.cancels = n.cancels, nil
	return leases
}
