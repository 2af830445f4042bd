package worker

import (
	"context"
	"sync/atomic"
	"time"
)

// heart is one end's part in the heartbeats of a session.
type heart struct {
	patience time.Duration
	missed   atomic.Int64 // beats of ours since the last of theirs
}

func (h *heart) heard() { h.missed.Store(0) }

// beat calls send regularly until ctx ends, or until it returns ErrSilent. It counts
// beats, not time, so that a job that is suspended as a whole accuses nobody.
func (h *heart) beat(ctx context.Context, send func()) error {
	interval := min(max(h.patience/8, time.Millisecond), time.Second)
	tick := time.NewTicker(interval)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-tick.C:
		}
		if time.Duration(h.missed.Add(1))*interval >= h.patience {
			return ErrSilent
		}
		send()
	}
}
