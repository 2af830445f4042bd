package handler

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// Survey looks at a job's lines before any runs, for outputs that would take the place of inputs or of other files.
type Survey struct {
	files   Files
	resumed bool
	dir     string // files.Dir without links; empty if it does not exist, when nothing can be in the way

	// These have the names in dir that exist.
	written map[string]bool   // that a line would write
	read    map[string]string // that hold an input, with its path
}

// NewSurvey takes whether the job has been started before, and so may have left files of which it has no record.
func NewSurvey(files Files, resumed bool) *Survey {
	s := &Survey{files: files, resumed: resumed, written: map[string]bool{}, read: map[string]string{}}
	if len(files.Outputs) > 0 {
		s.dir, _ = filepath.EvalSymlinks(files.Dir)
	}
	return s
}

// Vet refuses a line that clashes with what is on disk, or with a line before it.
func (s *Survey) Vet(id string, payload []byte) error {
	if s.dir == "" {
		return nil
	}
	for _, path := range s.files.inputPaths(payload) {
		if name := s.holder(path); s.written[name] {
			return s.covered(path, name)
		} else if name != "" {
			s.read[name] = path
		}
	}
	d := s.files.folder(id)
	for _, path := range []string{d.final, d.draft} {
		name := filepath.Base(path)
		if input, holds := s.read[name]; holds {
			return s.covered(input, name)
		}
		if _, err := os.Lstat(path); err == nil && len(s.files.Inputs) > 0 {
			s.written[name] = true
		}
	}
	if s.resumed && d.holdsAnOutput() {
		return nil
	}
	if obstacles := d.obstacles(d.Outputs); len(obstacles) > 0 {
		return inTheWay(obstacles[0])
	}
	if !s.resumed && d.draftIsUnknown() {
		return inTheWay(d.draft)
	}
	return nil
}

// holder returns the name in dir under which a path really lies, if any.
func (s *Survey) holder(path string) string {
	if path == "" {
		return ""
	}
	path, err := filepath.Abs(path)
	if err == nil {
		path, err = filepath.EvalSymlinks(path)
	}
	if err == nil {
		path, err = filepath.Rel(s.dir, path)
	}
	if err != nil || !filepath.IsLocal(path) { // a missing input fails its own line
		return ""
	}
	name, _, _ := strings.Cut(path, "/")
	return name
}

func (s *Survey) covered(input, name string) error {
	return fmt.Errorf("the input %q lies in %q, which is the folder for a line's outputs; choose another --output-dir", input, filepath.Join(s.files.Dir, name))
}
