package hub

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"

	"lockstep/model/checkpoint"
	"lockstep/model/modeldir"
	"lockstep/model/sentence"
)

const configFile = "config.json"

var commitPattern = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[0-9a-f]{40}$`) })

// repo is one model's part of the cache, the folder models--OWNER--MODEL:
//
//	blobs/ETAG             a file's content, which arrives in a partial file beside it
//	snapshots/COMMIT/FILE  a relative link to a blob
//	refs/REVISION          the commit of a branch or tag
//	.no_exist/COMMIT/FILE  marks a file that the commit does not have
//	trees/COMMIT.json      all the commit's files; only Python writes it
//
// Permissions are left to the umask, since groups share caches.
type repo struct{ cache, model string }

func (r repo) folder() string { return "models--" + strings.ReplaceAll(r.model, "/", "--") }

func (r repo) path(parts ...string) string {
	return filepath.Join(r.cache, r.folder(), filepath.Join(parts...))
}

func (r repo) lockPath(etag string) string {
	return filepath.Join(r.cache, ".locks", r.folder(), etag+".lock")
}

// lookup returns a snapshot with no commit and no files for an unknown revision.
func (r repo) lookup(revision string) snapshot {
	if commitPattern().MatchString(revision) {
		return snapshot{r, revision}
	}
	text, _ := os.ReadFile(r.path("refs", revision))
	return snapshot{r, commitPattern().FindString(strings.TrimSpace(string(text)))}
}

func (r repo) setRef(revision, commit string) error {
	if r.lookup(revision).commit == commit {
		return nil
	}
	return r.replace(r.path("refs", revision), func(temp string) error { return os.WriteFile(temp, []byte(commit), 0o666) })
}

// replace atomically puts what create makes at path. The temporary name is
// outside refs and snapshots, where Python would take a leftover for an entry.
func (r repo) replace(path string, create func(temp string) error) error {
	if err := makeParent(path); err != nil {
		return err
	}
	temp := r.path("." + rand.Text() + ".tmp")
	defer func() { _ = os.Remove(temp) }()
	if err := create(temp); err != nil {
		return err
	}
	return os.Rename(temp, path)
}

func makeParent(path string) error { return os.MkdirAll(filepath.Dir(path), 0o777) }

// snapshot is what the cache holds of one commit.
type snapshot struct {
	repo
	commit string
}

func (s snapshot) dir() string { return s.path("snapshots", s.commit) }

func (s snapshot) has(file string) bool {
	return s.commit != "" && exists(filepath.Join(s.dir(), file))
}

// exists follows links, so a link whose blob was deleted does not exist.
func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// record is what the cache says of whether a commit has a file.
type record int

const (
	noRecord record = iota
	present
	absent
	// An empty mark in .no_exist is Python's, or one that Lockstep 0.1.0 made after any 404, even a stray one.
	probablyAbsent
)

// absentMark is the content of our marks in .no_exist. Python asks only whether one exists.
const absentMark = "absent\n"

func (s snapshot) markPath(file string) string { return s.path(".no_exist", s.commit, file) }

func (s snapshot) record(file string) record {
	var tree struct {
		Version int                 `json:"format_version"`
		Files   map[string]struct{} `json:"files"`
	}
	text, err := os.ReadFile(s.path("trees", s.commit+".json"))
	if err == nil && json.Unmarshal(text, &tree) == nil && tree.Version == 1 {
		if _, listed := tree.Files[file]; listed {
			return present
		}
		return absent
	}
	if _, err := os.Lstat(filepath.Join(s.dir(), file)); err == nil {
		return present
	}
	switch mark, err := os.ReadFile(s.markPath(file)); {
	case err != nil:
		return noRecord
	case string(mark) == absentMark:
		return absent
	}
	return probablyAbsent
}

func (s snapshot) markAbsent(file string) error {
	return s.replace(s.markPath(file), func(temp string) error { return os.WriteFile(temp, []byte(absentMark), 0o666) })
}

// optionalFiles are needed if the model has them. The list may grow once those that are on it are in the snapshot.
func (s snapshot) optionalFiles() []string {
	return slices.Concat(modeldir.Files(s.dir()), s.vocabFiles(), []string{sentence.ModulesFile}, sentence.Files(s.dir()))
}

// gaps is what keeps a snapshot from being complete.
type gaps struct {
	missing []string // needed, and not there
	unknown []string // optional files of which the cache knows nothing
	doubt   bool     // some optional file is only probablyAbsent
}

func (s snapshot) gaps() (g gaps) {
	if !s.has(configFile) {
		g.missing = append(g.missing, configFile)
	}
	for _, file := range slices.DeleteFunc(s.optionalFiles(), s.has) {
		switch s.record(file) {
		case present:
			g.missing = append(g.missing, file)
		case noRecord:
			g.unknown = append(g.unknown, file)
		case probablyAbsent:
			g.doubt = true
		}
	}
	g.missing = append(g.missing, s.missingWeights()...)
	return g
}

func (s snapshot) missingWeights() []string { return checkpoint.Missing(s.dir()) }

// link makes a blob appear in the snapshot.
func (s snapshot) link(file, blob string) error {
	if s.has(file) {
		return nil // a rival was first
	}
	path := filepath.Join(s.dir(), file)
	target, err := filepath.Rel(filepath.Dir(path), blob)
	if err != nil {
		return err
	}
	err = s.replace(path, func(temp string) error { return os.Symlink(target, temp) })
	if errors.Is(err, errors.ErrUnsupported) || errors.Is(err, syscall.EPERM) {
		// As Python does on a file system without symbolic links.
		err = os.Rename(blob, path)
	}
	if s.has(file) {
		return nil
	}
	return err
}

// explainDisk adds advice to a failure to write the cache.
func explainDisk(err error, cache string) error {
	switch {
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		return fmt.Errorf("%w; free some space for %s and run again to resume, or set HF_HUB_CACHE to a larger disk", err, cache)
	case errors.Is(err, fs.ErrPermission), errors.Is(err, syscall.EROFS):
		return fmt.Errorf("%w; complete the model in %s as its owner, or set HF_HUB_CACHE to a folder that you can write", err, cache)
	}
	return err
}
