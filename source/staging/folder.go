package staging

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"lockstep/runner"
)

// The two halves of a folder.
const (
	inputs  = "in"
	outputs = "out"
)

// mostFiles bounds the inputs and outputs of one subtask, which a task's owner may be able to list.
const mostFiles = 10_000

// folder holds the files of one attempt at a subtask.
type folder struct {
	subtask runner.Subtask // with keys
	path    string         // set by fill
	wanted  context.Context
	cancel  context.CancelCauseFunc
}

func newFolder(ctx context.Context, t runner.Subtask) *folder {
	t.Payload = nil
	f := &folder{subtask: t}
	f.wanted, f.cancel = context.WithCancelCause(ctx)
	return f
}

func (f *folder) paths(half string, keys map[string]string) map[string]string {
	paths := make(map[string]string, len(keys))
	for name, key := range keys {
		paths[name] = filepath.Join(f.path, half, key)
	}
	return paths
}

// visit calls do for each file of one half, in the order of their names, until it fails.
func (f *folder) visit(half string, do func(file File, path string) *runner.Failure) *runner.Failure {
	keys := f.subtask.Inputs
	if half == outputs {
		keys = f.subtask.Outputs
	}
	paths := f.paths(half, keys)
	for _, name := range slices.Sorted(maps.Keys(keys)) {
		if failure := do(File{f.subtask.ID, f.subtask.Attempt, name, keys[name]}, paths[name]); failure != nil {
			return failure
		}
	}
	return nil
}

// fill makes the folder and fetches the inputs.
func (f *folder) fill(files Files, scratch string) *runner.Failure {
	if len(f.subtask.Inputs)+len(f.subtask.Outputs) > mostFiles {
		return &runner.Failure{Code: runner.CodeInputFailed, Message: fmt.Sprintf("a subtask may have at most %d files", mostFiles), Invalid: true}
	}
	scratch, err := filepath.Abs(scratch)
	if err == nil {
		err = os.MkdirAll(scratch, 0o700)
	}
	if err == nil {
		f.path, err = os.MkdirTemp(scratch, "subtask-")
	}
	if err != nil {
		return &runner.Failure{Code: runner.CodeInputFailed, Message: fmt.Sprintf("the worker cannot use its scratch folder: %v", err)}
	}
	for _, half := range []string{inputs, outputs} {
		if failure := f.visit(half, makeRoom); failure != nil {
			return failure
		}
	}
	return f.visit(inputs, func(file File, path string) *runner.Failure {
		return fail(runner.CodeInputFailed, file, "input %q could not be fetched: %v", files.Get(f.wanted, file, path))
	})
}

func makeRoom(file File, path string) *runner.Failure {
	if !filepath.IsLocal(file.Key) || filepath.Clean(file.Key) == "." {
		message := fmt.Sprintf("%q has the file name %q, which is not inside the subtask's folder", file.Name, file.Key)
		return &runner.Failure{Code: runner.CodeInputFailed, Message: message, Param: file.Name, Invalid: true}
	}
	return fail(runner.CodeInputFailed, file, "the worker has no place for %q: %v", os.MkdirAll(filepath.Dir(path), 0o700))
}

// store stores all the outputs, or none if one is missing.
func (f *folder) store(files Files) *runner.Failure {
	missing := f.visit(outputs, func(file File, path string) *runner.Failure {
		if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() { // a pipe or a device might never end
			return fail(runner.CodeOutputFailed, file, "output %q could not be stored: %v", errors.New("it is not a plain file"))
		}
		return runner.MissingOutput(file.Name, path)
	})
	if missing != nil {
		return missing
	}
	return f.visit(outputs, func(file File, path string) *runner.Failure {
		return fail(runner.CodeOutputFailed, file, "output %q could not be stored: %v", files.Put(f.wanted, file, path))
	})
}

// fail words err, if it is one, by a format that takes the file's name and then err.
func fail(code string, file File, format string, err error) *runner.Failure {
	if err == nil {
		return nil
	}
	return &runner.Failure{Code: code, Message: fmt.Sprintf(format, file.Name, err), Param: file.Name}
}

// explain prefers the reason for which the transfers were ended to the failure that it caused.
func (f *folder) explain(failure *runner.Failure) *runner.Failure {
	switch cause := context.Cause(f.wanted); {
	case cause == nil:
		return failure
	case errors.Is(cause, runner.Cancelled):
		return runner.Cancelled
	default:
		return runner.Interrupted
	}
}
