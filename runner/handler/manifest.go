package handler

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// manifestName is a file in each folder of outputs, with a manifest on each line. No declared output starts with a dot.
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

// readManifests returns those that dir has, one for each job that has written there.
func readManifests(dir string) (all []manifest) {
	text, err := os.ReadFile(filepath.Join(dir, manifestName))
	if err != nil {
		return nil
	}
	for line := range bytes.Lines(text) {
		var m manifest
		if decode(line, &m) != nil || m.Files == nil {
			return nil
		}
		all = append(all, m)
	}
	return all
}

func writeManifests(path string, mode fs.FileMode, all ...manifest) error {
	var text []byte
	for _, m := range all {
		line, _ := json.Marshal(m, json.Deterministic(true), jsontext.AllowInvalidUTF8(true), jsontext.AllowDuplicateNames(true)) // it is plain values
		text = fmt.Appendf(text, "%s\n", line)
	}
	return os.WriteFile(path, text, mode)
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
