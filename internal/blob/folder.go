package blob

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

const (
	drafts = ".drafts" // holds the files being written
	// draftLife is how long an untouched draft is kept. A younger one may be another process's.
	draftLife = 24 * time.Hour
	// A draft's name is from rand.Text.
	draftNameLength, draftAlphabet = 26, "ABCDEFGHIJKLMNOPQRSTUVWXYZ234567"
)

type folder struct {
	root *os.Root // refuses links that lead outside
	mode fs.FileMode
}

// OpenFolder keeps data under dir. New folders get mode, less the umask, and new files the same without execute bits.
func OpenFolder(dir string, mode fs.FileMode) (Store, error) {
	dir, err := filepath.Abs(dir)
	if err == nil {
		err = os.MkdirAll(filepath.Join(dir, drafts), mode)
	}
	if err != nil {
		return nil, fmt.Errorf("make the data folder: %w", err)
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, fmt.Errorf("open the data folder: %w", err)
	}
	f := &folder{root, mode}
	f.Tidy()
	return f, nil
}

func (f *folder) Tidy() {
	left, _ := fs.ReadDir(f.root.FS(), drafts)
	for _, entry := range left {
		if info, err := entry.Info(); err == nil && isDraft(info) && time.Since(info.ModTime()) > draftLife {
			_ = f.root.Remove(path.Join(drafts, entry.Name())) // the next call tries again
		}
	}
}

// isDraft tells a file that Put named from one that the folder's owner keeps there.
func isDraft(info fs.FileInfo) bool {
	return info.Mode().IsRegular() && len(info.Name()) == draftNameLength && strings.Trim(info.Name(), draftAlphabet) == ""
}

func (f *folder) Ping() error {
	if err := f.checkInPlace(); err != nil {
		return err
	}
	return CheckRoom(f.root.Name())
}

// checkInPlace fails if the folder has been moved or replaced, since no later process would find what is put there.
func (f *folder) checkInPlace() error {
	opened, err := f.root.Stat(".")
	now, err2 := os.Stat(f.root.Name())
	if err != nil || err2 != nil || !os.SameFile(opened, now) {
		return fmt.Errorf("the folder %s has been removed or replaced since it was opened", f)
	}
	return nil
}

func (f *folder) String() string { return f.root.Name() }

func (f *folder) Put(ctx context.Context, name string, r io.Reader, size int64) (int64, error) {
	if err := checkName(name); err != nil {
		return 0, err
	}
	draft := path.Join(drafts, rand.Text()[:draftNameLength])
	n, err := f.write(draft, &measured{ctx: ctx, r: r, size: size})
	if err == nil {
		err = f.publish(draft, name)
	}
	if err != nil {
		_ = f.root.Remove(draft)
		return 0, fmt.Errorf("store %s in %s: %w", name, f, err)
	}
	return n, nil
}

func (f *folder) write(name string, r io.Reader) (int64, error) {
	if err := f.checkInPlace(); err != nil {
		return 0, err
	}
	if err := f.root.MkdirAll(drafts, f.mode); err != nil { // a cleaner of scratch disks may have taken it
		return 0, err
	}
	file, err := f.root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, f.mode&0o666)
	if err != nil {
		return 0, err
	}
	n, err := io.Copy(file, r)
	if err == nil {
		err = file.Sync()
	}
	return n, errors.Join(err, file.Close())
}

// publish renames a draft, and syncs each folder above its new name, since any may be new.
func (f *folder) publish(draft, name string) error {
	if err := f.root.MkdirAll(path.Dir(name), f.mode); err != nil {
		return err
	}
	if err := f.root.Rename(draft, name); err != nil {
		return err
	}
	for name != "." {
		name = path.Dir(name)
		dir, err := f.root.Open(name)
		if err != nil {
			return err
		}
		if err := errors.Join(dir.Sync(), dir.Close()); err != nil {
			return err
		}
	}
	return nil
}

func (f *folder) Get(_ context.Context, name string) (io.ReadSeekCloser, int64, error) {
	if err := checkName(name); err != nil {
		return nil, 0, err
	}
	file, err := f.root.Open(name)
	if err == nil {
		var info fs.FileInfo
		if info, err = file.Stat(); err == nil && !info.IsDir() {
			return file, info.Size(), nil
		}
		file.Close()
	}
	if err == nil || errors.Is(err, syscall.ENOTDIR) {
		err = fs.ErrNotExist
	}
	return nil, 0, fmt.Errorf("read %s from %s: %w", name, f, err)
}

func (f *folder) Delete(_ context.Context, name string) error {
	if err := checkName(name); err != nil {
		return err
	}
	if err := f.root.RemoveAll(name); err != nil {
		return fmt.Errorf("delete %s from %s: %w", name, f, err)
	}
	return nil
}
