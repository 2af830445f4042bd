//go:build cuda

package cuda

import (
	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/internal/intmath"
)

const (
	// gemmMostRows is about where cuBLAS's faster arithmetic pays for unpacking a weight into slabs.
	gemmMostRows = 4 * kernels.GemmRows
	// leastSlice is the fewest inputs that are worth a block of their own.
	leastSlice = 512
)

type quantizedKernel = kernels.Kernel[kernels.QuantizedArgs]

// quantizedKernels are the fast kernels for one code and one type of input.
type quantizedKernels struct{ gemv, gemm, dequantize quantizedKernel }

type quantizedKind struct {
	code  device.Code
	input device.DType
}

var quantizedKinds = map[quantizedKind]quantizedKernels{
	{device.Int8, device.F16}:  {kernels.GemvInt8Float16, kernels.GemmInt8Float16, kernels.DequantizeFloat16},
	{device.FP8, device.F16}:   {kernels.GemvFP8Float16, kernels.GemmFP8Float16, kernels.DequantizeFloat16},
	{device.Int4, device.F16}:  {kernels.GemvInt4Float16, kernels.GemmInt4Float16, kernels.DequantizeFloat16},
	{device.FP4, device.F16}:   {kernels.GemvFP4Float16, kernels.GemmFP4Float16, kernels.DequantizeFloat16},
	{device.Int8, device.BF16}: {kernels.GemvInt8BFloat16, kernels.GemmInt8BFloat16, kernels.DequantizeBFloat16},
	{device.FP8, device.BF16}:  {kernels.GemvFP8BFloat16, kernels.GemmFP8BFloat16, kernels.DequantizeBFloat16},
	{device.Int4, device.BF16}: {kernels.GemvInt4BFloat16, kernels.GemmInt4BFloat16, kernels.DequantizeBFloat16},
	{device.FP4, device.BF16}:  {kernels.GemvFP4BFloat16, kernels.GemmFP4BFloat16, kernels.DequantizeBFloat16},
}

// fastKernels gives those for a quantised weight, and whether its type and groups suit kernels/quantized_unpack.cuh:
// the codes that a lane loads at once must share a scale, or for FP4 two scales that lie in one word.
func (w *weight) fastKernels() (k quantizedKernels, suits bool) {
	f, group := w.quantized.format, w.group()
	k, exist := quantizedKinds[quantizedKind{f.Code, w.Type}]
	least := kernels.ChunkBytes * 8 / f.Code.Bits()
	if f.Code == device.FP4 && f.Scale != device.F32 {
		least /= 2
	}
	return k, exist && group >= least && group&(group-1) == 0
}

// productArgs describes the product of x and a quantised weight.
func productArgs(dst, x device.Tensor, w *weight) kernels.QuantizedArgs {
	a := w.args(0)
	a.Dst, a.DstStride, a.DstType = address(dst), int64(dst.Stride), int32(dst.Type)
	a.X, a.XStride, a.XType, a.Rows = address(x), int32(x.Stride), int32(x.Type), int32(x.Rows)
	return a
}

// matMulQuantized multiplies by a quantised weight without rounding x.
func (d *Device) matMulQuantized(dst, x device.Tensor, w *weight) {
	if dst.Rows == 0 || dst.Cols == 0 {
		return
	}
	k, suits := w.fastKernels()
	suits = suits && aligned(8, x)
	switch {
	case suits && d.options.Deterministic && mayUse(d, k.gemm):
		d.gemmQuantized(k.gemm, dst, x, w)
	case d.options.Deterministic:
		d.matMulBySlabs(dst, x, w)
	case suits && x.Rows <= kernels.GemvRows && mayUse(d, k.gemv):
		launch(d, k.gemv, gemvGrid(w.Rows, 1), productArgs(dst, x, w))
	case suits && x.Rows <= gemmMostRows && mayUse(d, k.gemm):
		d.gemmQuantized(k.gemm, dst, x, w)
	default:
		d.matMulBySlabs(dst, x, w)
	}
}

func gemvGrid(lines, bundles int) grid {
	return grid{x: intmath.CeilDiv(lines, kernels.GemvLines), y: bundles, threads: kernels.GemvWarps * kernels.Warp}
}

// stageInputs is the number of inputs in a stage of the quantised GEMM kernel.
func (w *weight) stageInputs() int { return kernels.GemmStepBytes * 8 / w.quantized.format.Code.Bits() }

// gemmGrid is one row of blocks of the quantised GEMM kernel, for a matrix of so many lines.
// It shares the rows evenly among blocks, and says so in a.
func gemmGrid(a *kernels.QuantizedArgs, w *weight, lines, rows int) grid {
	parts := intmath.CeilDiv(rows, kernels.GemmRows)
	each := intmath.RoundUp(intmath.CeilDiv(rows, parts), kernels.GemmRowStep)
	a.Parts, a.RowsPerPart, a.InputsPerSlice = int32(parts), int32(each), a.Inputs
	stage := kernels.GemmLines*kernels.GemmStepBytes + each*w.stageInputs()*w.Type.Size()
	return grid{parts * intmath.CeilDiv(lines, kernels.GemmLines), 1, kernels.GemmThreads, kernels.GemmStages * stage}
}

// gemmBlocks is how many blocks of the quantised GEMM kernel fill the GPU.
func (d *Device) gemmBlocks() int { return 2 * d.facts.Multiprocessors }

// sliceBytes bounds the sums of a product's slices.
func (d *Device) sliceBytes() int {
	return d.gemmBlocks() * kernels.GemmLines * kernels.GemmRows * device.F32.Size()
}

// gemmQuantized cuts the inputs into slices if the outputs alone would leave much of the GPU idle.
func (d *Device) gemmQuantized(k quantizedKernel, dst, x device.Tensor, w *weight) {
	a := productArgs(dst, x, w)
	g := gemmGrid(&a, w, w.Rows, x.Rows)
	// With more rows a slice's sums cost more to write and read again, so it must be longer.
	slices := min(d.gemmBlocks()/g.x, x.Cols/max(leastSlice, 16*int(a.RowsPerPart)))
	if slices < 2 || d.options.Deterministic || !mayUse(d, kernels.AddSlices) {
		launch(d, k, g, a)
		return
	}
	each := intmath.RoundUp(intmath.CeilDiv(x.Cols, slices), w.stageInputs())
	g.y = intmath.CeilDiv(x.Cols, each)

	sliced := a
	sliced.Dst, sliced.DstStride, sliced.DstType = address(d.scratch), int64(w.Rows), int32(device.F32)
	sliced.Outputs, sliced.Bias, sliced.Activation = int32(w.Rows), 0, int32(device.Identity)
	sliced.InputsPerSlice = int32(each)
	launch(d, k, g, sliced)

	a.X, a.XStride, a.Parts = sliced.Dst, int32(sliced.DstStride), int32(g.y)
	launch(d, kernels.AddSlices, across(dst.Rows, dst.Cols), a)
}

func (d *Device) quantizedExperts(dst, x device.Tensor, w *weight, r *router) {
	a := productArgs(dst, x, w)
	a.Bundles, a.Order, a.SlotsPerRow = r.bundles, r.order, int32(dst.Rows/x.Rows)
	k, suits := w.fastKernels()
	suits = suits && aligned(8, x)
	lines := w.Rows / w.experts
	switch {
	case suits && r.rows <= kernels.GemvRows && !d.options.Deterministic && mayUse(d, k.gemv):
		// No row chooses an expert twice, so each expert has at most one bundle, with no more slots than there are rows.
		launch(d, k.gemv, gemvGrid(lines, min(dst.Rows, w.experts)), a)
	case suits && mayUse(d, k.gemm):
		t, bundles := r.layout(r.rows)
		g := gemmGrid(&a, w, lines, min(t.slots, r.rows))
		g.y = bundles
		launch(d, k.gemm, g, a)
	default:
		t, bundles := r.layout(r.rows)
		g, parts := t.plainGrid(w.outputs, bundles)
		a.Parts = int32(parts)
		launch(d, kernels.MoEPlainQuantized, g, a)
	}
}
