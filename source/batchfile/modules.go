package batchfile

import "path/filepath"

const (
	// modulesName is the file in OUT.partial that belongs to Options.Modules.
	modulesName = "modules.log"
	// modulesBytesPerLine is about how much the summary may add to each line of OUT. A longer one is put on fewer lines.
	modulesBytesPerLine = 256
)

// Modules knows the code that the answers came from, which is found only as they are made and so cannot be in their job_hash.
// It keeps its record at ModulesPath while the job runs. The finished OUT holds a summary in its stamps.
type Modules interface {
	// Recall is given each summary that earlier results hold, which it must not retain.
	Recall(summary []byte)
	// Check comes next, if any answer is kept. Its error refuses the job.
	Check() error
	// Begin comes once OUT.partial exists, and before any earlier result is removed.
	Begin(keeps bool) error
	// Summary is JSON on one line, or nil.
	Summary() ([]byte, error)
}

// PartialPath is the folder in which a job with that output keeps its results until it ends.
func PartialPath(output string) string {
	if resolved, err := resolve(output); err == nil { // Open tells of the error
		output = resolved
	}
	return output + partialSuffix
}

// ModulesPath is where the Modules of a job with that output may keep a file.
func ModulesPath(output string) string { return filepath.Join(PartialPath(output), modulesName) }

// noModules is the Modules of a job that has none.
type noModules struct{}

func (noModules) Recall([]byte)            {}
func (noModules) Check() error             { return nil }
func (noModules) Begin(bool) error         { return nil }
func (noModules) Summary() ([]byte, error) { return nil, nil }
