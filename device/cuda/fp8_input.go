//go:build cuda

package cuda

import (
	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/internal/intmath"
	"lockstep/device/opcheck"
)

// roundedInput is the input of an FP8 product, rounded to E4M3. Its rows go to the library in parts of equal size.
// The last part may end in spare rows, whose sums nothing reads.
type roundedInput struct {
	of     device.Tensor // what was rounded
	reader *weight
	buffer int // of buffers.rounded
	part   int // rows in a part
}

// reserveRounded makes the buffers large enough for inputs of so many columns.
func (d *Device) reserveRounded(cols int) error {
	if cols <= d.rounded[0].codes.Cols {
		return nil
	}
	rows := max(d.options.MaxRows, opcheck.QuickRows)
	rows += rowAlign * intmath.CeilDiv(rows, sumRows) // to spare
	for i := range d.rounded {
		codes, err := d.Alloc(byteRows(rows, cols, kernels.ScaleBlock))
		if err != nil {
			return err
		}
		scales, err := d.Alloc(device.Dense(device.F32, 1, rows*intmath.CeilDiv(cols, kernels.ScaleBlock)))
		if err != nil {
			return err
		}
		d.rounded[i] = scaled{codes, scales}
	}
	return nil
}

// planRounding says how to round x for a product with w, whose sums go straight to its destination or else wait in d.sums.
// It gives false if there should be no such FP8 product.
func (d *Device) planRounding(x device.Tensor, w *weight, straight bool) (roundedInput, bool) {
	in := roundedInput{of: x, reader: w, part: x.Rows}
	if w == nil || w.fp8 == nil || x.Rows < fp8Rows || x.Type != w.Type || x.Cols != w.Cols || !aligned(4, x) || !d.mayUseFP8(w.fp8) {
		return in, false
	}
	if !straight {
		if w.Rows > d.sums.Cols {
			return in, false
		}
		// Equal parts spare the GPU a short last one.
		in.part = intmath.RoundUp(intmath.CeilDiv(x.Rows, intmath.CeilDiv(x.Rows, d.sums.Rows)), rowAlign)
	}
	return in, intmath.RoundUp(x.Rows, in.part) <= d.rounded[0].codes.Rows
}

// planFor is planRounding for the result of an op that has a hint. It takes the reader's destination to be an ordinary one.
func (d *Device) planFor(result device.Tensor, reader device.Weight) (roundedInput, bool) {
	w, _ := reader.(*weight)
	if w == nil || w.fp8 == nil {
		return roundedInput{}, false
	}
	return d.planRounding(result, w, w.sumsMayGoStraight(result.Rows))
}

// blockRows is the kernels' part_rows.
func (in roundedInput) blockRows() int {
	if in.reader.fp8.byBlock {
		return in.part
	}
	return 0
}

// target is where a kernel puts in's codes and scales, and what it reads if it does nothing else.
func (d *Device) target(in roundedInput) kernels.QuantizeArgs {
	to := d.rounded[in.buffer]
	return kernels.QuantizeArgs{
		X: address(in.of), XStride: int64(in.of.Stride), XType: int32(in.of.Type), Cols: int32(in.of.Cols),
		Codes: address(to.codes), CodeStride: int64(to.codes.Stride), Scales: address(to.scales),
		PartRows: int32(in.blockRows()), FixedScale: in.reader.fp8.inputScale,
	}
}

// partOf is the part of in that starts at a row.
func (d *Device) partOf(in roundedInput, row int) scaled {
	all, each := d.rounded[in.buffer], 1
	if in.reader.fp8.byBlock {
		each = in.of.Cols / kernels.ScaleBlock
	}
	return scaled{all.codes.RowRange(row, row+in.part).ColRange(0, in.of.Cols), all.scales.ColRange(row*each, (row+in.part)*each)}
}

// round makes in, unless the op before has done so. It returns it with the buffer that holds it.
func (d *Device) round(in roundedInput) roundedInput {
	if fresh := d.fresh; fresh.of == in.of && fresh.reader == in.reader && fresh.blockRows() == in.blockRows() {
		in.buffer = fresh.buffer
	} else {
		launch(d, in.reader.fp8.quantizer(), byRows(in.of.Rows, in.of.Cols/4, maxThreads), d.target(in))
	}
	return in
}

// forgetRounded is for whatever may change a tensor, or the buffers: any work on the stream, and giving out an address.
func (d *Device) forgetRounded() { d.fresh = roundedInput{} }

// addNormAndRound launches the norm that a describes, and rounds its result in the same kernel, if reader has a use for that.
func (d *Device) addNormAndRound(g grid, a kernels.AddNormArgs, dst device.Tensor, reader device.Weight) bool {
	out, wanted := d.planFor(dst, reader)
	if !wanted || a.Width != 4 || !mayUse(d, kernels.AddNormQuantize) {
		return false
	}
	to := d.target(out)
	launch(d, kernels.AddNormQuantize, g, kernels.AddNormQuantizeArgs{
		Dst: a.Dst, DstStride: a.DstStride, DstType: a.DstType, X: a.X, XStride: a.XStride, XType: a.XType,
		Delta: a.Delta, DeltaStride: a.DeltaStride, DeltaType: a.DeltaType,
		Gain: a.Gain, Bias: a.Bias, Cols: a.Cols, Eps: a.Eps, Centered: a.Centered, Replace: a.Replace,
		Codes: to.Codes, CodeStride: to.CodeStride, Scales: to.Scales, PartRows: to.PartRows, FixedScale: to.FixedScale,
	})
	d.fresh = out
	return true
}
