package runner

import "context"

// Subtask is one unit of work.
type Subtask struct {
	ID       string // unique among the subtasks that a source has out
	Attempt  int    // returned with the result, so that a source can refuse a stale one
	Priority int    // higher runs sooner
	Payload  []byte // opaque to all but the source and the runner
	Stream   bool   // someone waits for its partial results

	// Inputs and Outputs give a path, which every rank can reach, to each of its named files.
	// The source puts the inputs there, and stores the outputs before it accepts a success.
	Inputs, Outputs map[string]string

	ctx context.Context
}

// manyParts is the number of choices or inputs above which a request may keep a replica to itself for long.
const manyParts = 16

// Precedence orders a request of that many choices or inputs among others: the higher runs sooner. It follows
// Priority, but one with many parts that someone waits for gives way to the rest of its priority.
func (s Subtask) Precedence(parts int) int {
	if s.Stream && parts > manyParts {
		return 2*s.Priority - 1
	}
	return 2 * s.Priority
}

// Context ends when the subtask is no longer wanted, so that a slow Open can give up.
func (s Subtask) Context() context.Context {
	if s.ctx == nil {
		return context.Background()
	}
	return s.ctx
}

// WithContext returns a copy of s that has that Context.
func (s Subtask) WithContext(ctx context.Context) Subtask {
	s.ctx = ctx
	return s
}

// Result is how a subtask ended: with Output, or with a Failure.
type Result struct {
	ID      string
	Attempt int
	Output  []byte
	Failure *Failure
}

// Failure says why one subtask did not succeed.
type Failure struct {
	Code    string // for programs, such as "context_length_exceeded"
	Message string // for people
	Param   string // the request field at fault, if there is one
	// Invalid marks a fault of the request itself, which a retry would meet again.
	Invalid bool
}

func (f *Failure) Error() string { return f.Message }

// Codes of failures that are no fault of the request.
const (
	CodeInterrupted = "interrupted" // the job was asked to stop
	CodeRankFailed  = "rank_failed" // a rank failed or died
	CodeCancelled   = "cancelled"   // the source withdrew the subtask
)

// Failures that need no more words than their codes. They must not be modified.
var (
	Interrupted = &Failure{Code: CodeInterrupted, Message: "the job was interrupted before this request finished"}
	Cancelled   = &Failure{Code: CodeCancelled, Message: "cancelled"}
)
