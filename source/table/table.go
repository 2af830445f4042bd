// Package table is the source of a `lockstep run` whose input and output are tables. It makes a request of each row,
// has package batchfile store the results, and at the end joins those to the rows.
//
// The results stay in the folder OUT.lockstep, so that a later run redoes only what has changed. OUT appears by one
// rename, and is removed before any answer changes, so the process may die at any moment. An OUT that this package
// did not write, or that was edited since, is replaced only under Overwrite. docs/reference/tables.md has the formats.
//
// Errors are as in batchfile.
package table

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"

	"github.com/zeebo/xxh3"

	"lockstep/internal/filemode"
	"lockstep/internal/permanent"
	"lockstep/runner"
	"lockstep/source/batchfile"
	"lockstep/source/table/tablefile"
)

// The folder beside OUT, and what it holds.
const (
	storeSuffix  = ".lockstep"
	answersName  = "answers.jsonl"
	manifestName = "table.json"
)

// Options says how the rows of a table become requests.
type Options struct {
	Inputs []string
	// These name files, and are all empty for a handler, which gets each row as a JSON object.
	Template, QueryTemplate, System string
	IDColumn                        string // without one, a row is known by its number
	ColumnPrefix                    string // of the columns that are added
}

// StorePath is the batchfile.Options.Store of a table's job.
func StorePath(output string) string {
	if resolved, err := batchfile.CheckPlace(output); err == nil { // Prepare tells of the error
		output = resolved
	}
	return filepath.Join(output+storeSuffix, answersName)
}

// Job is a table and the means to make requests of it, all checked as far as they can be without a model.
type Job struct {
	Options
	files    batchfile.Options
	defaults *Defaults
	out      string // with links resolved; empty in a dry run that has none
	input    *tablefile.Table
	prompt   prompt
}

// Prepare reads the job's small files and the table's columns, and changes nothing.
func Prepare(ctx context.Context, o Options, files batchfile.Options, defaults *Defaults) (j *Job, err error) {
	j = &Job{Options: o, files: files, defaults: defaults}
	if files.Output != "" {
		if j.out, err = batchfile.CheckPlace(files.Output); err != nil {
			return nil, err
		}
		if err := tablefile.CheckName(files.Output); err != nil {
			return nil, err
		}
	}
	if err := cmp.Or(j.prompt.load(o), defaults.checkForTable()); err != nil {
		return nil, err
	}
	source := tablefile.Source{Paths: o.Inputs, Skip: j.isOwn, Wanted: j.prompt.wanted(o.IDColumn), Limit: files.Limit}
	if files.Spool.Input != "" {
		source.Paths = []string{files.Spool.Input}
	}
	if j.input, err = tablefile.Open(ctx, source); err != nil {
		return nil, err
	}
	for _, path := range j.input.Paths() {
		if j.isOwn(path) {
			return nil, refuse("the output %s is, or would replace, the input %s; choose another output", files.Output, path)
		}
	}
	for _, note := range j.input.Notes[:min(len(j.input.Notes), 3)] {
		files.Log.Info(note)
	}
	if err := j.prompt.check(j.input.Columns, o); err != nil || j.out == "" {
		return j, err
	}
	return j, j.tryWriting(ctx)
}

// tryWriting finds, before any work, a column that cannot be copied to the output.
func (j *Job) tryWriting(ctx context.Context) error {
	out, err := tablefile.NewWriter(io.Discard, j.files.Output, j.input.Columns, j.input.Metadata)
	if err == nil {
		readErr := j.input.Read(ctx, j.input.Columns, func(b *tablefile.Batch) bool {
			err = out.Write(b)
			return false
		})
		if readErr != nil {
			return readErr
		}
	}
	if err != nil {
		return refuse("the input's columns cannot be written to %s: %w; save the input again with plainer types, or choose another format", j.files.Output, err)
	}
	return nil
}

// isOwn reports whether a path is the output, or lies in the store of any table's job.
func (j *Job) isOwn(path string) bool {
	this, err := os.Stat(path)
	if out, outErr := os.Stat(j.out); err == nil && outErr == nil && os.SameFile(this, out) {
		return true
	}
	if err == nil && !this.IsDir() {
		path = filepath.Dir(path)
	}
	return strings.HasSuffix(filepath.Clean(path), storeSuffix)
}

// bind settles the requests and the columns, now that it is known what the model does.
func (j *Job) bind(task runner.Task) (o batchfile.Options, added answerColumns, err error) {
	requests, err := newRequests(j, task)
	if err != nil {
		return o, nil, err
	}
	if added, err = newAnswerColumns(j, task); err != nil {
		return o, nil, err
	}
	o = j.files
	o.Rows, o.Params = requests, j.defaults.Params
	return o, added, nil
}

// DryRun is that of batchfile.
func (j *Job) DryRun(ctx context.Context, task runner.Task, c batchfile.Checker) (batchfile.Findings, error) {
	o, _, err := j.bind(task)
	if err != nil {
		return batchfile.Findings{}, err
	}
	return batchfile.DryRun(ctx, o, c)
}

// File is one attempt at a Job, and is used as a batchfile.File is.
type File struct {
	*batchfile.File
	job      *Job
	added    answerColumns
	manifest manifest
	written  fs.FileInfo  // OUT as Open found it, or nil
	unusable atomic.Int64 // stored successes that the table gives as errors
}

// Open is that of batchfile. files has the job's Options as they now stand.
func (j *Job) Open(ctx context.Context, task runner.Task, files batchfile.Options, settings []batchfile.Setting) (_ *File, err error) {
	f := &File{job: j}
	j.files = files
	if files, f.added, err = j.bind(task); err != nil {
		return nil, err
	}
	folder := filepath.Dir(files.Store)
	err = os.Mkdir(folder, filemode.Folder(filemode.File(filepath.Dir(j.out), j.input.Paths()...)))
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, fmt.Errorf("make the folder for the results: %w", err)
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, f.Close())
		}
	}()
	if f.manifest, err = readManifest(folder); err != nil && !files.Overwrite {
		return nil, err
	}
	// Requests that differ because the rows do may come of a wrong input.
	files.RedoEdited = f.manifest.Recipe != j.recipe() && f.manifest.Input == j.inputSizes()
	if f.File, err = batchfile.Open(ctx, files, settings); err != nil {
		return nil, err
	}
	if f.Overwrites() {
		f.manifest = manifest{}
		return f, nil
	}
	if f.manifest, err = readManifest(folder); err != nil { // again, now under the lease
		return nil, err
	}
	return f, f.recogniseOut(ctx)
}

// recipe covers all that makes requests of rows.
func (j *Job) recipe() string {
	return fmt.Sprintf("%016x%016x", j.prompt.digest, j.defaults.Params.Digest())
}

func (j *Job) inputSizes() string {
	return fmt.Sprintf("%016x", xxh3.HashString(fmt.Sprint(j.input.Sizes())))
}

// Begin removes an OUT that is about to be out of date.
func (f *File) Begin(ctx context.Context) error {
	requests := fmt.Sprintf("%016x", f.Digest())
	if f.manifest.Requests != requests {
		if err := f.removeOut(); err != nil {
			return err
		}
	}
	if err := f.File.Begin(ctx); err != nil {
		return err
	}
	next := f.manifest
	next.Recipe, next.Input, next.Requests, next.Rows = f.job.recipe(), f.job.inputSizes(), requests, f.File.Counts().Total
	return f.writeManifest(next)
}

// Finish writes OUT, unless it is already what that would give.
func (f *File) Finish(ctx context.Context) error {
	if err := f.File.Finish(ctx); err != nil {
		return err
	}
	return f.publish(ctx)
}

// Counts has as failed, once the job is finished, the answers that do not fit their columns.
func (f *File) Counts() batchfile.Counts {
	c, unusable := f.File.Counts(), int(f.unusable.Load())
	fresh := min(unusable, c.Succeeded)
	c.Failed, c.Succeeded, c.Kept = c.Failed+unusable, c.Succeeded-fresh, c.Kept-(unusable-fresh)
	c.Cut = max(c.Cut-unusable, 0)
	return c
}

// Close leaves no folder if nothing was stored.
func (f *File) Close() (err error) {
	if f.File != nil {
		err = f.File.Close()
	}
	_ = os.Remove(filepath.Dir(f.job.files.Store)) // which fails unless it is empty
	return err
}

func refuse(format string, args ...any) error { return permanent.Usage(fmt.Errorf(format, args...)) }
