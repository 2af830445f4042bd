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
	"crypto/rand"
	"os"
	"strings"
	"time"

	"lockstep/runner"
)

// Profile describes a worker. A run's pool reads only Rank, Slots and Capacity.
type Profile struct {
	Rank     int `json:"-"`        // of its lead
	Slots    int `json:"slots"`    // subtasks that it runs at once
	Capacity int `json:"capacity"` // subtasks that keep it busy

	// ID owns the leases. It is NAME, or NAME/N for one of several replicas that take orders together.
	ID           string   `json:"id"`
	Host         string   `json:"host"`
	Ranks        int      `json:"ranks"`
	Devices      []Device `json:"devices"`
	Memory       int64    `json:"memory_bytes"` // that weights may take, over all its ranks
	Capabilities []string `json:"capabilities"`

	// It runs a Model or a Handler. One that is Assignable may have neither yet, and no slots.
	Model       string            `json:"model,omitempty"`
	Fingerprint string            `json:"fingerprint,omitempty"` // of the model's files
	Settings    map[string]string `json:"settings,omitempty"`    // all that decides the model's answers
	Handler     string            `json:"handler,omitempty"`
	Assignable  bool              `json:"assignable,omitempty"`
	Unfit       []string          `json:"unfit,omitempty"` // models that it has failed to load

	// Started is set by the Client. Of two with one ID, the later keeps it.
	Started time.Time `json:"started"`
}

// Name is the ID without the replica's number.
func (w Profile) Name() string {
	name, _, _ := strings.Cut(w.ID, "/")
	return name
}

// NewID makes a name for a worker on this host.
func NewID() string {
	host, _ := os.Hostname() // the rest is enough without it
	host, _, _ = strings.Cut(valid(host), ".")
	return host + "-" + strings.ToLower(rand.Text()[:8])
}

// Device is what a rank runs on.
type Device struct {
	Name   string `json:"name"`
	Memory int64  `json:"memory_bytes"`
}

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

// Orders are what a worker has been told. None is ever withdrawn.
type Orders struct {
	Drain bool   `json:"drain,omitempty"` // finish what is held, and leave
	Stop  bool   `json:"stop,omitempty"`  // report it as interrupted, and leave
	Model string `json:"load,omitempty"`  // finish it, and come back with this model
}

// Any reports whether there is an order. A worker that has one gets no more work.
func (o Orders) Any() bool { return o != Orders{} }

// And adds later orders.
func (o Orders) And(later Orders) Orders {
	if o.Model == "" {
		o.Model = later.Model
	}
	return Orders{o.Drain || later.Drain, o.Stop || later.Stop, o.Model}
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
