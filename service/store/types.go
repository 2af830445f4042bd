package store

import (
	"encoding/json"
	"errors"
	"time"

	"lockstep/runner"
	"lockstep/service/pipeline"
	"lockstep/source/feed"
)

// Kinds of refusal, for errors.Is. A refused call changes nothing. Any other error is the database's.
var (
	ErrNotFound = errors.New("not found")
	ErrInvalid  = errors.New("invalid")
	ErrConflict = errors.New("conflict")      // not in a state that allows it
	ErrFull     = errors.New("queue is full") // past Options.MaxQueued or MaxBatches
	ErrLarge    = errors.New("too large")     // past MaxReadBytes
	ErrSession  = errors.New("session ended") // the worker must Join again
)

// Codes of the failures that the store itself finds.
const (
	CodeTimeout    = "timeout"     // a lease outlasted its stage's timeout
	CodeWorkerLost = "worker_lost" // the worker fell silent or died

	CodePayloadTooLarge = "payload_too_large" // a stage reads more from earlier ones than a worker can be sent
)

// MaxReadBytes bounds the params and outputs of several tasks that are read together.
const MaxReadBytes = 64 << 20

// maxPayloadBytes bounds what a stage gathers from the stages before it, so that one message can carry it.
const maxPayloadBytes = 1 << 30

// MaxPriority bounds a priority, on either side of zero. A task that has it is an interactive request:
// it has one stage and no files, and is not kept.
const MaxPriority = 1000

// Status is the state of a task or of one of its stages.
type Status string

// Only stages are Waiting or Skipped.
const (
	Waiting   Status = "waiting" // for earlier stages
	Queued    Status = "queued"
	Running   Status = "running"
	Succeeded Status = "succeeded"
	Failed    Status = "failed"
	Cancelled Status = "cancelled"
	Skipped   Status = "skipped" // because another stage failed
)

// Ended reports whether nothing more will happen, unless the task is resumed.
func (s Status) Ended() bool { return s != Waiting && s != Queued && s != Running }

// Submission is a new task.
type Submission struct {
	Pipeline *pipeline.Pipeline
	Params   []byte            // a JSON object; for pipeline.Single, the payload
	Inputs   map[string]string // the id of a File for each of the pipeline's inputs
	Priority int               // higher runs sooner
	Key      string            // if set, submitting it again gives the same task
	Listener string            // from Listen, to get partial results
}

// Task is a task as it stood at one moment. The lines of a batch are not seen as Tasks.
type Task struct {
	ID             int64
	Key            string
	Pipeline       string // empty for a plain request
	Priority       int
	Status         Status
	Failure        *runner.Failure // of the first stage that failed
	Params         []byte
	Stages         []Stage
	Created, Ended time.Time
}

// Stage is one subtask of a Task.
type Stage struct {
	Name           string
	Runner         pipeline.Runner
	Status         Status
	Attempt        int    // leases so far
	Worker         string // that had the last lease
	Output         []byte
	Files          map[string]string // the name of each output in the data store, once it has succeeded
	Failure        *runner.Failure   // of the last attempt that failed, unless a later one succeeded
	Started, Ended time.Time         // of the last lease
}

// Filter selects tasks outside batches, newest first.
type Filter struct {
	Status Status // empty for any
	Before int64  // only lower ids; 0 for any
	Limit  int
}

// Session is one connection of a worker. The worker's leases outlive it.
type Session struct {
	Worker string // its id, which it keeps when its ranks restart
	Epoch  int64  // a later Join ends the sessions before it
}

// Held names a lease.
type Held struct {
	ID      string
	Attempt int
}

// Offer is something that a worker can run.
type Offer struct {
	Runner pipeline.Runner
	// Fingerprint stands for all that decides its answers. A batch goes only to workers with that of its first lease.
	Fingerprint string
	// Coarse covers only the model's files. A batch that is pinned to it takes the Fingerprint of its next lease.
	Coarse string
	Urgent bool // take only work of MaxPriority
	// Ahead is how much of the claim's limit is beyond the worker's capacity. Only stages that can wait there fill it.
	Ahead int
}

// Fits reports whether the offer may run a batch that is pinned to a fingerprint, or to none.
func (o Offer) Fits(pin string) bool { return pin == "" || pin == o.Fingerprint || pin == o.Coarse }

// Lease is a subtask that a worker holds. Its Inputs and Outputs are names in the data store. Each
// attempt has its own names for outputs, so that a stale one overwrites nothing.
type Lease struct {
	runner.Subtask
	Runner          pipeline.Runner
	Pipeline, Stage string    // names
	Listener        string    // for Tell, if Stream is set
	Queued          time.Time // when it became ready to run
}

// Verdict says what became of a reported result. Each is final, and the worker may forget the result.
type Verdict int

const (
	Stale    Verdict = iota // the lease had ended, and the result was dropped
	Stored                  // it is durable
	Repeated                // it had been stored before
)

// Reply answers a Beat.
type Reply struct {
	Orders feed.Orders // from an operator: Drain or Stop
	Gone   bool        // the session has ended
}

// Beat is a worker's sign of life.
type Beat struct {
	Session
	Status json.RawMessage // nil keeps the last
}

// Worker is a member of the fleet.
type Worker struct {
	ID           string
	Info, Status json.RawMessage // from Join and Heartbeat
	Orders       feed.Orders
	Leases       int
	Joined, Seen time.Time
}

// Queue counts the unfinished subtasks of one stage at one priority, or of one model in one batch.
type Queue struct {
	Runner                   pipeline.Runner
	Pipeline, Stage          string
	Batch, Fingerprint       string
	Priority                 int
	BatchSize                int // of the stage; 0 if it has none
	Waiting, Queued, Running int
}

// Changes is what one commit did, on this server or another.
type Changes struct {
	Ready   []pipeline.Runner `json:",omitempty"` // a Claim of these may now get more
	Revoked []Revocation      `json:",omitempty"` // leases ended by a cancel, a timeout or silence
	Ended   []Ending          `json:",omitempty"`
	Workers []string          `json:",omitempty"` // these have a new order or session, or are gone
	Batches []string          `json:",omitempty"` // these are new, or may have become Settled
	// CancelledLines counts the lines that ended with their batch, which Ended leaves out.
	CancelledLines int  `json:",omitempty"`
	Local          bool `json:"-"` // this server made the commit
}

// Revocation tells a worker to stop running a subtask.
type Revocation struct {
	Worker string
	Held
}

// Ending is the end of a task.
type Ending struct {
	Task   int64
	Status Status
}

// Partial is a partial result. If a later one has a higher Attempt, the stage has started again.
type Partial struct {
	Listener string
	Held
	Data []byte
}

// File is an upload, or the output of a batch. Its bytes are in the data store, at Blob.
type File struct {
	ID, Name, Purpose string
	Key               string // of an upload that may be repeated; no two files share one
	Size              int64
	Created           time.Time
}

// Blob is the file's name in the data store.
func (f File) Blob() string { return "files/" + f.ID }

// Page selects files or batches, newest first unless Ascending.
type Page struct {
	After     string // the id of the last one seen, which may have been deleted within the last day
	Limit     int
	Ascending bool
}

// BatchStatus has the values of OpenAI's API.
type BatchStatus string

const (
	BatchValidating BatchStatus = "validating"
	BatchInProgress BatchStatus = "in_progress"
	BatchFinalizing BatchStatus = "finalizing"
	BatchCancelling BatchStatus = "cancelling"
	BatchCompleted  BatchStatus = "completed"
	BatchCancelled  BatchStatus = "cancelled"
	BatchFailed     BatchStatus = "failed"
)

// Batch is a file of requests, each of which is a task of one stage.
type Batch struct {
	ID, InputFile string
	Priority      int
	Info          json.RawMessage // the caller's: endpoint, metadata and so on

	Status BatchStatus
	// Settled says that nothing more will run, and that the batch waits for FinishBatch.
	Settled                      bool
	Total, Ingested              int // lines in the file, and lines queued so far
	Succeeded, Failed, Cancelled int
	Errors                       json.RawMessage // from FailBatch
	OutputFile, ErrorFile        string

	Created, Started, Cancelling, Ended time.Time
}

// Line is one request of a batch.
type Line struct {
	CustomID string
	Runner   pipeline.Runner
	Payload  []byte
	Turn     int // of a batch's lines for one runner, a lower turn is leased first, and of equal turns the earlier line
}

// LineResult is how a Line ended.
type LineResult struct {
	Task     int64 // unique among all lines and tasks
	CustomID string
	Status   Status
	Output   []byte
	Failure  *runner.Failure
}
