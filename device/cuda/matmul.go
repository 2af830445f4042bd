//go:build cuda

package cuda

import (
	"lockstep/device"
	"lockstep/device/internal/intmath"
)

const (
	thinRows    = 8            // kThinRows
	thinLines   = 16           // kThinLines
	thinThreads = 8 * warpSize // of kThinWarps
	thinRound   = 1024         // kThinRound
	// With fewer inputs than thinLeast most of a block would idle.
	thinLeast = thinRound / 4
)

// MatMul implements device.Device.
func (d *Device) MatMul(dst, x device.Tensor, w device.Weight) {
	m := w.(*weight)
	must(m.experts == 0 && dst.Rows == x.Rows && dst.Cols == m.outputs && x.Cols == m.Cols, "MatMul")
	switch {
	case x.Type != m.Type:
		d.fail(mixedTypes(m.Type, x.Type))
	case d.suitsThin(x):
		d.thin(dst, x, m)
	case m.onlyMultiplies():
		d.product(dst, x, m.Tensor)
	case dst.Type == device.F32 && m.activation != device.GatedSiLU:
		d.layer(dst, dst, x, m)
	case m.Rows > 0:
		// Equal parts spare the GPU a short last one.
		for row, parts := 0, intmath.CeilDiv(x.Rows, d.sums.Rows); parts > 0; parts-- {
			end := row + intmath.CeilDiv(x.Rows-row, parts)
			d.layer(dst.RowRange(row, end), d.sums.RowRange(0, end-row).ColRange(0, m.Rows), x.RowRange(row, end), m)
			row = end
		}
	}
}

func (d *Device) product(dst, x, w device.Tensor) {
	if w.Cols == 0 {
		d.copyRows(dst, device.Tensor{}, 0)
	} else if d.err == nil && dst.Rows > 0 && dst.Cols > 0 {
		d.enqueued(d.blas.product(dst, x, w))
	}
}

// layer puts the product into sums, in float32, and what the bias and the activation make of that into dst.
func (d *Device) layer(dst, sums, x device.Tensor, w *weight) {
	d.product(sums, x, w.Tensor)
	each := width(dst, sums)
	d.launch(d.kernels.activate, across(dst.Rows, dst.Cols/each),
		address(dst), uint64(dst.Stride), uint64(dst.Type), address(sums), uint64(sums.Stride), address(w.bias),
		uint64(dst.Cols), uint64(w.activation), uint64(each))
}

func (d *Device) suitsThin(x device.Tensor) bool {
	_, exists := d.kernels.thin[x.Type]
	return exists && x.Rows > 0 && x.Rows <= thinRows && x.Cols >= thinLeast && aligned(8, x)
}

// thin does the whole layer for a few rows in one launch.
func (d *Device) thin(dst, x device.Tensor, w *weight) {
	d.launch(d.kernels.thin[w.Type], grid{x: intmath.CeilDiv(w.Rows, thinLines), y: 1, threads: thinThreads},
		address(dst), uint64(dst.Stride), uint64(dst.Type), address(x), uint64(x.Stride), uint64(x.Rows),
		address(w.Tensor), uint64(w.Stride), uint64(w.Cols), uint64(w.outputs), address(w.bias), uint64(w.activation))
}
