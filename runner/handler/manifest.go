package handler

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// manifestName is a file in each folder of outputs. No declared output starts with a dot.
const manifestName = ".lockstep"

// manifest lists what a job has put into a folder, which is all that it may remove from there.
type manifest struct {
	Job   string           `json:"lockstep_job"`
	Files map[string]stamp `json:"files"` // by path within the folder
}

// stamp tells a file from one that has been edited or put in its place. That of a folder is zero.
type stamp struct {
	Size     int64 `json:"size,omitzero"`
	Modified int64 `json:"modified_ns,omitzero"`
}

func stampOf(info fs.FileInfo) stamp {
	if info.IsDir() {
		return stamp{}
	}
	return stamp{info.Size(), info.ModTime().UnixNano()}
}

// readManifest reports whether dir has a manifest, of whichever job.
func readManifest(dir string) (m manifest, found bool) {
	text, err := os.ReadFile(filepath.Join(dir, manifestName))
	if err != nil || decode(text, &m) != nil || m.Files == nil {
		return manifest{}, false
	}
	return m, true
}

func (m manifest) write(dir string, mode fs.FileMode) error {
	text, _ := json.Marshal(m, json.Deterministic(true), jsontext.AllowInvalidUTF8(true), jsontext.AllowDuplicateNames(true)) // it is plain values
	return os.WriteFile(filepath.Join(dir, manifestName), append(text, '\n'), mode)
}

// visitTree calls visit for dir/name and all beneath it, each by its path within dir. It follows no link.
func visitTree(dir, name string, visit func(name string, info fs.FileInfo) error) error {
	return filepath.Walk(filepath.Join(dir, name), func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		name, _ := filepath.Rel(dir, path) // it is beneath
		return visit(name, info)
	})
}

// holdsOthers reports whether dir/name is, or holds, anything but what the manifest lists.
func (m manifest) holdsOthers(dir, name string) bool {
	err := visitTree(dir, name, func(name string, info fs.FileInfo) error {
		if made, listed := m.Files[name]; !listed || made != stampOf(info) {
			return fs.ErrExist
		}
		return nil
	})
	return err != nil && !errors.Is(err, fs.ErrNotExist)
}

// removeListed removes from dir the listed files that are as they were made, and the listed folders that this empties.
func (m manifest) removeListed(dir string) error {
	root, err := os.OpenRoot(dir) // so that no name leads out of it
	if err != nil {
		return err
	}
	defer root.Close()
	for _, name := range slices.Backward(slices.Sorted(maps.Keys(m.Files))) {
		info, err := root.Lstat(name)
		if err != nil || stampOf(info) != m.Files[name] {
			continue
		}
		if err := root.Remove(name); err != nil && !info.IsDir() {
			return err
		}
	}
	return nil
}
