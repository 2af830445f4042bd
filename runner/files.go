package runner

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
)

// Codes of the failures of a subtask's files.
const (
	CodeInputFailed   = "input_failed"
	CodeOutputMissing = "output_missing"
	CodeOutputFailed  = "output_failed"
)

// HasFiles reports whether it has any input or output.
func (s Subtask) HasFiles() bool { return len(s.Inputs)+len(s.Outputs) > 0 }

// MissingOutput is the failure of a subtask that has not written a declared output, or nil.
func MissingOutput(name, path string) *Failure {
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		return &Failure{Code: CodeOutputMissing, Message: fmt.Sprintf("output %q was declared and not written", name), Param: name}
	}
	return nil
}
