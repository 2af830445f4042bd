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

	"lockstep/internal/checkpoint"
	"lockstep/internal/sentence"
)

const configFile = "config.json"

// optionalFiles are needed if the model has them. So are those that its sentence.ModulesFile leads to.
var optionalFiles = []string{
	"generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", sentence.ModulesFile,
}

var commitPattern = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[0-9a-f]{40}$`) })

// repo is one model's part of the cache, the folder models--OWNER--MODEL:
//
//	blobs/ETAG             a file's content; ETAG.incomplete while it arrives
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

// onHub says whether the commit has a file, if the cache has a record either way.
func (s snapshot) onHub(file string) (present, known bool) {
	var tree struct {
		Version int                 `json:"format_version"`
		Files   map[string]struct{} `json:"files"`
	}
	text, err := os.ReadFile(s.path("trees", s.commit+".json"))
	if err == nil && json.Unmarshal(text, &tree) == nil && tree.Version == 1 {
		_, present = tree.Files[file]
		return present, true
	}
	if _, err := os.Lstat(filepath.Join(s.dir(), file)); err == nil {
		return true, true
	}
	return false, exists(s.path(".no_exist", s.commit, file))
}

func (s snapshot) markAbsent(file string) error {
	return s.replace(s.path(".no_exist", s.commit, file), func(temp string) error { return os.WriteFile(temp, nil, 0o666) })
}

// lacks lists the files that are needed but not there, and the optional files
// of which the cache knows nothing.
func (s snapshot) lacks() (missing, unknown []string) {
	if !s.has(configFile) {
		missing = append(missing, configFile)
	}
	for _, file := range slices.Concat(optionalFiles, s.moduleFiles()) {
		if s.has(file) {
			continue
		}
		if present, known := s.onHub(file); present {
			missing = append(missing, file)
		} else if !known {
			unknown = append(unknown, file)
		}
	}
	return append(missing, s.missingWeights()...), unknown
}

func (s snapshot) moduleFiles() []string { return sentence.Files(s.dir()) }

func (s snapshot) missingWeights() []string {
	if s.has(checkpoint.SingleFile) {
		return nil
	}
	index, err := checkpoint.ReadIndex(s.dir())
	if err != nil {
		return []string{"the weights"}
	}
	return slices.DeleteFunc(index.Files(), s.has)
}

// link makes a blob appear in the snapshot.
func (s snapshot) link(file, blob string) error {
	path := filepath.Join(s.dir(), file)
	target, err := filepath.Rel(filepath.Dir(path), blob)
	if err != nil {
		return err
	}
	err = s.replace(path, func(temp string) error { return os.Symlink(target, temp) })
	if errors.Is(err, errors.ErrUnsupported) || errors.Is(err, syscall.EPERM) {
		// As Python does on a file system without symbolic links.
		return os.Rename(blob, path)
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
