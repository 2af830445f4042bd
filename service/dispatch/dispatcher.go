// Package dispatch joins the store to the workers of one server.
//
// It owns no state that matters: leases, orders and results are in the store, so
// a server may be killed at any moment, and several may share a database. What it
// keeps is the sessions of its own workers. It decides which of them claims how
// much and which model an empty one loads, passes on cancels and orders, moves
// files, and sweeps for silent workers and timeouts.
//
// While the store fails, the dispatcher ends its sessions, so that their workers
// may keep their leases through another server.
package dispatch

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/internal/auth"
	"lockstep/internal/blob"
	"lockstep/internal/wake"
	"lockstep/service/store"
	"lockstep/source/worker"
)

// Defaults of Options.
const (
	DefaultLeaseTimeout = 15 * time.Second
	DefaultDwell        = time.Minute
)

// Options configures a Dispatcher.
type Options struct {
	// Models are those that a worker without one may be told to load.
	Models []Model
	// LeaseTimeout is how long a worker may be silent and keep its leases. Servers on one database should agree on it.
	LeaseTimeout time.Duration
	// Rejoin is how long a worker whose connection has closed may take to make another. The default is a fifth of LeaseTimeout.
	Rejoin time.Duration
	// Dwell is the least time for which a worker keeps a model.
	Dwell time.Duration
	// Reported, if set, hears of each lease that a worker reports. It must be quick.
	Reported func(l store.Lease, leased time.Time)
	Log      hclog.Logger // may be nil
}

// Model is a model on the allowed list.
type Model struct {
	Name  string // as a worker's --model
	Bytes int64  // of its weights; 0 if unknown, which fits anywhere
}

// Counts is what one server has done since it started.
type Counts struct {
	Sessions        int64 // started
	Leased          int64
	Stored          int64 // results that were taken, failures included
	Stale, Repeated int64 // results that were dropped
	Revoked         int64 // leases of its workers that were cancelled, timed out or lost
}

// Dispatcher is safe for concurrent use. Tasks may be submitted to its store, waited
// for, cancelled and resumed without it: it learns of every change from the store.
type Dispatcher struct {
	options Options
	store   *store.Store
	data    blob.Store
	server  *worker.Server

	open       context.Context
	stop       context.CancelFunc
	unwatch    func()
	background sync.WaitGroup
	work, news wake.Signal     // for answerFetches; for keep
	stuck      map[string]bool // the batches that the keeper has said no worker may take

	mu       sync.Mutex
	sessions map[string]*session // the latest session of each worker
	fleet    []Worker            // on all servers, as of the last beat
	counts   Counts
}

// Start serves the workers that come to l, until Close. It closes none of its arguments.
func Start(s *store.Store, data blob.Store, l *auth.Listener, o Options) *Dispatcher {
	o.LeaseTimeout, o.Dwell = cmp.Or(o.LeaseTimeout, DefaultLeaseTimeout), cmp.Or(o.Dwell, DefaultDwell)
	o.Rejoin, o.Log = cmp.Or(o.Rejoin, o.LeaseTimeout/5), cmp.Or(o.Log, hclog.NewNullLogger())
	d := &Dispatcher{options: o, store: s, data: data, sessions: map[string]*session{}, work: wake.New(), news: wake.New()}
	d.open, d.stop = context.WithCancel(context.Background())
	d.unwatch = s.Watch(d.changed)
	d.server = worker.Serve(l, d, o.LeaseTimeout)
	d.background.Go(d.answerFetches)
	d.background.Go(d.keep)
	d.background.Go(d.sweep)
	d.background.Go(d.watchData)
	return d
}

// Close ends the sessions. Their workers keep their leases, and look for a server.
func (d *Dispatcher) Close() {
	d.stop()
	d.server.Close()
	d.unwatch()
	d.background.Wait()
}

// Ping fails unless both the database and the data store can store.
func (d *Dispatcher) Ping(ctx context.Context) error {
	return errors.Join(d.store.Ping(ctx), d.data.Ping())
}

// Counts returns the counts so far.
func (d *Dispatcher) Counts() Counts {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.counts
}

// changed acts on a commit of any server.
func (d *Dispatcher) changed(changes store.Changes) {
	if len(changes.Revoked)+len(changes.Workers) > 0 {
		d.locked(func() {
			for _, r := range changes.Revoked {
				if s := d.sessions[r.Worker]; s != nil {
					s.revoke(r.Held)
				}
			}
			for _, id := range changes.Workers {
				if s := d.sessions[id]; s != nil {
					s.due = true
					d.news.Raise()
				}
			}
		})
	}
	if len(changes.Ready)+len(changes.Revoked) > 0 {
		d.work.Raise()
	}
}

func (d *Dispatcher) locked(do func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	do()
}

// joined lists the sessions that the store knows, by id. It needs the lock.
func (d *Dispatcher) joined() []*session {
	sessions := slices.SortedFunc(maps.Values(d.sessions), func(a, b *session) int { return cmp.Compare(a.ID, b.ID) })
	return slices.DeleteFunc(sessions, func(s *session) bool { return !s.joined })
}

// interval is the period of all that is done by the clock.
func (d *Dispatcher) interval() time.Duration { return min(d.options.LeaseTimeout/8, time.Second) }

// rest waits for s for at most limit, and reports whether the dispatcher is still open.
func (d *Dispatcher) rest(s wake.Signal, limit time.Duration) bool {
	select {
	case <-s:
	case <-time.After(limit):
	case <-d.open.Done():
	}
	return d.open.Err() == nil
}
