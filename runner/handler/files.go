package handler

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"lockstep/runner"
)

const (
	// mostNameBytes leaves room in a file name for a digest and a prefix.
	mostNameBytes = 200
	draftPrefix   = ".partial-"
)

// Files gives every subtask files that lie where all ranks reach them.
type Files struct {
	Inputs  []string // fields of a payload, each of which holds the path of the input of that name
	Outputs []string // names of the files that a subtask must write
	Dir     string   // absolute; it gets a folder for each subtask that succeeds, named by its ID

	// Job tells this job's files in Dir from another's, which it never removes.
	Job string
	// Source is the file that the payloads come from, if any. No output is more open than it, or than its subtask's inputs.
	Source string
}

// assign fills in a subtask's files. The folder is nil if it has no outputs.
func (f Files) assign(t *subtask) (*folder, *runner.Failure) {
	var sources []string
	if f.Source != "" {
		sources = append(sources, f.Source)
	}
	if len(f.Inputs) > 0 {
		t.Inputs = f.inputPaths(t.Params)
	}
	for _, name := range f.Inputs {
		if t.Inputs[name] == "" {
			return nil, invalid(name, fmt.Sprintf("the field %q must hold the path of a file", name))
		}
		_, statErr := os.Stat(t.Inputs[name])
		path, err := filepath.Abs(t.Inputs[name])
		if err := cmp.Or(statErr, err); err != nil {
			return nil, &runner.Failure{Code: runner.CodeInputFailed, Message: fmt.Sprintf("input %q: %v", name, err), Param: name}
		}
		t.Inputs[name] = path
		sources = append(sources, path)
	}
	if len(f.Outputs) == 0 {
		return nil, nil
	}
	d := f.folder(t.ID)
	if err := d.begin(sources); err != nil {
		return nil, notStored(err)
	}
	t.Outputs = map[string]string{}
	for _, output := range f.Outputs {
		t.Outputs[output] = filepath.Join(d.draft, output)
	}
	return d, nil
}

// inputPaths returns what a payload names, as it is written. A field that holds no text has an empty path.
func (f Files) inputPaths(payload []byte) map[string]string {
	var fields map[string]jsontext.Value
	_ = decode(payload, &fields) // if it is not an object, it lacks them all
	paths := map[string]string{}
	for _, name := range f.Inputs {
		var path string
		_ = decode(fields[name], &path) // an error leaves it empty
		paths[name] = path
	}
	return paths
}

func (f Files) folder(id string) *folder {
	name := folderName(id)
	return &folder{Files: f, draft: filepath.Join(f.Dir, draftPrefix+name), final: filepath.Join(f.Dir, name)}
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

func notStored(err error) *runner.Failure {
	if err == nil {
		return nil
	}
	return &runner.Failure{Code: runner.CodeOutputFailed, Message: "the outputs could not be stored: " + err.Error()}
}
