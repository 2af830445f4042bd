//go:build cuda

package cuda

import (
	"cmp"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
)

// width is the number of columns that a thread of an elementwise kernel takes at once.
func width(tensors ...device.Tensor) int {
	if aligned(4, tensors...) {
		return 4
	}
	return 1
}

// Embed implements device.Device.
func (d *Device) Embed(dst device.Tensor, e device.Embedding, prev device.Tensor) {
	table, b := e.Weight.(*weight), &d.batch
	must(dst.Type == device.F32 && dst.Cols == table.Cols && dst.Rows <= len(b.rows) && b.picksNeeded <= prev.Rows, "Embed")
	if p := e.Positions; p.Mem != nil {
		must(p.Type == device.F32 && p.Cols == dst.Cols && b.positionsNeeded <= p.Rows, "Embed")
	}
	a := kernels.EmbedArgs{
		Dst: address(dst), DstStride: int64(dst.Stride),
		Table: address(table.Tensor), TableStride: int64(table.Stride), TableType: int32(table.Type),
		First: int32(e.First), Count: int32(table.Rows), Cols: int32(dst.Cols),
		Rows: b.at.rows, Picks: address(prev), PickStride: int64(prev.Stride),
		Scale: cmp.Or(e.Scale, 1), Positions: address(e.Positions), PositionStride: int64(e.Positions.Stride),
	}
	if table.quantized != nil {
		d.embedQuantized(across(dst.Rows, dst.Cols), a, table)
		return
	}
	launch(d, kernels.Embed, across(dst.Rows, dst.Cols), a)
}

// AddNorm implements device.Device.
func (d *Device) AddNorm(dst, x, delta device.Tensor, n device.Norm) {
	must(dst.Rows == x.Rows && dst.Cols == x.Cols && n.Gain.Cols == x.Cols && (n.Bias.Mem == nil || n.Bias.Cols == x.Cols) &&
		(delta.Mem == nil || delta.Rows == x.Rows && delta.Cols == x.Cols), "AddNorm")
	must(isSum(delta) && (x.Type == device.F32 || isSum(x) && delta.Mem == nil && !n.Replace), "AddNorm")
	d.byHalves([]device.Tensor{dst, x, delta}, func(h half) { d.addNorm(h.of(dst), h.of(x), h.of(delta), n) })
}

func (d *Device) addNorm(dst, x, delta device.Tensor, n device.Norm) {
	each := width(dst, x, delta, n.Gain, n.Bias)
	g, a := byRows(x.Rows, x.Cols/each, maxThreads), kernels.AddNormArgs{
		Dst: address(dst), DstStride: int64(dst.Stride), DstType: int32(dst.Type),
		X: address(x), XStride: int64(x.Stride), XType: int32(x.Type),
		Delta: address(delta), DeltaStride: int64(delta.Stride), DeltaType: int32(delta.Type),
		Gain: address(n.Gain), Bias: address(n.Bias), Eps: n.Eps, Centered: flag(n.Centered), Replace: flag(n.Replace),
		Cols: int32(x.Cols), Width: int32(each),
	}
	if !d.addNormAndRound(g, a, dst, n.Reader) {
		launch(d, kernels.AddNorm, g, a)
	}
}

// Pool implements device.Device.
func (d *Device) Pool(dst, x device.Tensor, p device.Pooling) {
	d.outsidePass("Pool")
	b := &d.batch
	must(dst.Type == device.F32 && x.Type == device.F32 && dst.Cols == x.Cols && b.spanCount <= dst.Rows && b.spanRows <= x.Rows, "Pool")
	launch(d, kernels.Pool, across(b.spanCount, dst.Cols), kernels.PoolArgs{
		Dst: address(dst), DstStride: int64(dst.Stride),
		X: address(x), XStride: int64(x.Stride),
		Spans: b.at.spans, Cols: int32(dst.Cols), Pooling: int32(p),
	})
}

// Select implements device.Device.
func (d *Device) Select(dst, src device.Tensor) {
	must(dst.Type == src.Type && dst.Cols == src.Cols, "Select")
	d.copyRows(dst.RowRange(0, d.batch.selected), src, 0, d.batch.at.draws)
}

// Spread implements device.Device.
func (d *Device) Spread(dst, src device.Tensor) {
	b := &d.batch
	must(dst.Type == src.Type && dst.Cols == src.Cols && b.selected <= src.Rows && b.spanRows <= dst.Rows, "Spread")
	d.copyRows(dst.RowRange(0, b.selected), src, b.at.draws, 0)
}

// Copy copies between views of one type and extent that do not overlap, at any
// stride. It is ordered with the ops, and may be called inside a Pass.
func (d *Device) Copy(dst, src device.Tensor) {
	must(dst.Type == src.Type && dst.Rows == src.Rows && dst.Cols == src.Cols, "Copy")
	d.copyRows(dst, src, 0, 0)
}

// copyRows copies as many rows as dst has. A side whose draws are not 0 has the rows that those name.
// The zero Tensor as src gives zeros.
func (d *Device) copyRows(dst, src device.Tensor, dstDraws, srcDraws kernels.Pointer[kernels.Draw]) {
	unit := 2
	if all := dst.Offset | pitch(dst) | src.Offset | pitch(src) | rowBytes(dst); all%16 == 0 {
		unit = 16
	} else if all%4 == 0 {
		unit = 4
	}
	g := across(dst.Rows, rowBytes(dst)/unit)
	g.y = min(g.y, 1024) // threads loop over the rest
	launch(d, kernels.CopyRows, g, kernels.CopyRowsArgs{
		Dst: address(dst), DstPitch: int64(pitch(dst)),
		Src: address(src), SrcPitch: int64(pitch(src)),
		DstDraws: dstDraws, SrcDraws: srcDraws, Bytes: int64(rowBytes(dst)), Unit: int32(unit),
	})
}
