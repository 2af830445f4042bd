package hub

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/zeebo/xxh3"
	"golang.org/x/sys/unix"
)

const (
	partialSuffix = ".incomplete"
	ownMark       = ".lockstep-" // tells our partial files from Python's

	// step is the bytes that are copied or hashed between looks at the context.
	step = 16 << 20
)

// partial is the file in which a blob arrives: BLOB.lockstep-WRITER.incomplete. No other process writes it.
//
// Cluster file systems often lock within one host, or not at all. So WRITER stands for this host
// if its lock can be seen to work, which lets a later run go on in the same file, and is otherwise random.
type partial struct {
	*os.File
	blob string
}

func openPartial(blob string) (*partial, error) {
	f, err := os.OpenFile(partialPath(blob, hostKey()), os.O_RDWR|os.O_CREATE, 0o666)
	if err == nil {
		if lockAlone(f) {
			return &partial{f, blob}, nil
		}
		_ = f.Close() // nothing was written
	}
	f, err = os.OpenFile(partialPath(blob, rand.Text()), os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return nil, err
	}
	return &partial{f, blob}, nil
}

func partialPath(blob, writer string) string { return blob + ownMark + writer + partialSuffix }

// hostKey is the same in processes that share a kernel and a host name.
func hostKey() string {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return rand.Text()
	}
	name, _ := os.Hostname()
	return fmt.Sprintf("%016x", xxh3.HashString(name+string(boot)))
}

// lockAlone locks f until it is closed. It reports whether f still has its name and no other, and the lock does keep others out.
func lockAlone(f *os.File) bool {
	lock := func(f *os.File) error { return unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB) }
	if lock(f) != nil {
		return false
	}
	named, err := os.OpenFile(f.Name(), os.O_RDWR, 0)
	if err != nil {
		return false
	}
	defer func() { _ = named.Close() }()
	var st unix.Stat_t
	// A second name is the blob's, after a crash in the middle of publishing.
	return unix.Fstat(int(f.Fd()), &st) == nil && st.Nlink == 1 && sameFile(f, named) && errors.Is(lock(named), unix.EWOULDBLOCK)
}

func sameFile(a, b *os.File) bool {
	first, firstErr := a.Stat()
	second, secondErr := b.Stat()
	return firstErr == nil && secondErr == nil && os.SameFile(first, second)
}

// partialsOf lists the partial files of a blob whose names go on with mark.
func partialsOf(blob, mark string) (paths []string) {
	dir, etag := filepath.Split(blob)
	entries, _ := os.ReadDir(dir) // they only save time and space
	for _, e := range entries {
		if strings.HasPrefix(e.Name(), etag+mark) && strings.HasSuffix(e.Name(), partialSuffix) {
			paths = append(paths, filepath.Join(dir, e.Name()))
		}
	}
	return paths
}

// catchUp copies what another host or program has beyond the end of p. That one may still be writing, so its file is only read.
func (p *partial) catchUp(ctx context.Context) error {
	offset, err := p.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	longest, size := "", offset
	for _, path := range partialsOf(p.blob, ".") {
		if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() && info.Size() > size {
			longest, size = path, info.Size()
		}
	}
	other, err := os.Open(longest)
	if err != nil {
		return nil // there is none, or it is gone
	}
	defer func() { _ = other.Close() }()
	// After any failure here the rest is downloaded, which meets a fault of our own disk again.
	_, err = other.Seek(offset, io.SeekStart)
	for ; err == nil && offset < size && ctx.Err() == nil; offset += step {
		_, err = io.CopyN(p.File, other, min(step, size-offset))
	}
	return ctx.Err()
}

// removePartials frees the space of our partial files, once their blob is whole. A rival that still writes one stops when it sees the blob.
func removePartials(blob string) {
	for _, path := range partialsOf(blob, ownMark) {
		_ = os.Remove(path)
	}
}
