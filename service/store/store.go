// Package store keeps the queue in SQLite or PostgreSQL: tasks, leases, workers, files and batches.
//
// Writes are serial. One goroutine runs all the calls that are waiting in one transaction, and on
// PostgreSQL the servers take turns at one lock. So the rules are plain Go over rows, the same on both
// engines, and no write can deadlock or see another half done. A call returns once its work is durable.
// After an error that is not a refusal, the work may or may not have been done.
//
// A lease belongs to a worker, and lasts as long as some server hears from it. The attempt number
// fences it: a result for any other attempt is dropped.
package store

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/internal/wake"
)

// Options say where the state is, and how much it may hold.
type Options struct {
	Dir string // the folder for SQLite, used unless URL is set
	URL string // postgres://..., which PGPASSWORD, PGPASSFILE and ~/.pgpass complete

	MaxQueued  int // unfinished subtasks outside batches; 0 is no limit
	MaxBatches int // unfinished batches; 0 is no limit

	Log hclog.Logger     // nil for none
	Now func() time.Time // nil for time.Now
}

// Store is one server's handle on the state. It is safe for concurrent use.
type Store struct {
	options Options
	engine  engine
	shared  bool   // other servers may use the database
	server  string // names this process to them

	writer    writer
	hub       hub
	silence   silence
	pipelines sync.Map // digest to *pipeline.Pipeline

	writeFailed atomic.Bool   // since Ping last proved that writes work
	probing     chan struct{} // full while Ping tries one

	erasureDue wake.Signal
	erasers    sync.Mutex
	erased     chan struct{} // closed by the next eraseNow; nil if nobody waits

	running sync.WaitGroup
	close   func() error
}

func (o Options) withDefaults() Options {
	if o.Log == nil {
		o.Log = hclog.NewNullLogger()
	}
	if o.Now == nil {
		o.Now = time.Now
	}
	return o
}

// Open opens the state, making it or bringing it up to date if need be.
func Open(ctx context.Context, o Options) (*Store, error) {
	o = o.withDefaults()
	e, err := openEngine(ctx, o)
	if err != nil {
		return nil, err
	}
	return open(ctx, o, e)
}

func openEngine(ctx context.Context, o Options) (engine, error) {
	if o.URL != "" {
		return openPostgres(ctx, o.URL, o.Log)
	}
	return openSQLite(ctx, o.Dir, o.Log)
}

func open(ctx context.Context, o Options, e engine) (_ *Store, err error) {
	s := &Store{options: o, engine: e, shared: o.URL != "", server: rand.Text(), probing: make(chan struct{}, 1)}
	s.writer.due, s.erasureDue = wake.New(), wake.New()
	if err = migrate(ctx, s.engine, migrations); err == nil {
		err = s.engine.query(ctx, selectCounters, nil, into(new(int64), &s.hub.heard))
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("open %s: %w", s.engine, err), s.engine.close())
	}

	life, stop := context.WithCancel(context.Background())
	s.running.Go(func() { s.commitAll(life) })
	s.running.Go(func() { s.tidyAll(life) })
	if s.shared {
		s.running.Go(func() { s.hearAll(life) })
	}
	s.close = sync.OnceValue(func() error {
		stop()
		s.running.Wait()
		return s.engine.close()
	})
	return s, nil
}

// Close fails the calls that have not begun. It ends no lease.
func (s *Store) Close() error { return s.close() }

// String says where the state is, without secrets.
func (s *Store) String() string { return s.engine.String() }

// refusal is an error of the caller's. An operation returns one only before it has changed anything.
type refusal struct {
	kind    error
	message string
}

func (r refusal) Error() string { return r.message }
func (r refusal) Unwrap() error { return r.kind }

func refuse(kind error, format string, args ...any) error {
	return refusal{kind, fmt.Sprintf(format, args...)}
}

// moment is a time in a row: microseconds since 1970, or 0 for never.
type moment int64

func momentOf(t time.Time) moment { return moment(t.UnixMicro()) }

func (m moment) add(d time.Duration) moment { return m + moment(d.Microseconds()) }

func (m moment) time() time.Time {
	if m == 0 {
		return time.Time{}
	}
	return time.UnixMicro(int64(m))
}
