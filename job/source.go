package job

import (
	"context"
	"fmt"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/rank"
	"lockstep/runner"
	"lockstep/source/batchfile"
	"lockstep/source/table"
)

// files is the part of a batchfile.File that a job uses.
type files interface {
	rank.Source
	Requeue([]runner.Subtask) error
	Counts() batchfile.Counts
	Begin(context.Context) error
	Finish(context.Context) error
	Close() error
}

// watched says so when storage stalls. Nothing else does: the ranks wait for it, and none is frozen.
// A large file can take as long on sound storage, and is reported alike.
type watched struct {
	files // once they are open
	paths batchfile.Options
	every time.Duration
	log   hclog.Logger
	table *table.Job // nil for a file of requests
}

func (w *watched) check(ctx context.Context, b *Batch) (err error) {
	defer w.watch("looking up "+w.paths.Input+" and "+w.paths.Output, always)()
	if w.table, err = b.Prepare(ctx); err != nil || w.table != nil {
		return err
	}
	return batchfile.Check(w.paths)
}

func (w *watched) open(ctx context.Context, o batchfile.Options, task runner.Task, job []batchfile.Setting) (err error) {
	defer w.watch("reading "+w.paths.Input+" and opening "+w.paths.Output, always)()
	var opened files
	if w.table != nil {
		opened, err = w.table.Open(ctx, task, o, job)
	} else {
		opened, err = batchfile.Open(ctx, o, job)
	}
	if err == nil {
		w.files = opened
	}
	return err
}

func (w watched) Begin(ctx context.Context) error {
	defer w.watchOutput()()
	return w.files.Begin(ctx)
}

func (w watched) Finish(ctx context.Context) error {
	defer w.watch("assembling "+w.paths.Output, always)()
	return w.files.Finish(ctx)
}

func (w watched) Close() error {
	defer w.watchOutput()()
	return w.files.Close()
}

func (w watched) Fetch(ctx context.Context, limit int) ([]runner.Subtask, error) {
	// While requests run, Fetch may be waiting for them, to try a suspect alone.
	defer w.watch("reading "+w.paths.Input, func() bool { return w.Counts().Running == 0 })()
	return w.files.Fetch(ctx, limit)
}

func (w watched) Report(results []runner.Result) error {
	defer w.watchOutput()()
	return w.files.Report(results)
}

func (w watched) Requeue(subtasks []runner.Subtask) error {
	defer w.watchOutput()()
	return w.files.Requeue(subtasks)
}

func (w watched) watchOutput() (stop func()) {
	return w.watch("storing results in "+w.paths.ResultsPath()+".partial", always)
}

func always() bool { return true }

// watch warns regularly, whenever stalled agrees, until stop is called.
func (w watched) watch(what string, stalled func() bool) (stop func()) {
	start, done := time.Now(), make(chan struct{})
	timer := time.AfterFunc(w.every, func() {
		for again := time.Tick(w.every); ; {
			due := stalled()
			select {
			case <-done:
				return
			default:
			}
			if due {
				w.log.Warn(fmt.Sprintf("storage is slow or stalled: %s has taken %v so far; the job waits for it", what, time.Since(start).Round(time.Second)))
			}
			select {
			case <-done:
			case <-again:
			}
		}
	})
	return func() {
		timer.Stop()
		close(done)
	}
}
