// Package server puts a service together: the store, the data, the port, the dispatcher, the
// HTTP API and the local worker. It starts them in that order, and stops them in the one that loses no work.
package server

import (
	"cmp"
	"context"
	"errors"
	"net"
	"path/filepath"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/internal/auth"
	"lockstep/internal/blob"
	"lockstep/service/batches"
	"lockstep/service/dispatch"
	"lockstep/service/httpapi"
	"lockstep/service/pipeline"
	"lockstep/service/store"
)

const (
	maxBatches    = 1000 // unfinished
	maxBatchLines = 1_000_000
	// unpacking is how many times MaxFileBytes a batch's requests may come to, since the file may be gzipped.
	unpacking = 4
	// lastWords is how long a request that is cut short has to say so.
	lastWords = 10 * time.Second
)

// Options configures a server. Defaults gives those that must not be zero.
type Options struct {
	State string // the folder for SQLite, and for the data unless Data is set
	DB    string // a PostgreSQL URL, in place of SQLite
	Data  string // a folder or an s3:// URL

	Models    []string         // that requests may name; the first is the default
	Loadable  []dispatch.Model // those that a worker may be told to load
	Pipelines map[string]*pipeline.Pipeline
	Local     *Local // may be nil

	MaxFileBytes, MaxQueued, MaxRequests int
	LeaseTimeout                         time.Duration
	WorkerWait, Patience                 time.Duration // as in httpapi.Options
	Keep                                 time.Duration // how long what has ended is kept
	Grace                                time.Duration // for the requests in progress at a shutdown

	Log hclog.Logger
}

// Defaults has the default of each limit.
func Defaults() Options {
	return Options{
		MaxFileBytes: 1 << 30, MaxQueued: 1_000_000, MaxRequests: 4096, LeaseTimeout: dispatch.DefaultLeaseTimeout,
		WorkerWait: 2 * time.Minute, Patience: 30 * time.Second, Keep: 30 * 24 * time.Hour, Grace: 10 * time.Second,
	}
}

// Run serves at the port until ctx ends, or until the local worker proves unable to start. It closes the port.
func Run(ctx context.Context, port *auth.Listener, o Options) error {
	defer port.Close()
	state, err := store.Open(ctx, store.Options{Dir: o.State, URL: o.DB, MaxQueued: o.MaxQueued, MaxBatches: maxBatches, Log: o.Log})
	if err != nil {
		return err
	}
	defer state.Close()
	data, err := blob.Open(ctx, cmp.Or(o.Data, filepath.Join(o.State, "data")))
	if err == nil && o.DB == "" {
		err = dismissLocal(ctx, state)
	}
	if err != nil {
		return err
	}
	meters := newMeters(state, o.Pipelines)
	defer meters.stop()
	fleet := dispatch.Start(state, data, port, dispatch.Options{Models: o.Loadable, LeaseTimeout: o.LeaseTimeout, Reported: meters.reported, Log: o.Log})
	defer fleet.Close()

	// What runs beside the requests outlasts them: those in progress need the worker.
	beside, stopBeside := context.WithCancel(context.Background())
	var background sync.WaitGroup
	defer background.Wait()
	defer stopBeside()
	ctx, stop := context.WithCancel(ctx)
	defer stop()

	local := newSupervisor(o, fleet)
	api := httpapi.New(httpapi.Options{
		Store: state, Data: data, Fleet: fleet, Models: o.Models, Pipelines: o.Pipelines, Starting: local.starting, Stopping: ctx.Done(),
		Metrics:      meters.handler(fleet, o.Local),
		Admit:        port.Admit,
		MaxFileBytes: int64(o.MaxFileBytes), MaxRequests: requestLimit(port, o), WorkerWait: o.WorkerWait, Patience: o.Patience, Log: o.Log,
	})
	requests, cut := context.WithCancelCause(context.Background())
	defer cut(nil)
	api.BaseContext = func(net.Listener) context.Context { return requests }
	api.ConnContext = auth.ConnContext

	driver := batches.Driver{Store: state, Data: data, MaxLines: maxBatchLines, MaxBytes: unpacking * int64(o.MaxFileBytes), Log: o.Log}
	background.Go(func() { driver.Run(beside) })
	background.Go(func() { prune(beside, state, data, o.Keep, o.Log) })
	failed := make(chan error, 2)
	background.Go(func() { failed <- api.Serve(port.HTTP()) })
	url := port.URL()
	o.Log.Info("serving", "url", url, "listen", port.Addr(), "state", state.String(), "data", data.String())
	background.Go(func() {
		if err := local.run(beside, ctx.Done(), url); err != nil {
			failed <- err
		}
	})

	select {
	case err = <-failed:
		o.Grace = 0
	case <-ctx.Done():
		o.Log.Info("shutting down; queued work is kept")
	}
	stop()
	defer time.AfterFunc(o.Grace, func() { cut(httpapi.ErrStopping) }).Stop()
	patience, cancel := context.WithTimeout(context.Background(), o.Grace+lastWords)
	defer cancel()
	if api.Shutdown(patience) != nil {
		return errors.Join(err, api.Close())
	}
	return err
}

// requestLimit lowers MaxRequests to what the port can hold, with connections to spare for workers and probes.
func requestLimit(port *auth.Listener, o Options) int {
	most := port.Capacity() - port.Capacity()/8
	if most >= o.MaxRequests {
		return o.MaxRequests
	}
	o.Log.Info("the limit on open files lowers --max-requests; `ulimit -n` raises it", "max_requests", most)
	return most
}

// prune deletes what ended more than keep ago, from now until ctx ends.
func prune(ctx context.Context, state *store.Store, data blob.Store, keep time.Duration, log hclog.Logger) {
	for ticks := time.Tick(min(keep/4, time.Hour)); ctx.Err() == nil; {
		if n, err := state.Prune(ctx, time.Now().Add(-keep), data); err != nil && ctx.Err() == nil {
			log.Warn("cannot prune old tasks; trying again later", "error", err)
		} else if n > 0 {
			log.Info("pruned old tasks", "tasks", n)
		}
		select {
		case <-ticks:
		case <-ctx.Done():
		}
	}
}
