// Package dispatch joins the store to the workers of one server.
//
// It owns no state that matters: leases, orders and results are in the store, so
// a server may be killed at any moment, and several may share a database. What it
// keeps is the sessions of its own workers. It decides which of them claims how
// much and which model an empty one loads, passes on cancels and orders, moves
// files, and sweeps for silent workers and timeouts.
//
// While the store fails, the coordinator ends its sessions, so that their workers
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

// Options configures a Coordinator.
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

// Coordinator is safe for concurrent use. Tasks may be submitted to its store, waited
// for, cancelled and resumed without it: it learns of every change from the store.
type Coordinator struct {
	options Options
	store   *store.Store
	data    blob.Store
	server  *worker.Server

	open       context.Context
	stop       context.CancelFunc
	unwatch    func()
	background sync.WaitGroup
	work, news wake.Signal     // for the dispatcher; for the keeper
	stuck      map[string]bool // the batches that the keeper has said no worker may take

	mu     sync.Mutex
	seats  map[string]*seat // the latest session of each worker
	fleet  []Worker         // on all servers, as of the last beat
	counts Counts
}

// Start serves the workers that come to l, until Close. It closes none of its arguments.
func Start(s *store.Store, data blob.Store, l *auth.Listener, o Options) *Coordinator {
	o.LeaseTimeout, o.Dwell = cmp.Or(o.LeaseTimeout, DefaultLeaseTimeout), cmp.Or(o.Dwell, DefaultDwell)
	o.Rejoin, o.Log = cmp.Or(o.Rejoin, o.LeaseTimeout/5), cmp.Or(o.Log, hclog.NewNullLogger())
	c := &Coordinator{options: o, store: s, data: data, seats: map[string]*seat{}, work: wake.New(), news: wake.New()}
	c.open, c.stop = context.WithCancel(context.Background())
	c.unwatch = s.Watch(c.changed)
	c.server = worker.ServeDesk(l, c, o.LeaseTimeout)
	c.background.Go(c.dispatch)
	c.background.Go(c.keep)
	c.background.Go(c.sweep)
	c.background.Go(c.watchData)
	return c
}

// Close ends the sessions. Their workers keep their leases, and look for a server.
func (c *Coordinator) Close() {
	c.stop()
	c.server.Close()
	c.unwatch()
	c.background.Wait()
}

// Ping fails unless both the database and the data store can store.
func (c *Coordinator) Ping(ctx context.Context) error {
	return errors.Join(c.store.Ping(ctx), c.data.Ping())
}

// Counts returns the counts so far.
func (c *Coordinator) Counts() Counts {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.counts
}

// changed acts on a commit of any server.
func (c *Coordinator) changed(changes store.Changes) {
	if len(changes.Revoked)+len(changes.Workers) > 0 {
		c.locked(func() {
			for _, r := range changes.Revoked {
				if s := c.seats[r.Worker]; s != nil {
					s.revoke(r.Held)
				}
			}
			for _, id := range changes.Workers {
				if s := c.seats[id]; s != nil {
					s.due = true
					c.news.Raise()
				}
			}
		})
	}
	if len(changes.Ready)+len(changes.Revoked) > 0 {
		c.work.Raise()
	}
}

func (c *Coordinator) locked(do func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	do()
}

// joined lists the seats that the store knows, by id. It needs the lock.
func (c *Coordinator) joined() []*seat {
	seats := slices.SortedFunc(maps.Values(c.seats), func(a, b *seat) int { return cmp.Compare(a.ID, b.ID) })
	return slices.DeleteFunc(seats, func(s *seat) bool { return !s.joined })
}

// interval is the period of all that is done by the clock.
func (c *Coordinator) interval() time.Duration { return min(c.options.LeaseTimeout/8, time.Second) }

// rest waits for s or for d, and reports whether the coordinator is still open.
func (c *Coordinator) rest(s wake.Signal, d time.Duration) bool {
	select {
	case <-s:
	case <-time.After(d):
	case <-c.open.Done():
	}
	return c.open.Err() == nil
}
