//go:build cuda

package cuda

import (
	"slices"

	"gorgonia.org/cu"

	"lockstep/device"
	"lockstep/device/internal/intmath"
	"lockstep/device/nvidia/driver"
)

// The slots are large enough that a copy runs at the link's speed, and many
// enough that the host fills one while others are in flight.
const (
	stagingSlots = 4
	slotBytes    = 8 << 20
)

// staging is a ring of pinned memory through which everything crosses the link.
type staging struct {
	slots [stagingSlots]struct {
		bytes []byte
		free  device.Fence // once this is reached
	}
	current, used int
	reads         []read // oldest first
}

// read is a copy to pinned memory that is yet to be handed to its caller.
type read struct {
	dst, pinned []byte
	done        device.Fence
}

func (d *Device) openStaging() error {
	all, err := driver.AllocPinned(stagingSlots * slotBytes)
	if err != nil {
		return err
	}
	d.atClose("free pinned memory", func() error { return driver.FreePinned(all) })
	for i := range d.staging.slots {
		d.staging.slots[i].bytes = all[i*slotBytes:][:slotBytes]
	}
	d.staging.reads = make([]read, 0, 2*fencesInFlight)
	return nil
}

// pinned returns at most slotBytes of pinned memory, for a copy that is enqueued before the next call.
func (d *Device) pinned(bytes int) []byte {
	s := &d.staging
	if s.used+bytes > slotBytes {
		s.slots[s.current].free = d.Fence()
		s.current, s.used = (s.current+1)%stagingSlots, 0
		d.await(s.slots[s.current].free)
	}
	taken := s.slots[s.current].bytes[s.used:][:bytes]
	s.used += intmath.RoundUp(bytes, 256)
	return taken
}

func (s *staging) deliver(reached device.Fence) {
	n := 0
	for ; n < len(s.reads) && s.reads[n].done <= reached; n++ {
		copy(s.reads[n].dst, s.reads[n].pinned)
	}
	s.reads = slices.Delete(s.reads, 0, n)
}

// inParts visits t, in row-major order, in views that each fit a slot. It gives
// each view's first row and column in t, and pinned memory for it without gaps.
func (d *Device) inParts(t device.Tensor, visit func(part device.Tensor, row, col int, pinned []byte)) {
	d.outsidePass("Read or Write")
	if t.Cols == 0 {
		return
	}
	rows, cols := max(slotBytes/rowBytes(t), 1), slotBytes/t.Type.Size()
	for row := 0; row < t.Rows; row += rows {
		for col := 0; col < t.Cols && d.err == nil; col += cols {
			part := t.RowRange(row, min(row+rows, t.Rows)).ColRange(col, min(col+cols, t.Cols))
			if pinned := d.pinned(part.Rows * rowBytes(part)); d.err == nil {
				visit(part, row, col, pinned)
			}
		}
	}
}

// extent describes a copy between t and pinned memory. Rows without gaps go as one.
func extent(t device.Tensor, pinned []byte) (onGPU, onHost driver.Rows, width, rows int) {
	width, rows, apart := rowBytes(t), t.Rows, pitch(t)
	if rows == 1 || apart == width {
		width, rows, apart = len(pinned), 1, len(pinned)
	}
	return driver.DeviceRows(cu.DevicePtr(address(t)), apart), driver.PinnedRows(pinned, width), width, rows
}

func (d *Device) send(dst device.Tensor, pinned []byte) {
	onGPU, onHost, width, rows := extent(dst, pinned)
	d.enqueued(driver.Copy2D(onGPU, onHost, width, rows, d.stream))
}

// Write implements device.Device.
func (d *Device) Write(dst device.Tensor, src []byte) {
	must(len(src) >= dst.Rows*rowBytes(dst), "Write")
	d.inParts(dst, func(part device.Tensor, _, _ int, pinned []byte) {
		src = src[copy(pinned, src):]
		d.send(part, pinned)
	})
}

// Read implements device.Device.
func (d *Device) Read(dst []byte, src device.Tensor) {
	must(len(dst) >= src.Rows*rowBytes(src), "Read")
	d.inParts(src, func(part device.Tensor, _, _ int, pinned []byte) {
		d.staging.reads = append(d.staging.reads, read{dst, pinned, d.issued + 1})
		dst = dst[len(pinned):]
		onGPU, onHost, width, rows := extent(part, pinned)
		d.enqueued(driver.Copy2D(onHost, onGPU, width, rows, d.stream))
	})
}
