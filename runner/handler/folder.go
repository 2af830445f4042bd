package handler

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"lockstep/internal/filemode"
	"lockstep/runner"
)

// asideName is the folder in Files.Dir for what had to make way, and is not known to be the job's own.
const asideName = ".replaced"

// folder is where a subtask writes its outputs: first a draft, which takes the final name once it is whole.
type folder struct {
	Files
	draft, final string
	mode         fs.FileMode // the most open that its files may be
	aside        string      // where it has moved files that were in its way, if anywhere
}

// begin makes an empty draft that is no more open than the sources.
func (d *folder) begin(sources []string) error {
	d.mode = filemode.File(d.Dir, sources...)
	dirMode := fs.ModePerm
	if d.Source != "" {
		dirMode = filemode.Folder(filemode.File(d.Dir, d.Source)) // its names are the ids
	}
	if err := os.MkdirAll(filepath.Dir(d.Dir), fs.ModePerm); err != nil {
		return err
	}
	if err := os.MkdirAll(d.Dir, dirMode); err != nil {
		return err
	}
	if err := d.clearDraft(); err != nil {
		return err
	}
	if err := os.Mkdir(d.draft, filemode.Folder(d.mode)); err != nil {
		return err
	}
	return writeManifests(filepath.Join(d.draft, manifestName), d.mode, manifest{Job: d.Job})
}

// clearDraft gets rid of what an earlier attempt has left.
func (d *folder) clearDraft() error {
	if d.draftIsUnknown() {
		return d.setAside(d.draft)
	}
	return d.removeDraft()
}

// removeDraft removes the manifest last, so that what a crash leaves is still known for a draft.
func (d *folder) removeDraft() error {
	if info, err := os.Lstat(d.draft); err == nil && info.IsDir() {
		names, err := d.written()
		if err != nil {
			return err
		}
		for _, name := range names {
			if err := os.RemoveAll(filepath.Join(d.draft, name)); err != nil {
				return err
			}
		}
	}
	return os.RemoveAll(d.draft)
}

// written returns the names in the draft, but for its manifest.
func (d *folder) written() (names []string, err error) {
	entries, err := os.ReadDir(d.draft)
	for _, entry := range entries {
		if entry.Name() != manifestName {
			names = append(names, entry.Name())
		}
	}
	return names, err
}

// draftIsUnknown reports whether something that has no manifest, and is not an empty folder, has the draft's name.
func (d *folder) draftIsUnknown() bool {
	if _, err := os.Lstat(d.draft); err != nil {
		return false
	}
	entries, err := os.ReadDir(d.draft)
	marked := slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return e.Name() == manifestName })
	return err != nil || len(entries) > 0 && !marked
}

func (d *folder) setAside(path string) (err error) {
	if d.aside == "" {
		parent := filepath.Join(d.Dir, asideName)
		if err := os.MkdirAll(parent, 0o700); err != nil {
			return err
		}
		if d.aside, err = os.MkdirTemp(parent, filepath.Base(d.final)+"-"); err != nil {
			return err
		}
	}
	return os.Rename(path, filepath.Join(d.aside, filepath.Base(path)))
}

// keep makes the outputs durable, and gives them their final names.
func (d *folder) keep() *runner.Failure {
	for _, name := range d.Outputs {
		if failure := runner.MissingOutput(name, filepath.Join(d.draft, name)); failure != nil {
			return failure
		}
	}
	if err := d.seal(); err != nil {
		return notStored(err)
	}
	if err := d.publish(); err != nil {
		return notStored(err)
	}
	return notStored(syncPath(d.Dir))
}

// seal narrows and syncs all that the draft holds, and lists it in the manifest.
func (d *folder) seal() error {
	m := manifest{Job: d.Job, Files: map[string]stamp{}}
	err := visitTree(d.draft, ".", func(name string, info fs.FileInfo) error {
		if name == "." || name == manifestName {
			return nil
		}
		m.Files[name] = stampOf(info)
		if !info.IsDir() && !info.Mode().IsRegular() {
			return nil
		}
		d.narrow(name, info)
		return syncPath(filepath.Join(d.draft, name))
	})
	if err != nil {
		return err
	}
	// The manifest is not synced itself. If a power cut loses it, these files are later set aside and not removed.
	if err := writeManifests(filepath.Join(d.draft, manifestName), d.mode, m); err != nil {
		return err
	}
	return syncPath(d.draft)
}

// narrow makes a file or folder of the draft no more open than it may be. It leaves a hard link alone, since that is another file too.
func (d *folder) narrow(name string, info fs.FileInfo) {
	closed := fs.ModePerm &^ filemode.Folder(d.mode)
	linked := !info.IsDir() && info.Sys().(*syscall.Stat_t).Nlink > 1
	if info.Mode()&closed != 0 && !linked {
		_ = os.Chmod(filepath.Join(d.draft, name), info.Mode()&^closed) // some file systems have no modes; elsewhere the draft itself is closed too
	}
}

// publish renames the draft. If the final folder exists, the draft's files replace
// this job's earlier ones there, and whatever else it holds stays.
func (d *folder) publish() error {
	if _, err := os.Lstat(d.final); errors.Is(err, fs.ErrNotExist) {
		return os.Rename(d.draft, d.final)
	}
	names, err := d.written()
	if err != nil {
		return err
	}
	if err := d.makeWay(names); err != nil {
		return err
	}
	left, err := os.ReadDir(d.final)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(left, func(e fs.DirEntry) bool { return e.Name() != manifestName }) {
		return d.merge(names)
	}
	_ = os.Remove(filepath.Join(d.final, manifestName)) // if it is there and stays, the next step fails
	if err := os.Remove(d.final); err != nil {
		return err
	}
	return os.Rename(d.draft, d.final)
}

// merge moves those names from the draft to the final folder. It lists
// them there first, so that a crash leaves no file that is not known for the job's.
func (d *folder) merge(names []string) error {
	others := slices.DeleteFunc(readManifests(d.final), func(m manifest) bool { return m.Job == d.Job })
	joined := filepath.Join(d.draft, manifestName+"-joined")
	if err := writeManifests(joined, d.mode, append(others, readManifests(d.draft)...)...); err != nil {
		return err
	}
	if err := os.Rename(joined, filepath.Join(d.final, manifestName)); err != nil {
		return err
	}
	for _, name := range names {
		if err := os.Rename(filepath.Join(d.draft, name), filepath.Join(d.final, name)); err != nil {
			return err
		}
	}
	return errors.Join(d.removeDraft(), syncPath(d.final))
}

// makeWay frees those names in the final folder, and removes the job's earlier outputs from it.
func (d *folder) makeWay(names []string) error {
	// The declared outputs go last, so that after a crash the rest may still be set aside.
	undeclared := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return slices.Contains(d.Outputs, name) })
	obstacles := d.obstacles(append(undeclared, d.Outputs...))
	if len(obstacles) > 0 && !d.holdsAnOutput() {
		return inTheWay(obstacles[0])
	}
	for _, path := range obstacles {
		if err := d.setAside(path); err != nil {
			return err
		}
	}
	return d.ownFiles().removeListed(d.final)
}

// ownFiles lists what this job has put into the final folder.
func (d *folder) ownFiles() manifest {
	for _, m := range readManifests(d.final) {
		if m.Job == d.Job {
			return m
		}
	}
	return manifest{}
}

// obstacles returns the paths of what keeps those names in the final folder from use, or that of its manifest, and is not this job's to remove.
func (d *folder) obstacles(names []string) (paths []string) {
	if info, err := os.Lstat(d.final); err != nil {
		return nil
	} else if !info.IsDir() {
		return []string{d.final}
	}
	if readManifests(d.final) == nil {
		names = append([]string{manifestName}, names...)
	}
	own := d.ownFiles()
	for _, name := range names {
		if own.holdsOthers(d.final, name) {
			paths = append(paths, filepath.Join(d.final, name))
		}
	}
	return paths
}

// holdsAnOutput reports whether the final folder holds any declared output. So do those that release 0.1.0
// made, which have no manifest, and those that have been copied since. Their files may be set aside.
func (d *folder) holdsAnOutput() bool {
	if info, err := os.Lstat(d.final); err != nil || !info.IsDir() {
		return false
	}
	return slices.ContainsFunc(d.Outputs, func(name string) bool {
		_, err := os.Lstat(filepath.Join(d.final, name))
		return err == nil
	})
}

func inTheWay(path string) error {
	return fmt.Errorf("%q is in the way of an output, and is not as this job wrote it; move it away, or choose another --output-dir", path)
}

func (d *folder) discard() {
	if d != nil {
		_ = d.removeDraft() // the subtask's next attempt clears it too
	}
}

func syncPath(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}
