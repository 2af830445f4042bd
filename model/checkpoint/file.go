package checkpoint

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"lockstep/model/modelfile"
)

// file is an open safetensors file and a read-only mapping of all of it.
type file struct {
	*os.File
	id   identity // when it was opened
	data []byte
}

// identity changes whenever a file's content does. It leaves out the device
// number, which differs between hosts that mount one network file system.
type identity struct {
	size, mtime, ctime int64 // times in Unix nanoseconds
	inode              uint64
}

func identify(f *os.File) (identity, error) {
	var st unix.Stat_t
	if err := unix.Fstat(int(f.Fd()), &st); err != nil {
		return identity{}, fmt.Errorf("stat %s: %w", f.Name(), err)
	}
	return identity{st.Size, st.Mtim.Nano(), st.Ctim.Nano(), st.Ino}, nil
}

func openFile(path string) (_ *file, _ []entry, err error) {
	err = modelfile.Check(path) // opening a pipe would hang
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil, fmt.Errorf("%w; download or copy the whole model again, following symbolic links", err)
	}
	if err != nil {
		return nil, nil, err
	}
	f, err := os.Open(path)
	if err != nil {
		return nil, nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, f.Close())
		}
	}()
	id, err := identify(f)
	if err != nil {
		return nil, nil, err
	}
	entries, err := readHeader(f, id.size)
	if err != nil {
		return nil, nil, fmt.Errorf("%s %w", path, err)
	}
	data, err := unix.Mmap(int(f.Fd()), 0, int(id.size), unix.PROT_READ, unix.MAP_PRIVATE)
	if errors.Is(err, unix.ENOMEM) {
		return nil, nil, fmt.Errorf("map %s: %w; raise the address space limit (ulimit -v)", path, err)
	}
	if err != nil {
		return nil, nil, fmt.Errorf("map %s: %w", path, err)
	}
	return &file{f, id, data}, entries, nil
}

// release drops the pages under span if it lies in this file's mapping.
func (f *file) release(span []byte) {
	base, first := address(f.data), address(span)
	limit := base + uintptr(len(f.data))
	if first < base || first >= limit {
		return
	}
	// A fault also maps neighbouring pages, as far as the ends of its page
	// table. Dropping less would bring parts of released tensors back for good.
	page := uintptr(os.Getpagesize())
	table := page / 8 * page
	lo := max(first&^(table-1), base)
	hi := min((first+uintptr(len(span))+table-1)&^(table-1), limit)
	// This fails only for locked pages, which then stay resident as they were asked to.
	_ = unix.Madvise(f.data[lo-base:hi-base], unix.MADV_DONTNEED)
}

func address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

func (f *file) close() error { return errors.Join(unix.Munmap(f.data), f.Close()) }
