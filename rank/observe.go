package rank

import (
	"time"

	"lockstep/runner"
)

// Phase is something that a rank spends time on.
type Phase uint8

// The loop is in one of the first five at any time. The lead does the others beside it.
const (
	Idle      Phase = iota // without work
	Broadcast              // passing on a tick's plan and work
	Compute                // in the runner
	Device                 // waiting for its GPU, within Compute
	Wait                   // for other ranks, within Broadcast or Compute
	Fetch                  // in Source.Fetch, which may be waiting for work
	Prepare                // in Runner.Open
	Report                 // in Source.Report
	Phases                 // counts them
)

func (p Phase) String() string {
	return [Phases]string{"idle", "broadcast", "compute", "device_wait", "collective_wait", "fetch", "prepare", "report"}[p]
}

// Milestones is when a subtask was fetched, began to run, and first put something out. Those not reached are 0.
type Milestones struct{ Fetched, Started, First time.Duration }

// Observer is told what a rank does. No method may block.
type Observer interface {
	// Lap says that the loop has been in a phase since the last lap. The loop calls it, as it does the next two.
	Lap(Phase)
	// Busy is the microseconds of this rank's own work that it has not given before.
	Busy() uint32
	// Ticked ends a tick, and gives what Busy returned on each rank.
	Ticked(busy []uint32)

	// Now reads the clock of the times below. Any goroutine of the lead calls it and the rest.
	Now() time.Duration
	// Spent says that the lead has been in a phase beside the loop.
	Spent(p Phase, since time.Duration)
	// Fetched, Started and Ended follow the subtasks. One may end without having started.
	Fetched(n int)
	Started()
	Ended(Milestones, *runner.Failure)
	// Reported says that the source has taken results.
	Reported([]runner.Result)
}

type unobserved struct{}

func (unobserved) Lap(Phase)                         {}
func (unobserved) Busy() uint32                      { return 0 }
func (unobserved) Ticked([]uint32)                   {}
func (unobserved) Now() time.Duration                { return 0 }
func (unobserved) Spent(Phase, time.Duration)        {}
func (unobserved) Fetched(int)                       {}
func (unobserved) Started()                          {}
func (unobserved) Ended(Milestones, *runner.Failure) {}
func (unobserved) Reported([]runner.Result)          {}
