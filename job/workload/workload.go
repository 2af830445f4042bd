// Package workload is what the ranks of a job can run, from a model's folder to a
// runner.Runner. A job knows no more of a runner than is said here.
//
// An error that is marked permanent ends the job. Any other restarts the replica.
package workload

import (
	"context"

	"lockstep/collective"
	"lockstep/job/placement"
	"lockstep/model/checkpoint"
	"lockstep/runner"
	"lockstep/runner/schedule"
	"lockstep/source/batchfile"
)

// Engine makes workloads.
type Engine interface {
	// NeedsModel is false if there is no folder to fetch. The checks are then not called, and Folder.Dir is empty.
	NeedsModel() bool
	// Check refuses a folder that cannot run. It is called before the weights are fetched.
	Check(Folder) error
	// CheckTensors then refuses its weights, of which it reads only the headers.
	CheckTensors(Folder, *checkpoint.Checkpoint) error
	// Open is quick, and loads nothing. One rank of each host first opens the folder only to describe it.
	Open(Folder) (Workload, error)
}

// Folder is a model as a job wants it.
type Folder struct {
	Dir       string
	Tokenizer string // another folder to take it from, or empty
	Name      string // in responses
	Ranks     int    // that share it; 1 until that is known
}

// Workload is an opened model or a handler.
type Workload interface {
	Describe(ctx context.Context) (Description, error)
	// ReplicaSize is the default number of ranks in a replica. It divides len(l).
	ReplicaSize(l placement.Layout) int
	// Start loads this rank's part. All ranks of a replica call it, and none returns before all are ready.
	Start(ctx context.Context, s Site) (*Instance, error)
	// Close frees all that Open and Start took, even if Start failed. After a failure the group is aborted first.
	Close() error
}

// Description identifies a workload. Nothing in it depends on a path.
type Description struct {
	Capabilities []string            // as in feed.Offer
	Digests      []batchfile.Setting // of its files, which must be the same on every host
	Settings     []batchfile.Setting // the rest that decides its answers
	Facts        []any               // names and values, for the log
	Task         runner.Task         // of a model
	Dated        bool                // its answers depend on the day, unless a payload names one
	// Key is equal for payloads that one replica runs more cheaply than two, or 0. It may be nil.
	Key func(payload []byte) uint64
}

// Instance is one rank's part of a workload, ready to run.
type Instance struct {
	Runner runner.Runner
	Group  collective.Group // for the rank loop: the site's, or the device's over it
	Slots  int              // subtasks that run at once
	Facts  []any            // names and values, for the log

	// Stats is nil unless it runs a model. Any goroutine may call it.
	Stats func() schedule.Stats
}
