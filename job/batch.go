package job

import (
	"cmp"
	"context"
	"path/filepath"
	"slices"
	"time"

	"lockstep/job/pool"
	"lockstep/rank"
	"lockstep/source/batchfile"
	"lockstep/source/table"
)

// stallWarning is the longest that storage stalls without a word.
const stallWarning = 10 * time.Second

// overwritten marks a run in which --overwrite has had its effect.
const overwritten = "overwritten"

// Batch is a job that answers a file.
type Batch struct {
	Files       batchfile.Options
	Table       *table.Options // nil if the input is not one
	Defaults    table.DefaultFlags
	MaxFailures Allowance
}

// Prepare reads the files that flags name, and checks all that needs no model. It returns nil unless the input is a table.
func (b *Batch) Prepare(ctx context.Context) (*table.Job, error) {
	defaults, err := b.Defaults.Load(ctx)
	if err != nil {
		return nil, err
	}
	if b.Files.Params = defaults.Params; b.Table == nil {
		return nil, nil //nolint:nilnil // as the comment says
	}
	return table.Prepare(ctx, *b.Table, b.Files, defaults)
}

// Run does this rank's part and returns its exit code. Ending ctx interrupts
// the job. The process must then exit: a device op may still be running.
func (b Batch) Run(ctx context.Context, w World, o Options) int {
	m := newMember(ctx, w, o)
	o.Recorder.CountByFile()
	defer m.halt(nil)
	defer context.AfterFunc(ctx, func() { m.halt(rank.Interruption(ctx)) })()
	in, inErr := filepath.Abs(b.Files.Input)
	out, outErr := filepath.Abs(b.Files.Output)
	if err := cmp.Or(inErr, outErr); err != nil {
		m.giveUpIf(permanentFailure(err.Error()))
		m.halt(permanentFailure(err.Error()))
	}
	m.paths = []batchfile.Setting{{Name: "--input-file", Value: in}, {Name: "--output-file", Value: out}}
	if !m.owns() {
		return (&guest{member: m, supply: &poolGuest{member: m}}).run()
	}
	own := &batchOwner{owner: owner{member: m}, Batch: b, file: watched{paths: b.Files, every: min(o.Patience, stallWarning), log: o.Log}}
	return own.run(own.work, own.verdict)
}

// batchOwner is the owner of a Batch.
type batchOwner struct {
	owner
	Batch
	file     watched
	failures failureWatch // file, as the ranks report to it

	// These are set once the model is loaded and the attempt has begun.
	started      time.Time
	stopProgress func()
	pool         *pool.Pool // if there are several replicas
}

func (o *batchOwner) work() (err error) {
	if err := o.file.check(o.ctx, &o.Batch); err != nil {
		return err
	}
	if err := o.gather(); err != nil {
		return err
	}
	if err := o.agree(o.Model); err != nil {
		return err
	}
	if err := o.openFiles(); err != nil {
		return err
	}
	// After a failure to store, closing only repeats it.
	defer func() { err = firstCause(err, o.file.Close()) }()
	untrack := o.Recorder.Track(o.snapshotFile)
	if counts := o.file.Counts(); counts.Pending == 0 {
		err = o.begin(o.ctx)
	} else {
		err = o.answer(counts)
	}
	untrack()
	if err != nil {
		return err
	}
	return o.file.Finish(o.ctx)
}

func (o *batchOwner) openFiles() error {
	o.Files.Restarted, o.Files.Progress = o.Agent.Attempt() > 0, o.Agent.Progress
	files := o.Files
	files.Dated = o.description.Dated
	if files.Overwrite {
		done, err := o.Agent.Marked(o.ctx, overwritten)
		if err != nil {
			return err
		}
		files.Overwrite = !done
	}
	return o.file.open(o.ctx, files, o.description.Task, slices.Concat(o.description.Digests, o.description.Settings))
}

// begin leaves its mark before any result is stored, so that a restart discards all of an earlier run's and none of this one's.
func (o *batchOwner) begin(ctx context.Context) error {
	if err := o.file.Begin(ctx); err != nil || !o.Files.Overwrite {
		return err
	}
	return o.Agent.Mark(ctx, overwritten)
}

// answer runs the pending requests. When it returns, all that were fetched are reported.
func (o *batchOwner) answer(counts batchfile.Counts) error {
	facts := []any{"requests", counts.Pending, "kept", counts.Kept}
	if o.Engine.NeedsModel() {
		facts = append([]any{"model", o.Model}, facts...)
	}
	err := o.start(o.openSource, facts...)
	if o.pool != nil {
		err = firstCause(err, o.pool.Close(reportGrace))
	}
	if o.stopProgress != nil {
		o.stopProgress()
	}
	return err
}

// openSource begins the attempt, now that a model is loaded and nothing else can refuse the job.
func (o *batchOwner) openSource(ctx context.Context) (source rank.Source, err error) {
	if err := o.begin(ctx); err != nil {
		return nil, err
	}
	o.failures.files, o.failures.allowed, o.failures.halt = o.file, o.MaxFailures, o.halt
	source = &o.failures
	if o.replicas() > 1 {
		if source, err = o.share(ctx, source); err != nil {
			return nil, err
		}
	}
	o.started, o.stopProgress = time.Now(), o.Display.Track(o.Log, o.snapshot)
	return source, nil
}
