//go:build cuda

package cuda

import (
	"cmp"
	"errors"
	"fmt"
	"unsafe"

	"github.com/dustin/go-humanize"
	"gorgonia.org/cu"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/nvidia/driver"
	"lockstep/internal/limits"
)

// memory is an allocation that the GPU can address. It starts at a multiple of 256 bytes.
type memory struct {
	start  cu.DevicePtr
	bytes  int
	pinned []byte // the same memory, if it is the host's
}

func (m *memory) free() error {
	if m.pinned != nil {
		return driver.FreePinned(m.pinned)
	}
	return driver.Wrap("cuMemFree", cu.MemFree(m.start))
}

func (m *memory) Len() int { return m.bytes }

// buffers hold what one op passes from kernel to kernel, and what weights are made from. Loading a weight replaces one that is too
// small for it. The old one stays allocated, since a recorded pass may use it.
type buffers struct {
	sums    device.Tensor // of a GEMM, before their bias and activation
	scratch device.Tensor // of bytes, for products with quantised weights
	// rounded holds the inputs of FP8 products. A layer reads one while it rounds its result into the other.
	rounded [2]scaled
	slots   scaled // the rounded inputs of FP8 experts
	noises  []noise
}

// Available implements device.Device. Where the GPU's memory is the host's, the
// driver counts the page cache as used, and the host needs a part for itself.
func (d *Device) Available() (int, error) {
	if d.integrated {
		free, err := limits.Memory()
		return max(min(int(free), d.facts.Memory)-d.facts.Memory/8, 0), err
	}
	free, _, err := cu.MemInfo()
	return int(free), driver.Wrap("cuMemGetInfo", err)
}

// Alloc implements device.Device.
func (d *Device) Alloc(s device.Shape) (device.Tensor, error) {
	t, err := d.reserve(s)
	if err == nil {
		d.fill(t.Mem.(*memory), 0)
		err = d.err
	}
	return t, err
}

// reserve is Alloc without the zeros.
func (d *Device) reserve(s device.Shape) (device.Tensor, error) {
	d.outsidePass("Alloc")
	if d.err != nil {
		return device.Tensor{}, d.err
	}
	start, err := cu.MemAlloc(int64(max(s.Bytes(), 1)))
	if err = driver.Wrap("cuMemAlloc", err); errors.Is(err, cu.OutOfMemory) {
		free, _ := d.Available()
		return device.Tensor{}, fmt.Errorf("%s has %s free, too little for another %s; free the GPU, use more ranks, or lower --kv-cache-memory-bytes: %w",
			d.Name(), humanize.IBytes(uint64(free)), humanize.IBytes(uint64(s.Bytes())), err)
	} else if err != nil {
		return device.Tensor{}, fmt.Errorf("%s: %w", d.Name(), err)
	}
	m := &memory{start: start, bytes: s.Bytes()}
	d.allocations = append(d.allocations, m)
	return device.Tensor{Shape: s, Mem: m}, nil
}

// reserveOnHost is reserve in pinned memory, which kernels read at the host's own address.
func (d *Device) reserveOnHost(s device.Shape) (device.Tensor, []byte, error) {
	pinned, err := driver.AllocPinned(s.Bytes())
	if err != nil {
		return device.Tensor{}, nil, fmt.Errorf("pin %s of the host's memory for a table: %w; allow more memory (under Slurm, --mem)", humanize.IBytes(uint64(s.Bytes())), err)
	}
	m := &memory{cu.DevicePtr(uintptr(unsafe.Pointer(unsafe.SliceData(pinned)))), s.Bytes(), pinned}
	d.allocations = append(d.allocations, m)
	return device.Tensor{Shape: s, Mem: m}, pinned, nil
}

func (d *Device) fill(m *memory, value byte) {
	if d.err == nil && m.bytes > 0 {
		d.enqueued(driver.Wrap("cuMemsetD8Async", cu.MemsetD8Async(m.start, value, int64(m.bytes), d.stream)))
	}
}

// freeFrom frees all but the first n allocations. The stream must be idle.
func (d *Device) freeFrom(n int) (err error) {
	for _, m := range d.allocations[n:] {
		for group := range d.batch.tables {
			if t := &d.batch.tables[group]; m == t.own.Mem {
				*t = pageTable{}
			}
		}
		err = cmp.Or(err, m.free())
	}
	d.allocations = d.allocations[:n]
	return err
}

// temporarily runs work, waits for it, and frees what it allocated.
func (d *Device) temporarily(work func() error) error {
	before, kept, fill := len(d.allocations), d.lanes.buffers(), d.batch.fill
	err := work()
	d.lanes.setBuffers(kept)
	d.batch.fill = fill
	if failure := device.Sync(d); failure != nil {
		if err == nil {
			err = failure
		}
		return err
	}
	return errors.Join(err, d.freeFrom(before))
}

// Pointer is the device address of a view's first element. Work that writes there must be enqueued before the next op.
func (d *Device) Pointer(t device.Tensor) uintptr {
	d.joinLanes()
	d.forgetRounded()
	return uintptr(address(t))
}

// address is 0 for the zero Tensor.
func address(t device.Tensor) kernels.Address {
	if t.Mem == nil {
		return 0
	}
	m, ok := t.Mem.(*memory)
	if !ok {
		panic("cuda: a tensor is not in a GPU's memory")
	}
	return kernels.Address(m.start) + kernels.Address(t.Offset)
}

// records is the shape of n records, one to a row. All their fields have 4 bytes.
func records[T any](n int) device.Shape { return device.Dense(device.F32, n, sizeOf[T]()/4) }

// pointer is the address of a tensor that holds records.
func pointer[T any](t device.Tensor) kernels.Pointer[T] { return kernels.Pointer[T](address(t)) }

// pitch is the distance between rows in bytes. It is 0 for the zero Tensor.
func pitch(t device.Tensor) int {
	if t.Mem == nil {
		return 0
	}
	return t.Stride * t.Type.Size()
}

// rowBytes is the size of a row without its padding.
func rowBytes(t device.Tensor) int { return t.Cols * t.Type.Size() }

// aligned reports whether all rows of all the tensors can be accessed n elements at a time. It skips zero Tensors.
func aligned(n int, tensors ...device.Tensor) bool {
	for _, t := range tensors {
		if t.Mem == nil {
			continue
		}
		if t.Offset%(n*t.Type.Size()) != 0 || t.Cols%n != 0 || t.Stride%n != 0 {
			return false
		}
	}
	return true
}
