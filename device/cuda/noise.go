//go:build cuda

package cuda

import (
	"slices"

	"lockstep/device"
)

// noise is the GPU's copy of a vector of which matrices from device.Noise are windows.
type noise struct {
	host  *byte
	onGPU device.Memory
}

// copyOverlapping fills dst from overlapping rows of the host's memory, of which only one copy crosses the link.
func (d *Device) copyOverlapping(dst, windows device.Tensor) {
	vector := windows.Mem.(device.HostMemory)
	i := slices.IndexFunc(d.noises, func(n noise) bool { return n.host == &vector[0] })
	if i < 0 {
		t, err := d.reserve(byteRows(1, len(vector), 1))
		if d.fail(err); err != nil {
			return
		}
		d.Write(t, vector)
		i, d.noises = len(d.noises), append(d.noises, noise{&vector[0], t.Mem})
	}
	windows.Mem = d.noises[i].onGPU
	must(windows.Offset+dst.Rows*pitch(windows)+rowBytes(dst) <= len(vector), "Load")
	d.copyRows(dst, windows, 0, 0)
}

// makeQuantized fills q's rows from row on with src, which is noise, and so has the same scales in every row.
func (d *Device) makeQuantized(q *quantized, row int, src device.Matrix) {
	d.sendQuantized(q, row, src.RowRange(0, 1))
	d.copyOverlapping(q.codes.RowRange(row, row+src.Rows), src.Overlapping)
	first := q.scaling.RowRange(row, row+1)
	first.Stride = 0
	d.copyRows(withPadding(q.scaling.RowRange(row+1, row+src.Rows)), first, 0, 0)
}
