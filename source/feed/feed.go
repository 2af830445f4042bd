// Package feed is the contract between a worker and a server that has work for it.
//
// A worker is one command, with one or more replicas. The lead of each replica
// joins the server for itself. An order that any of them hears holds for them all.
package feed

import (
	"context"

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
	Assign(ctx context.Context, o Offer) (Orders, error)
	// Join offers a replica that is loaded. ctx covers only the joining.
	Join(ctx context.Context, o Offer) (Session, error)
}

// LoadWatcher is a Feed that watches the server while a model is fetched and loaded, which may take long.
type LoadWatcher interface {
	// WatchLoad is called in Assign's process, after any Assign. It returns an order or an error that
	// should not wait for Join, or else neither. ctx ends before that process joins.
	WatchLoad(ctx context.Context) (Orders, error)
}

// Session is a replica's source of work. It may also be a rank.Canceller, a
// rank.Listener and a rank.UrgentSource.
//
// The worker stops fetching by ending Fetch's context. io.EOF from Fetch counts as a
// Drain, unless an order is in the channel by then.
type Session interface {
	rank.Source
	// Orders delivers what the server asks of the worker. It may be nil.
	Orders() <-chan Orders
	// Close sends what reports it can within a few seconds, and leaves. It is called once,
	// possibly during a Report, which it must end.
	Close() error
}

// Offer is a Profile, with what a Feed needs of the worker's own host.
type Offer struct {
	Profile
	Replicas int // of the worker; 0 until there is a model

	// Scratch is an empty folder for subtasks' files, which the worker removes.
	Scratch string
	PIDs    []int // of its ranks on this host
	// Any goroutine may call these.
	Usage   func() runner.Usage                   // the replica's total so far
	Pace    func() runner.Pace                    // likewise
	GPULoad func() (percent float64, bytes int64) // of its GPUs on this host; nil on a CPU
}
