// Package worker is the protocol by which copies of a model take work from its owner.
//
// A worker is a Client, which is a rank.Source. A Server connects it to a Dispatcher:
// that of job/pool, which shares a run's one source, or that of service/dispatch, which has a queue.
//
// Every lease has its own attempt number, and a result without a current lease
// is dropped. So a subtask may run more than once, and its owner takes one result.
package worker

import (
	"context"
	"time"

	"lockstep/runner"
)

// Vitals is what a heartbeat tells.
type Vitals struct {
	runner.Usage
	Load       int           `json:"load"`   // subtasks held
	Lag        time.Duration `json:"lag_ns"` // the round trip of the last heartbeat
	CPUPercent float64       `json:"cpu_percent"`
	Memory     int64         `json:"resident_bytes"`
	GPUPercent float64       `json:"gpu_percent"`
	GPUMemory  int64         `json:"gpu_bytes"`
	Pace       runner.Pace   `json:"pace"`
}

// Lease is one attempt at a subtask.
type Lease struct {
	ID      string
	Attempt int
}

// Partial is a partial result. It may be delivered twice.
type Partial struct {
	Lease
	Sequence int    // from 0 in each lease
	Data     []byte // empty in the one that closes the stream of a successful subtask
}

// SendIDs sends the leases' ids to a reader that may be busy or gone.
func SendIDs(ctx context.Context, to chan<- string, leases []Lease) {
	for _, l := range leases {
		select {
		case to <- l.ID:
		case <-ctx.Done():
		}
	}
}
