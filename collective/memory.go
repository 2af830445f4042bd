package collective

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"lockstep/device"
)

const (
	readWrite = unix.PROT_READ | unix.PROT_WRITE
	anonymous = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS | unix.MAP_NORESERVE

	// maxElements is beyond any machine, and keeps sizes from overflowing.
	maxElements uint64 = 1 << 44
)

func checkAlloc(s device.Shape, use Use) error {
	switch {
	case use != Private && use != Gathered:
		return fmt.Errorf("allocate %+v: unknown use %d", s, use)
	case s.Type == 0 || s.Rows < 0 || s.Cols < 0 || s.Stride < s.Cols:
		return fmt.Errorf("allocate %+v: not a valid shape", s)
	case s.Rows > 0 && uint64(s.Stride) > maxElements/uint64(s.Rows):
		return fmt.Errorf("allocate %+v: too large", s)
	}
	return nil
}

// wholePages rounds n up to whole pages, at least one.
func wholePages(n int) int {
	page := os.Getpagesize()
	return (max(n, 1) + page - 1) / page * page
}

// mapMemory maps n bytes of the file fd, or anonymous memory if fd is -1. In
// both, a page costs nothing until it is touched.
func mapMemory(fd int, offset int64, n int) ([]byte, error) {
	flags := unix.MAP_SHARED
	if fd < 0 {
		flags = anonymous
	}
	p, err := unix.MmapPtr(fd, offset, nil, uintptr(n), readWrite, flags)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes: %w; check ulimit -v", n, err)
	}
	return unsafe.Slice((*byte)(p), n), nil
}

// grow extends the shared memory fd to n bytes.
func grow(fd int, n int64) error {
	if err := unix.Ftruncate(fd, n); err != nil {
		return fmt.Errorf("grow shared memory to %d bytes: %w; check ulimit -f", n, err)
	}
	return nil
}

func unmap(mem []byte) error {
	return os.NewSyscallError("munmap", unix.MunmapPtr(unsafe.Pointer(&mem[0]), uintptr(len(mem))))
}

// allocation is the memory behind one Alloc.
type allocation struct {
	mem   []byte // all ranks' copies
	pitch int    // bytes from one rank's copy to the next; 0 if there is only one
}

// release frees the allocations. When the group has failed, a goroutine may
// still be at work on them, so their addresses stay valid, over blank pages.
func release(allocs []allocation, failed bool) error {
	var errs []error
	for _, a := range allocs {
		if !failed {
			errs = append(errs, unmap(a.mem))
			continue
		}
		_, err := unix.MmapPtr(-1, 0, unsafe.Pointer(&a.mem[0]), uintptr(len(a.mem)), readWrite, anonymous|unix.MAP_FIXED)
		errs = append(errs, os.NewSyscallError("mmap", err))
	}
	return errors.Join(errs...)
}
