// Package draft writes a file whole or not at all: under a name of its own first, and then under the real one.
package draft

import (
	"cmp"
	"crypto/rand"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

// File is a finished, synced file that is yet to take its target's name.
type File struct{ Path, Target string }

// Write makes a draft beside target, with what write gives it. After an error there is nothing to discard.
func Write(target string, perm fs.FileMode, write func(io.Writer) error) (File, error) {
	d := File{filepath.Join(filepath.Dir(target), "."+filepath.Base(target)+"."+rand.Text()[:10]+".tmp"), target}
	f, err := os.OpenFile(d.Path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, perm)
	if err != nil {
		return File{}, err
	}
	if err := cmp.Or(write(f), f.Sync(), f.Close()); err != nil {
		d.Discard()
		return File{}, err
	}
	return d, nil
}

// Bytes is a write for Write.
func Bytes(data []byte) func(io.Writer) error {
	return func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	}
}

// Replace gives the draft its target's name, in place of any file that has it.
func (d File) Replace() error {
	defer d.Discard()
	return os.Rename(d.Path, d.Target)
}

// Create gives the draft its target's name, or fails with fs.ErrExist if a file has it.
func (d File) Create() error {
	defer d.Discard()
	return os.Link(d.Path, d.Target)
}

// Discard removes the draft.
func (d File) Discard() { _ = os.Remove(d.Path) }
