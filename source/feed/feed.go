// Package feed is the contract between a worker and a server that has work for it.
//
// A worker is one command, with one or more replicas. The lead of each replica
// joins the server for itself. An order that any of them hears holds for them all.
package feed

import (
	"context"
	"fmt"
	"slices"

	"lockstep/internal/permanent"
	"lockstep/rank"
	"lockstep/runner"
)

// Fatal makes an error that ends the worker. Any other from a Feed or a Session restarts the replica.
// If it is not refused, the server has been away too long.
func Fatal(refused bool, err error) error {
	return &permanent.Error{Err: err, Usage: refused, Remote: true}
}

// Refused ends the worker because the user must mend something, such as the secret.
func Refused(err error) error { return Fatal(true, err) }

// Feed speaks one server's protocol. Its calls wait out a server that is away, until ctx ends.
type Feed interface {
	// Assign asks which model a worker that was started with none should load. It may
	// answer with any order. The offer covers the whole worker, and has no model yet.
	// The Join that follows in the same process may go on with Assign's connection.
	Assign(ctx context.Context, o Offer) (Order, error)
	// Join offers a replica that is loaded. ctx covers only the joining.
	Join(ctx context.Context, o Offer) (Session, error)
}

// LoadWatcher is a Feed that watches the server while a model is fetched and loaded, which may take long.
type LoadWatcher interface {
	// WatchLoad is called in Assign's process, after any Assign. It returns an order or an error that
	// should not wait for Join, or else neither. ctx ends before that process joins.
	WatchLoad(ctx context.Context) (Order, error)
}

// Session is a replica's source of work. It may also be a rank.Canceller, a
// rank.Listener and a rank.UrgentSource.
//
// The worker stops fetching by ending Fetch's context. io.EOF from Fetch counts as a
// Drain, unless an order is in the channel by then.
type Session interface {
	rank.Source
	// Orders delivers what the server asks of the worker. It may be nil.
	Orders() <-chan Order
	// Close sends what reports it can within a few seconds, and leaves. It is called once,
	// possibly during a Report, which it must end.
	Close() error
}

// Order is what a server asks of a worker.
type Order struct {
	Verb  Verb
	Model string // to Load; if it is empty, the new ranks call Assign
}

// Verb is a kind of order.
type Verb int

// The orders.
const (
	// Drain finishes what the worker holds, and exits.
	Drain Verb = iota + 1
	// Stop reports what it holds as interrupted, and exits.
	Stop
	// Load finishes what it holds, and starts new ranks with another model. Only an Assignable worker takes it.
	Load
)

// Offer describes a replica, or to Assign a whole worker.
type Offer struct {
	// Worker names the command, through all its restarts and reloads.
	Worker            string
	Replica, Replicas int      // Replicas is 0 until there is a model
	Devices           []Device // one for each rank

	// Assignable says that the server chooses the model. Unfit has those that it
	// chose and that cannot run here, with the reasons.
	Assignable bool
	Unfit      map[string]string

	Capabilities []string // "generate", "embed", or "handler" and then the names that it answers to
	// Model is the name in responses, or the handler's name. Fingerprint is equal
	// wherever the model's files are, and is empty for a handler.
	Model, Fingerprint string
	Settings           map[string]string // all that decides its answers, as in a run's job_hash
	Slots, Capacity    int               // subtasks that it runs at once, and that keep it busy

	// Scratch is an empty folder for subtasks' files, which the worker removes.
	Scratch string
	// Any goroutine may call these.
	Usage   func() runner.Usage                   // the replica's total so far
	Pace    func() runner.Pace                    // likewise
	GPULoad func() (percent float64, bytes int64) // of its GPUs on this host; nil on a CPU
}

// Generates is for a server that takes only handlers and language models, and says which this is. It refuses any other.
func (o Offer) Generates(server string) (bool, error) {
	generates := !slices.Contains(o.Capabilities, "handler")
	if generates && !slices.Contains(o.Capabilities, "generate") {
		return false, Refused(fmt.Errorf("%s generates no text, so it cannot work for %s", o.Model, server))
	}
	return generates, nil
}

// Device is what one rank runs on.
type Device struct {
	Host   string
	Kind   string // "cpu" or "cuda"
	UUID   string // of a GPU
	Memory int    // bytes that were free for this rank before it loaded anything
	PID    int    // of the rank, if it is on the host of the one that makes the offer
}
