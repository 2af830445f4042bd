//go:build cuda

package cuda

import (
	"lockstep/device"
	"lockstep/device/cuda/kernels"
)

const (
	// fp8Rows is the fewest rows for an FP8 product. With fewer, reading the weights takes all the time, and rounding would gain nothing.
	fp8Rows = 17
	// rowAlign divides the rows of a product with block scales. cuBLAS's manual asks for 4, but NVIDIA's Transformer
	// Engine found that it needs 8. It also keeps the scales of each part at a multiple of 16 bytes.
	rowAlign = 8
	// activationThreads lets several rows of a wide activation share a multiprocessor, so that one loads while another waits.
	activationThreads = 512
)

// sumsMayGoStraight reports whether the library may write the sums of so many rows to a destination of a type of sums.
func (w *weight) sumsMayGoStraight(rows int) bool {
	return w.activation == device.Identity && (!w.fp8.byBlock || rows%rowAlign == 0)
}

// matMulFP8 rounds x and has cuBLASLt multiply, if that suits. If it gives false, dst is yet to be set.
func (d *Device) matMulFP8(dst, x device.Tensor, w *weight) bool {
	if w.fp8 == nil {
		return false
	}
	straight := w.sumsMayGoStraight(x.Rows) && isSum(dst) && aligned(16/dst.Type.Size(), dst)
	in, suits := d.planRounding(x, w, straight)
	if !suits {
		return false
	}
	in = d.round(in)
	if straight && w.onlyMultiplies() && d.finishedProduct(dst, d.partOf(in, 0), w.fp8) {
		return true
	}

	// A kernel follows anyway, so it applies what scales it can, and the library runs its plainest product.
	how := byFactor
	if w.fp8.byBlock {
		how = byBlock
	}
	out, rounds := d.planFor(dst, w.reader)
	rounds = rounds && mayUse(d, kernels.ScaleActivateQuantize)
	out.buffer = 1 - in.buffer
	for row := 0; row < x.Rows; row += in.part {
		part, sums := d.partOf(in, row), dst
		if !straight {
			sums = d.sumsFor(dst, w, in.part)
		}
		if !d.product(sums, part, w.fp8.scaled, how, 1) {
			return false
		}
		rows := dst.RowRange(row, min(row+in.part, x.Rows))
		a := finishArgs(rows, sums, part, w)
		if rounds {
			d.finishAndRound(a, rows.Rows, row, out)
		} else {
			launch(d, kernels.ScaleActivate, across(rows.Rows, rows.Cols/int(a.Width)), a)
		}
	}
	if rounds {
		d.fresh = out
	}
	return true
}

// finishedProduct has the library apply all the scales itself, if it can.
func (d *Device) finishedProduct(dst device.Tensor, x scaled, w *fp8Weight) bool {
	switch {
	case w.byBlock:
		return d.product(dst, x, w.scaled, byBlock, 1)
	case w.factor != 0:
		return d.product(dst, x, w.scaled, byFactor, w.factor)
	}
	return d.product(dst, x, w.scaled, byRow, 1)
}

// product gives false if the library has no algorithm, or rejects the product. After a rejection it is not asked for that scaling again.
func (d *Device) product(dst device.Tensor, x, w scaled, how scaling, factor float32) bool {
	if d.err != nil {
		return true
	}
	enqueued, err := d.multiplyLt(dst, x, w, how, factor)
	switch {
	case enqueued:
		d.enqueued(err)
	case err != nil:
		d.lt.withdraw(how)
		d.options.Log.Warn("cuBLASLt rejects a product, so a slower one serves; report this with the output of lockstep doctor",
			"error", err, "gpu", d.facts.GPU)
	}
	return enqueued
}

// finishArgs describes what takes the sums of x and w to dst: their scales, unless those are by block, then the bias and the activation.
func finishArgs(dst, sums device.Tensor, x scaled, w *weight) kernels.ScaleActivateArgs {
	a := kernels.ScaleActivateArgs{
		Dst: address(dst), DstStride: int64(dst.Stride), DstType: int32(dst.Type),
		Src: address(sums), SrcStride: int64(sums.Stride), SrcType: int32(sums.Type), InputScales: address(x.scales),
		Bias: address(w.bias), Activation: int32(w.activation), Cols: int32(dst.Cols), Width: int32(width(dst, sums)),
	}
	if !w.fp8.byBlock {
		a.WeightScales = address(w.fp8.scales)
	}
	return a
}

// finishAndRound does what a describes for so many rows, and rounds the result into out's rows from first on.
func (d *Device) finishAndRound(a kernels.ScaleActivateArgs, rows, first int, out roundedInput) {
	to := d.target(out)
	launch(d, kernels.ScaleActivateQuantize, byRows(rows, int(a.Cols)/4, activationThreads), kernels.ScaleActivateQuantizeArgs{
		Dst: a.Dst, DstStride: a.DstStride, DstType: a.DstType, Src: a.Src, SrcStride: a.SrcStride, SrcType: a.SrcType,
		InputScales: a.InputScales, WeightScales: a.WeightScales, Bias: a.Bias, Cols: a.Cols, Activation: a.Activation,
		FirstRow: int32(first), Codes: to.Codes, CodeStride: to.CodeStride, Scales: to.Scales, PartRows: to.PartRows, FixedScale: to.FixedScale,
	})
}
