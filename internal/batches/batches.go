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
	"lockstep/internal/store"
	"lockstep/internal/wake"
)

const (
	retryInterval = 2 * time.Second
	parallel      = 4 // batches being read, and as many being written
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

// Run drives all open batches until ctx ends.
func (d *Driver) Run(ctx context.Context) {
	news := wake.New()
	defer d.Store.Watch(func(c store.Changes) {
		if len(c.Batches) > 0 {
			news.Raise()
		}
	})()
	var steps sync.WaitGroup
	defer steps.Wait()
	var busy sync.Map // of batch ids
	// Each kind of step has its own turns, so that long inputs do not hold up the end of a batch.
	reading, writing := make(chan struct{}, parallel), make(chan struct{}, parallel)
	for ticks := time.Tick(retryInterval); ctx.Err() == nil; {
		open, _ := d.Store.OpenBatches(ctx) // the store logs an outage, and the next tick asks again
		for _, b := range open {
			step, turns := d.ingest, reading
			if b.Settled {
				step, turns = d.finish, writing
			} else if b.Status != store.BatchValidating && b.Ingested == b.Total {
				continue
			}
			if _, taken := busy.Load(b.ID); taken || len(turns) == parallel {
				continue
			}
			busy.Store(b.ID, nil)
			turns <- struct{}{}
			steps.Go(func() {
				err := step(ctx, b)
				busy.Delete(b.ID)
				<-turns
				if err == nil || errors.Is(err, store.ErrConflict) { // it was cancelled, or another server was first
					news.Raise()
				} else if ctx.Err() == nil {
					d.Log.Warn("cannot go on with a batch; trying again", "batch", b.ID, "error", err)
				}
			})
		}
		select {
		case <-news:
		case <-ticks:
		case <-ctx.Done():
		}
	}
}
