//go:build cuda

package cuda

import (
	"lockstep/device"
	"lockstep/device/internal/intmath"
)

// width is the number of columns that a thread of an elementwise kernel takes at once.
func width(tensors ...device.Tensor) int {
	if aligned(4, tensors...) {
		return 4
	}
	return 1
}

// Embed implements device.Device.
func (d *Device) Embed(dst device.Tensor, w device.Weight, first int, prev, positions device.Tensor) {
	table, b := w.(*weight), &d.batch
	must(dst.Type == device.F32 && dst.Cols == table.Cols && dst.Rows <= len(b.rows) && b.picksNeeded <= prev.Rows &&
		(positions.Mem == nil || positions.Type == device.F32 && positions.Cols == dst.Cols && b.positionsNeeded <= positions.Rows), "Embed")
	d.launch(d.kernels.embed, across(dst.Rows, dst.Cols),
		address(dst), uint64(dst.Stride), address(table.Tensor), uint64(table.Stride), uint64(table.Type),
		uint64(first), uint64(table.Rows), uint64(dst.Cols), b.at.rows, address(prev), uint64(prev.Stride),
		address(positions), uint64(positions.Stride))
}

// AddNorm implements device.Device.
func (d *Device) AddNorm(dst, x, delta device.Tensor, n device.Norm) {
	must(dst.Rows == x.Rows && dst.Cols == x.Cols && n.Gain.Cols == x.Cols && (n.Bias.Mem == nil || n.Bias.Cols == x.Cols) &&
		(delta.Mem == nil || delta.Rows == x.Rows && delta.Cols == x.Cols), "AddNorm")
	w := width(dst, x, delta, n.Gain, n.Bias)
	d.launch(d.kernels.addNorm, grid{x: x.Rows, y: 1, threads: min(intmath.RoundUp(x.Cols/w, warpSize), maxThreads)},
		address(dst), uint64(dst.Stride), uint64(dst.Type), address(x), uint64(x.Stride), address(delta), uint64(delta.Stride),
		address(n.Gain), address(n.Bias), uint64(x.Cols), floatArg(n.Eps), boolArg(n.Centered), boolArg(n.Replace), uint64(w))
}

// Pool implements device.Device.
func (d *Device) Pool(dst, x device.Tensor, p device.Pooling) {
	d.outsidePass("Pool")
	b := &d.batch
	must(dst.Type == device.F32 && x.Type == device.F32 && dst.Cols == x.Cols && len(b.spans) <= dst.Rows && b.spanRows <= x.Rows, "Pool")
	d.launch(d.kernels.pool, across(len(b.spans), dst.Cols),
		address(dst), uint64(dst.Stride), address(x), uint64(x.Stride), b.at.spans, uint64(dst.Cols), uint64(p))
}

// Select implements device.Device.
func (d *Device) Select(dst, src device.Tensor) {
	must(dst.Type == src.Type && dst.Cols == src.Cols, "Select")
	d.copyRows(dst.RowRange(0, d.batch.selected), src, d.batch.at.draws)
}

// Copy copies between views of one type and extent that do not overlap, at any
// stride. It is ordered with the ops, and may be called inside a Pass.
func (d *Device) Copy(dst, src device.Tensor) {
	must(dst.Type == src.Type && dst.Rows == src.Rows && dst.Cols == src.Cols, "Copy")
	d.copyRows(dst, src, 0)
}

// copyRows takes the rows that draws name, unless that address is 0. The zero Tensor as src gives zeros.
func (d *Device) copyRows(dst, src device.Tensor, draws uint64) {
	unit := 2
	if all := dst.Offset | pitch(dst) | src.Offset | pitch(src) | rowBytes(dst); all%16 == 0 {
		unit = 16
	} else if all%4 == 0 {
		unit = 4
	}
	g := across(dst.Rows, rowBytes(dst)/unit)
	g.y = min(g.y, 1024) // threads loop over the rest
	d.launch(d.kernels.copyRows, g,
		address(dst), uint64(pitch(dst)), address(src), uint64(pitch(src)), draws, uint64(rowBytes(dst)), uint64(unit))
}
