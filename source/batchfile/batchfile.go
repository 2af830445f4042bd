// Package batchfile is the source of `lockstep run`: it hands out the lines of a
// JSONL file of requests and stores their results so that none is lost or repeated.
// Package internal/envelope has the format of a line; neither knows what a body means.
//
// Results are appended to OUT.partial/NNNNNN.jsonl, a file for each attempt. Finish
// copies them in input order to a temporary file, renames that to OUT, and removes
// OUT.partial. An attempt that has anything to change first moves OUT into
// OUT.partial, so OUT exists only while it is complete. Each step is one rename
// made under the lease OUT.lease, and a stored result is never modified, nor removed before
// its copy is durable (see carry.go), so the process may die at any moment.
// docs/reference/output.md and input.md have the formats. An input or
// output that is a pipe goes through a Spool, which outlives a restart but not the run.
//
// A bad line costs that line only, and so does a request that keeps crashing the
// ranks (see isolate.go). Whatever the user must put right before the job
// can run is an error that matches permanent.ErrUsage, and leaves earlier results as they
// were. Other errors are failures of storage, a lost lease, or an input that changed
// during the run; after them the same command resumes.
package batchfile

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/hashicorp/go-hclog"

	"lockstep/internal/filemode"
	"lockstep/rank"
	"lockstep/source/batchfile/internal/envelope"
	"lockstep/source/internal/jsonline"
	"lockstep/source/lease"
	"lockstep/source/prefix"
)

// Options names the files of a job and says what may happen to earlier results.
type Options struct {
	Input, Output string
	// Rows, if set, takes the place of the input's lines, and Input is only its name.
	Rows Rows
	// Store, if set, takes the place of OUT, and Output is only its name.
	Store  string
	Params Params
	// Limit is how many of the input's first requests to answer, or 0 for all. Rows apply their own.
	Limit int
	// Spool stands in for whichever of them is a stream. It comes from OpenStreams.
	Spool Spool
	// AnyObject makes a request of each line that is a JSON object, and hands it out as it is.
	AnyObject bool
	// FileFields are the fields of such an object that name files. To edit one of those is to edit the line.
	FileFields []string
	// Models are the names of the job's model. In an input that names several models, a line that names another fails.
	Models []string
	// Vet sees each valid line of the shard before any result is touched. Its error refuses the job. It may be nil.
	Vet func(id string, line []byte) error
	// Modules may be nil, and must be if the output is a stream.
	Modules Modules
	// Dated says that answers depend on the day. Each request is then told the day of the job's first stored answer.
	Dated bool
	// RedoChanged runs edited requests again and sets their answers aside with those of removed ones.
	RedoChanged bool
	// RedoEdited does so only if none was removed.
	RedoEdited bool
	// Overwrite discards all earlier results. A restart within one run must not set it.
	Overwrite bool
	// Outer limits Overwrite to once for each of these jobs, until OUT is complete.
	Outer []OuterJob
	// Shard selects the requests of the input that this job answers.
	Shard Shard
	// Restarted says that the last attempt crashed and its supervisor started this
	// one. Only then is the crash held against the requests that were running.
	Restarted bool
	// Progress is called when a request succeeds, and must be quick. An isolation calls
	// it between any two of its crashes, unless the group can answer nothing. It may be nil.
	Progress func()
	Log      hclog.Logger // nil is silent

	// afterStep, for tests, is called after each change on disk.
	afterStep func(step string)
}

// Counts sorts the requests of a job by where they stand. Those from Kept to Pending sum to Total.
type Counts struct {
	Total       int
	Kept        int // succeeded in an earlier attempt
	Succeeded   int // in this attempt
	Failed      int // in this attempt, bad lines and condemned requests included
	Interrupted int // reported as interrupted or rank_failed
	Running     int // fetched and not yet reported
	Pending     int // still to be fetched
	Outcomes
}

// File is one attempt at a job. Fetch, Report, Requeue and Counts may run concurrently
// with each other; Finish and Close run after they have returned.
type File struct {
	opts Options
	identity
	dir   store
	input *input
	files inputFiles

	// Fetch's place in the input.
	lines    *requestLines
	cursor   int
	ahead    prefix.LookAhead[waiting]
	fetchErr error

	mu      sync.Mutex
	index   index
	counts  Counts
	running map[string]int // custom_id to position in the index
	results []*os.File     // the files that entries point into
	journal *journal       // this attempt's file, last of results; nil if there is nothing to do
	records recordWriter
	ledger  ledger
	isolation

	streamedFailures int // of earlier attempts, which stand

	// What Open leaves for carryOver.
	stale       map[uint32]string // paths, by position in results
	dropped     int               // answers in those files to requests that were edited or removed
	fromFormat1 map[uint64]uint64 // the present request_hash by that of format 1, where they differ

	perm     fs.FileMode // for new files: no more open than the input, or the results before them
	complete bool        // OUT is the finished output
	closed   bool
}

var _ rank.Source = (*File)(nil)

// Open takes the lease on the output, indexes the input, and prepares to resume
// from whatever earlier attempts stored, which it leaves as they are. job lists all that changes answers.
func Open(ctx context.Context, o Options, job []Setting) (*File, error) {
	if o.Log == nil {
		o.Log = hclog.NewNullLogger()
	}
	if o.afterStep == nil {
		o.afterStep = func(string) {}
	}
	if o.Modules == nil {
		o.Modules = noModules{}
	}
	if o.Progress == nil {
		o.Progress = func() {}
	}
	out, err := checkPaths(o)
	if err != nil {
		return nil, err
	}
	f := &File{opts: o, identity: newIdentity(slices.Concat(job, o.Shard.settings()), o.Dated), running: map[string]int{}, perm: filemode.File(filepath.Dir(out), o.inputPaths()...)}
	f.dir = store{out: out, log: o.Log, afterStep: o.afterStep}
	if !o.Streamed() {
		if f.dir.lease, err = acquire(ctx, o, out); err != nil {
			return nil, err
		}
	}
	f.ledger.requests, f.idle = map[uint64]history{}, make(chan struct{}, 1)
	if err := f.prepare(ctx); err != nil {
		_ = f.Close()
		return nil, err
	}
	return f, nil
}

func acquire(ctx context.Context, o Options, out string) (*lease.Lease, error) {
	held, err := lease.Acquire(ctx, out+leaseSuffix, o.Log)
	if other, ok := errors.AsType[*lease.HeldError](err); ok {
		return nil, refuse("another run is writing %s: its lease is %w; wait for that run, stop it, or choose another output", o.Output, other)
	} else if errors.Is(err, lease.ErrNotLease) {
		return nil, refuse("%w, or choose another output", err)
	}
	return held, ExplainSpace(err)
}

func (f *File) prepare(ctx context.Context) (err error) {
	if f.input, err = openInput(f.opts); err != nil {
		return err
	}
	if err := f.input.scan(ctx, f.input.file, &f.index, f.opts.Shard, f.vet); err != nil {
		return err
	}
	f.files = newInputFiles(f.opts.FileFields, &f.index)
	if f.opts.Streamed() {
		err = f.resumeStream(ctx)
	} else {
		err = f.resume(ctx)
	}
	if err != nil {
		return err
	}
	f.records = f.newRecordWriter()
	outcomes := f.counts.Outcomes
	f.counts = f.index.count()
	f.counts.Outcomes = outcomes
	if f.counts.Kept > 0 {
		if err := f.opts.Modules.Check(); err != nil {
			return refuse("%w", err)
		}
	}
	return ctx.Err()
}

// vet shows Options.Vet the line that a scan has just indexed.
func (f *File) vet(_ *requestLines, l jsonline.Line, req envelope.Request) error {
	if f.opts.Vet == nil || f.index.at(f.index.len-1).state == rejected {
		return nil
	}
	if err := f.opts.Vet(string(req.ID), l.Text); err != nil {
		return refuse("%s %d: %w", f.opts.unit(), l.Number, err)
	}
	return nil
}

// Begin starts the attempt, and comes before Fetch and Finish. It is the first
// step to touch earlier results, so call it once nothing else can refuse the job.
func (f *File) Begin(ctx context.Context) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.closed {
		return fs.ErrClosed
	}
	defer f.index.forgetIDs()
	if err := ctx.Err(); err != nil || f.complete {
		return err
	}
	if f.opts.Streamed() {
		return f.beginStream(ctx)
	}
	if f.opts.Overwrite {
		if err := f.dir.discardAll(); err != nil {
			return err
		}
	}
	file, err := f.dir.beginAttempt(f.perm)
	if err != nil {
		return err
	}
	f.results = append(f.results, file)
	f.journal = newJournal(file, file.Sync)
	if err := f.recordOverwrite(); err != nil {
		return err
	}
	if err := f.opts.Modules.Begin(f.counts.Kept > 0); err != nil {
		return err
	}
	if err := f.storeRejections(ctx); err != nil {
		return err
	}
	if err := f.carryOver(ctx); err != nil {
		return err
	}
	return f.beginLedger() // which forgets the condemned, now that they are stored
}

// Counts returns the present state of the job. If Pending is 0 after Open, there
// is nothing for a runner to do and Finish may follow Begin at once.
func (f *File) Counts() Counts {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.counts
}

// Close makes all reported results durable and releases the lease. A second call
// does nothing.
func (f *File) Close() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.closed {
		return nil
	}
	f.closed = true
	var err error
	if f.journal != nil {
		if err = f.journal.stop(); err != nil {
			err = f.dir.failure(f.dir.storing(), err)
		}
	}
	f.closeResults()
	f.closeLedger()
	if f.lines != nil {
		f.lines.Close()
	}
	if f.input != nil {
		f.input.close()
	}
	if f.opts.Streamed() {
		return err
	}
	if f.journal != nil && !f.complete {
		f.dir.dropEmptyAttempt()
	}
	if releaseErr := f.dir.lease.Release(); releaseErr != nil {
		f.opts.Log.Warn(fmt.Sprintf("%v; the next run will take it over", releaseErr))
	}
	return err
}

// closeResults ignores errors because the files were only read, or are already synced.
func (f *File) closeResults() {
	for _, file := range f.results {
		_ = file.Close()
	}
	f.results = nil
}
