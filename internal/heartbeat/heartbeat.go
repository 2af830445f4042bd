// Package heartbeat tells whether the peer at the other end of a stream is alive.
//
// It counts its own beats and does not read a clock. Processes that are suspended
// together, as Slurm does it, therefore do not accuse each other when they resume.
package heartbeat

import (
	"context"
	"errors"
	"sync/atomic"
	"time"
)

// ErrSilent says that the peer has not been heard for the whole of a Monitor's patience.
var ErrSilent = errors.New("it has fallen silent")

// Monitor is one end's part in the heartbeats of a stream.
type Monitor struct {
	Patience time.Duration // with a silent peer
	Interval time.Duration // between beats; 0 means Patience/8, but at least 1 ms and at most 1 s

	missed atomic.Int64 // beats of ours since the peer was heard
}

// Heard notes a sign of life. Any goroutine may call it.
func (m *Monitor) Heard() { m.missed.Store(0) }

// Run calls send, which must not block, at every beat. It returns ErrSilent, or the cause of ctx.
func (m *Monitor) Run(ctx context.Context, send func()) error {
	interval := m.Interval
	if interval == 0 {
		interval = min(max(m.Patience/8, time.Millisecond), time.Second)
	}
	tick := time.NewTicker(interval)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-tick.C:
		}
		if time.Duration(m.missed.Add(1))*interval >= m.Patience {
			return ErrSilent
		}
		send()
	}
}
