package handler

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"lockstep/internal/filemode"
)

// digestDigits is how much of a module's SHA-256 is kept.
const digestDigits = 16

// Modules is the record of the user's own code that a job's stored answers came from.
//
// A copy names each module before its first answer that may depend on it, and its rank appends that to a file among the
// job's results. So a resumed job can check the code without starting the handler, even what was imported late.
// The ranks use only the file. The methods are for the holder of the results: see batchfile.Modules.
type Modules struct {
	Path    string   // of the file, each line of which is digests in JSON
	Source  string   // as in Files
	Scripts []string // which Version covers, and so need no record
	Version string   // the job's handler-version, with which a user keeps the answers of changed code
	Vouched bool     // the user has given that version, so the record starts afresh

	recalled []byte // summaries from finished outputs, in the file's form
	last     []byte // of those
}

// digests has those of modules, by path. A path under Modules.base is relative, so that the folder may be moved.
type digests map[string]string

func (d digests) encode() []byte {
	line, _ := json.Marshal(d, json.Deterministic(true), jsontext.AllowInvalidUTF8(true), jsontext.EscapeForJS(true)) // it is strings
	return line
}

// recorded merges the file and what was recalled. Of two digests for a path it keeps the first.
func (m *Modules) recorded() (digests, error) {
	text, err := os.ReadFile(m.Path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("read the record of the handler's modules: %w", err)
	}
	all := digests{}
	for _, line := range slices.Backward(bytes.Split(slices.Concat(m.recalled, text), []byte("\n"))) {
		var some digests
		if decode(line, &some) == nil { // no stored answer depends on a torn line
			maps.Copy(all, some)
		}
	}
	return all, nil
}

// Recall takes in a Summary.
func (m *Modules) Recall(summary []byte) {
	if !bytes.Equal(summary, m.last) {
		m.last = slices.Clone(summary)
		m.recalled = fmt.Appendf(m.recalled, "%s\n", summary)
	}
}

// Check fails if a module has been edited. One that has gone proves nothing:
// it may have been generated, and otherwise its importer has changed too.
func (m *Modules) Check() error {
	recorded, err := m.recorded()
	if err != nil || m.Vouched {
		return err
	}
	base := m.base()
	for _, path := range slices.Sorted(maps.Keys(recorded)) {
		text, err := os.ReadFile(located(base, path))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return fmt.Errorf("check the handler's module: %w", err)
		}
		if fmt.Sprintf("%x", sha256.Sum256(text))[:digestDigits] != recorded[path] {
			return m.changed(path)
		}
	}
	return nil
}

func (m *Modules) changed(path string) error {
	return fmt.Errorf("the handler's module %q has changed since this job began to store answers, when its handler-version was %q; "+
		"restore the module, pass --overwrite to discard those answers, or pass --handler-version %s to keep them", path, m.Version, m.Version)
}

// Begin puts what was recalled into the file, or else clears the record if no kept answer is bound to it.
func (m *Modules) Begin(keeps bool) error {
	recalled := m.recalled
	m.recalled = nil
	switch {
	case keeps && !m.Vouched && recalled != nil:
		return m.append(recalled)
	case keeps && !m.Vouched:
		return nil
	}
	if err := os.Remove(m.Path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Summary is the whole record as JSON, or nil if it is empty.
func (m *Modules) Summary() ([]byte, error) {
	recorded, err := m.recorded()
	if len(recorded) == 0 {
		return nil, err
	}
	return recorded.encode(), nil
}

// add records the SHA-256 of what a copy has loaded, by absolute paths. It fails if other copies have run other code.
func (m *Modules) add(loaded map[string]string) error {
	recorded, err := m.recorded()
	if err != nil {
		return err
	}
	base, fresh := m.base(), digests{}
	for path, digest := range loaded {
		if slices.ContainsFunc(m.Scripts, func(script string) bool { return sameFile(script, path) }) {
			continue
		}
		path, digest = portable(base, path), digest[:min(len(digest), digestDigits)]
		if was, known := recorded[path]; !known {
			fresh[path] = digest
		} else if was != digest {
			return m.changed(path)
		}
	}
	if len(fresh) == 0 {
		return nil
	}
	if err := m.append(fresh.encode()); !errors.Is(err, fs.ErrNotExist) { // only the last rank's host must reach the results
		return err
	}
	return nil
}

func (m *Modules) append(lines []byte) error {
	dir := filepath.Dir(m.Path)
	file, err := os.OpenFile(m.Path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, filemode.File(dir, m.Source))
	if err == nil {
		_, err = fmt.Fprintf(file, "\n%s\n", lines) // the first newline ends a torn line
		err = errors.Join(err, file.Sync(), file.Close())
	}
	if err != nil {
		return fmt.Errorf("record the handler's modules: %w", err)
	}
	_ = syncPath(dir) // some network file systems cannot, and need not
	return nil
}

func sameFile(a, b string) bool {
	first, firstErr := os.Stat(a)
	second, secondErr := os.Stat(b)
	return firstErr == nil && secondErr == nil && os.SameFile(first, second)
}

// base is the folder where the handler's code is, wherever the job is resumed from: that of a script
// which the command names by an absolute path, or else the current one. It has no links, as in Python's paths.
func (m *Modules) base() string {
	for _, script := range m.Scripts {
		if target, err := filepath.EvalSymlinks(script); err == nil && filepath.IsAbs(script) {
			return filepath.Dir(target)
		}
	}
	here, _ := os.Getwd()                 // without it, paths stay as they are
	here, _ = filepath.EvalSymlinks(here) // likewise
	return here
}

// portable makes a path relative to base, if it lies there.
func portable(base, path string) string {
	if relative, err := filepath.Rel(base, path); err == nil && filepath.IsLocal(relative) {
		return relative
	}
	return path
}

// located undoes portable.
func located(base, path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(base, path)
}
