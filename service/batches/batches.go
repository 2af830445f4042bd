// Package batches carries each of a store's batches from its input file to its output files.
//
// Every step can be repeated, and is chosen from what the store says. So a server may be killed
// at any point, and any server on the database carries on. Two that take the same step agree.
package batches

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/internal/blob"
	"lockstep/internal/wake"
	"lockstep/service/store"
)

const (
	retryInterval = 2 * time.Second
	parallel      = 4 // steps of one kind
	// A batch is small with an input file of up to smallFile bytes, and then with up to smallBatch lines.
	smallFile  = 1 << 20
	smallBatch = 10_000
)

// Driver does the work of batches that is not a worker's.
type Driver struct {
	Store *store.Store
	Data  blob.Store
	// MaxLines and MaxBytes bound the requests of one batch. The bytes are counted after unpacking.
	MaxLines int
	MaxBytes int64
	Log      hclog.Logger
}

// kind is a sort of step with turns of its own, so that a large batch holds up no small one, and no input the end of a batch.
type kind struct{ finishes, large bool }

// step is one that is under way.
type step struct {
	kind
	cancel context.CancelFunc
}

// steps is the steps under way, by the id of their batch.
type steps struct {
	mu      sync.Mutex
	running map[string]step
	all     sync.WaitGroup
}

// start runs do, unless the batch has a step already or there is no turn. then runs once the turn is free again.
func (s *steps) start(ctx context.Context, id string, k kind, do func(context.Context) error, then func(error)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	taken := 0
	for _, other := range s.running {
		if other.kind == k {
			taken++
		}
	}
	if _, busy := s.running[id]; busy || taken == parallel {
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	s.running[id] = step{k, cancel}
	s.all.Go(func() {
		err := do(ctx)
		if ctx.Err() != nil {
			err = nil // it was not needed any more
		}
		cancel()
		s.mu.Lock()
		delete(s.running, id)
		s.mu.Unlock()
		then(err)
	})
}

// stopReading ends the reading of every batch that is not among the unread, as after a cancel.
func (s *steps) stopReading(unread map[string]kind) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, running := range s.running {
		if _, needed := unread[id]; !needed && !running.finishes {
			running.cancel()
		}
	}
}

// Run drives all open batches until ctx ends.
func (d *Driver) Run(ctx context.Context) {
	news := wake.New()
	defer d.Store.Watch(func(c store.Changes) {
		if len(c.Batches) > 0 {
			news.Raise()
		}
	})()
	active := &steps{running: map[string]step{}}
	defer active.all.Wait()
	start := func(b store.Batch, k kind, do func(context.Context, store.Batch) error) {
		active.start(ctx, b.ID, k, func(ctx context.Context) error { return do(ctx, b) }, func(err error) {
			if err == nil || errors.Is(err, store.ErrConflict) { // it was cancelled, or another server was first
				news.Raise()
			} else {
				d.Log.Warn("cannot go on with a batch; trying again", "batch", b.ID, "error", err)
			}
		})
	}
	var unread map[string]kind
	for ticks := time.Tick(retryInterval); ctx.Err() == nil; {
		if open, err := d.Store.OpenBatches(ctx); err == nil { // the store logs an outage, and the next tick asks again
			unread = d.unread(ctx, open, unread)
			active.stopReading(unread)
			for _, b := range open {
				if k, ok := unread[b.ID]; ok {
					start(b, k, d.ingest)
				} else if b.Settled {
					start(b, kind{finishes: true, large: b.Total > smallBatch}, d.finish)
				}
			}
		}
		select {
		case <-news:
		case <-ticks:
		case <-ctx.Done():
		}
	}
}

// unread gives the kind of step for each batch that has lines to queue. known is its last answer.
func (d *Driver) unread(ctx context.Context, open []store.Batch, known map[string]kind) map[string]kind {
	unread := map[string]kind{}
	for _, b := range open {
		if b.Settled || b.Status != store.BatchValidating && b.Ingested == b.Total {
			continue
		}
		k, ok := known[b.ID]
		if !ok {
			input, _ := d.Store.File(ctx, b.InputFile) // the step meets the error again
			k.large = input.Size > smallFile
		}
		unread[b.ID] = k
	}
	return unread
}
