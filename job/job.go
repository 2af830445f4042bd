// Package job is one rank's part in `lockstep run` or `lockstep worker`, from its start to its exit code.
//
// The last rank is the owner. It hears from every rank, checks that all hosts
// have the same flags and weights, and splits the world into replicas. The other
// ranks are guests. What they all run is a workload.Workload. In a Batch, the owner
// opens the files, and a guest that leads a replica draws its work from the owner's
// pool. In a Worker, each lead joins a feed.Feed for itself.
//
// The owner alone tells how the job ended, and the guests exit with its code
// once the output is safe. A replica that fails exits with 1 to be restarted.
// A failure that no restart would mend goes to the owner, and ends the job.
package job

import (
	"context"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/collective"
	"lockstep/job/placement"
	"lockstep/job/workload"
	"lockstep/launcher/rendezvous"
	"lockstep/observe/metrics"
	"lockstep/observe/progress"
	"lockstep/rank"
	"lockstep/source/batchfile"
)

// The exit codes of a job.
const (
	ExitOK          = 0
	ExitError       = 1
	ExitUsage       = 2
	ExitSomeFailed  = 3
	ExitInterrupted = 75 // EX_TEMPFAIL: the same command resumes
)

// Options is what the user asked of the ranks, wherever their work comes from.
type Options struct {
	Engine          workload.Engine
	Hardware        workload.Hardware
	Model, Revision string
	Tokenizer       string              // a folder or name to take it from, if not Model
	Name            string              // of the model in responses, if not Model; or of a handler
	Common          []batchfile.Setting // all that must be the same on every host
	ReplicaSize     int                 // 0 picks one
	Patience        time.Duration       // with a frozen rank

	Log      hclog.Logger
	Display  *progress.Display
	Recorder *metrics.Recorder
}

// World is a rank's place in its job.
type World struct {
	rank.Env
	Agent *rendezvous.Client
	Group collective.Config // for all the ranks; a replica's is made from it
}

// newMember leaves it to the caller to halt the member when ctx ends.
func newMember(ctx context.Context, w World, o Options) *member {
	m := &member{Options: o, World: w, hostname: placement.Hostname(), signalled: ctx.Done()}
	m.ctx, m.halt = context.WithCancelCause(context.WithoutCancel(ctx))
	return m
}
