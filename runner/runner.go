// Package runner defines the work that a rank loop drives.
//
// A subtask passes through a Runner in three stages. On the lead, beside the
// tick, Open checks it and turns it into work. Every rank then Admits that work
// and Steps. On the lead again, a Collector makes the output from what Step emits.
package runner

// Runner is one rank's part in running subtasks.
//
// Admit, Abort, Step and Busy are called from one goroutine, and in the same
// order on every rank. They must not let a clock or a queue change what they do.
// An error from any of them fails the whole group.
type Runner interface {
	// Capacity is the number of unfinished subtasks that keeps the runner busy. It may
	// change as subtasks end, and runs concurrently with the other methods.
	Capacity() int
	// Open prepares a subtask, or says why it cannot run. It runs concurrently with the other methods.
	Open(s Subtask) (work []byte, c Collector, f *Failure)

	// Admit starts on work from Open, which it must not retain.
	Admit(key uint64, work []byte) error
	// Abort drops admitted work, which may have ended already.
	Abort(key uint64)
	// Busy reports whether Step has anything to do.
	Busy() bool
	// Step runs one tick. It returns a digest of what it did, which must be equal on all ranks.
	Step(emit Emit) (digest uint64, err error)
}

// Emit passes data, which it copies, to the Collector of the work admitted under key.
// Only the lead's data is used, and only once every rank has finished the tick.
type Emit func(key uint64, data []byte)

// Collector builds the result of one subtask.
type Collector interface {
	// Add takes what Step emitted, and reports whether the subtask has ended. If
	// the ranks are still working on it then, it is aborted.
	Add(data []byte) (ended bool)
	// Result is called once the subtask has ended.
	Result() ([]byte, *Failure)
}

// Streamer is a Collector that has things to tell before its subtask ends, such as text or progress.
type Streamer interface {
	// Partial is called after each Add until it returns nil. The caller keeps what it returns.
	Partial() []byte
}

// Blocking is a Runner whose tick is one long call of something else, such as another process.
//
// Its ranks are not taken for stuck however long a tick lasts, so it must bound that
// itself. The subtasks of one fetch are admitted in one tick.
type Blocking interface {
	// Attach comes before the first Open, on the lead only. tell passes on a partial result of
	// admitted work without waiting for the tick to end. It keeps data, and any goroutine may call it.
	Attach(tell func(key uint64, data []byte))
}

// ConcurrentOpener is a Runner that can open several subtasks at once, so that a slow Open holds up no other.
type ConcurrentOpener interface {
	// OpensConcurrently only marks the Runner.
	OpensConcurrently()
}

// Queuer is a Runner in which admitted work may wait for its turn.
type Queuer interface {
	// OnStart comes before the first Open, on the lead only. Step then calls started when work begins to run, perhaps more than once.
	OnStart(started func(key uint64))
}

// Usage counts a runner's work.
type Usage struct {
	PromptTokens int64 `json:"prompt_tokens"`
	OutputTokens int64 `json:"output_tokens"`
}

// Pace is how the ranks of a replica have spent their time, in nanoseconds.
type Pace struct {
	First   int     `json:"first_rank"`
	Results int64   `json:"results"`   // reported
	Active  int64   `json:"active_ns"` // in which it had work
	Busy    []int64 `json:"busy_ns"`   // of that, what each rank did not spend waiting for the others
}
