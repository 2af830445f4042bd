package handler

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"lockstep/runner"
)

// mostNameBytes leaves room in a file name for a digest and a prefix.
const mostNameBytes = 200

// Files gives every subtask files that lie where all ranks reach them.
type Files struct {
	Inputs  []string // fields of a payload, each of which holds the path of the input of that name
	Outputs []string // names of the files that a subtask must write
	Dir     string   // absolute; it gets a folder for each subtask that succeeds, named by its ID
}

// folder is where a subtask writes its outputs.
type folder struct {
	draft, final string
	outputs      []string
}

// assign fills in a subtask's files. The folder is nil if it has no outputs.
func (f Files) assign(t *subtask) (*folder, *runner.Failure) {
	if len(f.Inputs) > 0 {
		var fields map[string]jsontext.Value
		_ = decode(t.Params, &fields) // if it is not an object, it lacks them all
		t.Inputs = map[string]string{}
		for _, name := range f.Inputs {
			var path string
			if decode(fields[name], &path) != nil || path == "" {
				return nil, invalid(name, fmt.Sprintf("the field %q must hold the path of a file", name))
			}
			_, statErr := os.Stat(path)
			path, err := filepath.Abs(path)
			if err := cmp.Or(statErr, err); err != nil {
				return nil, &runner.Failure{Code: runner.CodeInputFailed, Message: fmt.Sprintf("input %q: %v", name, err), Param: name}
			}
			t.Inputs[name] = path
		}
	}
	if len(f.Outputs) == 0 {
		return nil, nil
	}
	name := folderName(t.ID)
	d := &folder{draft: filepath.Join(f.Dir, ".partial-"+name), final: filepath.Join(f.Dir, name), outputs: f.Outputs}
	if err := cmp.Or(os.RemoveAll(d.draft), os.MkdirAll(d.draft, 0o777)); err != nil {
		return nil, notStored(err)
	}
	t.Outputs = map[string]string{}
	for _, output := range f.Outputs {
		t.Outputs[output] = filepath.Join(d.draft, output)
	}
	return d, nil
}

// folderName is one path element that starts with no dot, and differs for different ids.
func folderName(id string) string {
	name := cmp.Or(url.PathEscape(id), "%")
	if rest, hidden := strings.CutPrefix(name, "."); hidden {
		name = "%2E" + rest
	}
	if len(name) > mostNameBytes {
		digest := sha256.Sum256([]byte(id))
		name = fmt.Sprintf("%s-%x", name[:mostNameBytes], digest[:16])
	}
	return name
}

// keep makes the outputs durable, and gives the folder its final name.
func (d *folder) keep() *runner.Failure {
	if d == nil {
		return nil
	}
	for _, name := range d.outputs {
		if failure := runner.MissingOutput(name, filepath.Join(d.draft, name)); failure != nil {
			return failure
		}
	}
	err := filepath.WalkDir(d.draft, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && (entry.IsDir() || entry.Type().IsRegular()) {
			err = syncPath(path)
		}
		return err
	})
	if err == nil {
		err = cmp.Or(os.RemoveAll(d.final), os.Rename(d.draft, d.final), syncPath(filepath.Dir(d.final)))
	}
	return notStored(err)
}

func (d *folder) discard() {
	if d != nil {
		_ = os.RemoveAll(d.draft) // the subtask's next attempt clears it too
	}
}

func syncPath(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}

func notStored(err error) *runner.Failure {
	if err == nil {
		return nil
	}
	return &runner.Failure{Code: runner.CodeOutputFailed, Message: "the outputs could not be stored: " + err.Error()}
}
