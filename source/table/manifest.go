package table

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"lockstep/source/batchfile"
)

const manifestVersion = 1

// manifest is what table.json says of a job. Only Table is needed to keep OUT safe; the rest spares work.
type manifest struct {
	Version  int    `json:"version"`
	Recipe   string `json:"recipe"`   // of the last attempt that began
	Input    string `json:"input"`    // likewise
	Requests string `json:"requests"` // likewise
	Rows     int    `json:"rows"`
	Table    string `json:"table"`  // the digest of the OUT that was last written
	Errors   int    `json:"errors"` // rows of it that have one
}

func readManifest(folder string) (m manifest, err error) {
	path := filepath.Join(folder, manifestName)
	text, err := os.ReadFile(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return m, nil
	case err != nil:
		return m, refuse("cannot read the job's record: %w; move it away, or choose another output", err)
	case json.Unmarshal(text, &m) != nil || m.Version < 1:
		return manifest{}, refuse("%s is damaged, or is not Lockstep's; remove it, and the stored answers are kept", path)
	case m.Version > manifestVersion:
		return manifest{}, refuse("%s is of version %d, and this Lockstep knows none after %d; use a newer Lockstep", path, m.Version, manifestVersion)
	}
	return m, nil
}

func (f *File) writeManifest(m manifest) error {
	if m.Version = manifestVersion; m == f.manifest {
		return nil
	}
	draft, err := f.writeDraft(manifestName, func(file *os.File) error { return json.NewEncoder(file).Encode(m) })
	if err == nil {
		err = batchfile.Rename(draft, filepath.Join(filepath.Dir(f.job.files.Store), manifestName))
	}
	if err != nil {
		return fmt.Errorf("record the state of the job: %w", err)
	}
	f.manifest = m
	return nil
}

// writeDraft makes a durable file that goes with the lease, unless it is renamed first.
func (f *File) writeDraft(name string, write func(*os.File) error) (path string, err error) {
	folder, perm := f.Scratch()
	path = filepath.Join(folder, name)
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, perm)
	if err != nil {
		return "", err
	}
	if err = write(file); err == nil {
		err = file.Sync()
	}
	return path, batchfile.ExplainSpace(cmp.Or(err, file.Close()))
}

// Status is what the files of a job say of it.
type Status struct {
	batchfile.Stored
	Total int `json:"total,omitzero"` // 0 if it is not known
}

// Inspect is that of batchfile, for a job of either kind.
func Inspect(ctx context.Context, output string) (s Status, err error) {
	if resolved, err := filepath.EvalSymlinks(output); err == nil {
		output = resolved
	}
	m, err := readManifest(output + storeSuffix)
	if err != nil {
		return s, err
	} else if m.Version == 0 {
		if s.Stored, err = batchfile.Inspect(ctx, output); s.Complete {
			s.Total = s.Succeeded + s.Failed
		}
		return s, err
	}
	s.Total = m.Rows
	if s.Stored, err = batchfile.Inspect(ctx, filepath.Join(output+storeSuffix, answersName)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return s, err
	}
	_, err = os.Stat(output)
	if s.Complete = err == nil && (s.Complete || m.Rows == 0); s.Complete {
		s.Succeeded, s.Failed = m.Rows-m.Errors, m.Errors
	}
	return s, nil
}
