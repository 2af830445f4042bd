// Package staging gives subtasks their files.
//
// It wraps a source whose subtasks name their files by key. Before a runner sees
// a subtask, its inputs are fetched into a scratch folder; before the source
// hears of a success, every declared output is stored. A file that cannot be
// moved fails its own subtask, by name, and no other.
package staging

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"lockstep/rank"
	"lockstep/runner"
)

// transfers is the number of subtasks whose files move at once, in each direction.
const transfers = 4

// File is one input or output of one attempt at a subtask.
type File struct {
	ID      string
	Attempt int
	Name    string
	Key     string // what the source's subtask has under Name
}

// Files moves files. A path ends in the file's key, and its folder exists and belongs to the one subtask.
type Files interface {
	Get(ctx context.Context, f File, path string) error
	Put(ctx context.Context, f File, path string) error
}

// Source is a rank.Source whose subtasks have paths in place of keys.
type Source struct {
	rank.Relay
	files   Files
	scratch string
	cancels chan string

	open context.Context

	reporting sync.Mutex // the inner source takes one report at a time

	mu     sync.Mutex
	staged map[string]*folder // by the id of a subtask with files
}

var _ interface {
	rank.Source
	rank.Canceller
	rank.Listener
	rank.UrgentSource
} = (*Source)(nil)

// New wraps inner. Every rank must reach scratch at the same path. Transfers end with ctx.
// The files of subtasks that are never reported are left to the owner of scratch.
func New(ctx context.Context, inner rank.Source, files Files, scratch string) *Source {
	s := &Source{Relay: rank.Relay{Source: inner}, files: files, scratch: scratch, open: ctx, cancels: make(chan string), staged: map[string]*folder{}}
	go s.passCancels(s.Relay.Cancels())
	return s
}

// passCancels ends a transfer at once, even while the reader of Cancels waits for it in Report.
func (s *Source) passCancels(ids <-chan string) {
	for waiting := []string(nil); ; {
		var to chan<- string
		var next string
		if len(waiting) > 0 {
			to, next = s.cancels, waiting[0]
		}
		select {
		case id := <-ids:
			if f := s.find(id); f != nil {
				f.cancel(runner.Cancelled)
			}
			waiting = append(waiting, id)
		case to <- next:
			waiting = waiting[1:]
		case <-s.open.Done():
			return
		}
	}
}

func (s *Source) find(id string) *folder {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.staged[id]
}

// Cancels implements rank.Canceller.
func (s *Source) Cancels() <-chan string { return s.cancels }

// Fetch implements rank.Source. It reports the subtasks whose inputs cannot be had.
func (s *Source) Fetch(ctx context.Context, limit int) ([]runner.Subtask, error) {
	return s.fetch(ctx, limit, s.Relay.Fetch)
}

// FetchUrgent implements rank.UrgentSource.
func (s *Source) FetchUrgent(ctx context.Context, limit int) ([]runner.Subtask, error) {
	return s.fetch(ctx, limit, s.Relay.FetchUrgent)
}

func (s *Source) fetch(ctx context.Context, limit int, from func(context.Context, int) ([]runner.Subtask, error)) ([]runner.Subtask, error) {
	for {
		subtasks, err := from(ctx, limit)
		if !slices.ContainsFunc(subtasks, runner.Subtask.HasFiles) {
			return subtasks, err
		}
		ready, failed := s.stage(ctx, subtasks)
		if err := s.tell(failed); err != nil {
			return ready, err
		}
		if len(ready) > 0 || err != nil {
			return ready, err
		}
	}
}

func (s *Source) stage(ctx context.Context, subtasks []runner.Subtask) (ready []runner.Subtask, failed []runner.Result) {
	folders := make([]*folder, len(subtasks))
	s.mu.Lock()
	for i, t := range subtasks {
		if t.HasFiles() {
			folders[i] = newFolder(s.open, t)
			s.staged[t.ID] = folders[i]
		}
	}
	s.mu.Unlock()

	failures := each(folders, func(f *folder) *runner.Failure {
		defer context.AfterFunc(ctx, func() { f.cancel(runner.Interrupted) })()
		return f.fill(s.files, s.scratch)
	})
	for i, t := range subtasks {
		if f := folders[i]; f != nil {
			// A cancel that came while others were fetched has gone to a reader that did not know the subtask.
			if failure := f.explain(failures[i]); failure != nil {
				failed = append(failed, runner.Result{ID: t.ID, Attempt: t.Attempt, Failure: failure})
				continue
			}
			t.Inputs, t.Outputs = f.paths(inputs, t.Inputs), f.paths(outputs, t.Outputs)
		}
		ready = append(ready, t)
	}
	return ready, failed
}

// each calls move for the folders that are not nil, a few at a time.
func each(folders []*folder, move func(*folder) *runner.Failure) []*runner.Failure {
	failures := make([]*runner.Failure, len(folders))
	var group errgroup.Group
	group.SetLimit(transfers)
	for i, f := range folders {
		if f != nil {
			group.Go(func() error {
				failures[i] = move(f)
				return nil
			})
		}
	}
	_ = group.Wait() // failures has the errors
	return failures
}

// Report implements rank.Source. A success becomes a failure unless all its outputs are stored.
func (s *Source) Report(results []runner.Result) error {
	var now, later []runner.Result
	var folders []*folder
	for _, r := range results {
		if f := s.find(r.ID); f != nil && r.Failure == nil {
			later, folders = append(later, r), append(folders, f)
		} else {
			now = append(now, r)
		}
	}
	err := s.tell(now)
	for i, failure := range each(folders, func(f *folder) *runner.Failure { return f.store(s.files) }) {
		if failure != nil {
			later[i].Output, later[i].Failure = nil, folders[i].explain(failure)
		}
	}
	return errors.Join(err, s.tell(later))
}

// tell removes the folders first, since a subtask may be fetched again as soon as it is reported.
func (s *Source) tell(results []runner.Result) error {
	if len(results) == 0 {
		return nil
	}
	for _, r := range results {
		s.remove(r.ID)
	}
	s.reporting.Lock()
	defer s.reporting.Unlock()
	return s.Relay.Report(results)
}

func (s *Source) remove(id string) {
	s.mu.Lock()
	f := s.staged[id]
	delete(s.staged, id)
	s.mu.Unlock()
	if f != nil {
		f.cancel(nil)
		_ = os.RemoveAll(f.path) // a rank may still be writing; the scratch folder's owner has the last word
	}
}
