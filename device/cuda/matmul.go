//go:build cuda

package cuda

import (
	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/cuda/tuning"
	"lockstep/device/internal/intmath"
)

// gemvLeast is the fewest inputs for the GEMV kernel. With fewer, most of a block would idle.
const gemvLeast = kernels.GemvRound / 4

var gemvKernels = map[device.DType]kernels.Kernel[kernels.GemvArgs]{
	device.F16:  kernels.GemvFloat16,
	device.BF16: kernels.GemvBFloat16,
}

// MatMul implements device.Device.
func (d *Device) MatMul(dst, x device.Tensor, w device.Weight) {
	m := w.(*weight)
	must(m.experts == 0 && dst.Rows == x.Rows && dst.Cols == m.outputs && x.Cols == m.Cols, "MatMul")
	if x.Type != m.Type {
		d.fail(mixedTypes(m.Type, x.Type))
		return
	}
	d.byHalves([]device.Tensor{dst, x}, func(h half) { d.matMul(h.of(dst), h.of(x), m) })
}

// matMul is the list of ways to multiply by a dense layer.
func (d *Device) matMul(dst, x device.Tensor, m *weight) {
	choice := d.choose(m.shape(x.Rows, dst.Type))
	d.lt.choice = choice
	switch {
	case choice.Candidate == tuning.WgmmaProduct && x.Rows > narrow.slots && m.finishesInTile() && d.suitsWgmma(x, m):
		d.multiplyRows(dst, x, m, wgmma)
	case d.matMulFP8(dst, x, m):
	case m.quantized != nil:
		d.matMulQuantized(dst, x, m)
	case d.suitsGEMV(x):
		d.gemv(dst, x, m)
	default:
		d.gemmLayer(dst, x, m)
	}
	d.lt.choice = tuning.Choice{}
}

// MatMulHeads implements device.Device.
func (d *Device) MatMulHeads(dst, x device.Tensor, w device.Weight) {
	m := w.(*weight)
	must(m.quantized == nil && m.onlyMultiplies() && dst.Rows == x.Rows && dst.Cols == m.Rows && x.Cols == m.experts*m.Cols, "MatMulHeads")
	switch {
	case x.Type != m.Type:
		d.fail(mixedTypes(m.Type, x.Type))
	case d.options.Deterministic:
		for h := range m.experts {
			lo, hi := h*m.outputs, (h+1)*m.outputs
			d.gemm(dst.ColRange(lo, hi), x.ColRange(h*m.Cols, (h+1)*m.Cols), m.RowRange(lo, hi))
		}
	case d.err == nil && dst.Rows > 0:
		d.joinLanes()
		d.enqueued(d.blas.gemmHeads(dst, x, m.Tensor, m.experts))
	}
}

// gemmLayer multiplies by a dense weight, through cuBLAS unless the order of its sums matters, and applies its bias and activation.
func (d *Device) gemmLayer(dst, x device.Tensor, m *weight) {
	switch {
	case d.options.Deterministic && m.finishesInTile():
		d.multiplyRows(dst, x, m, d.tilingFor(x.Rows, m))
	case m.onlyMultiplies():
		d.gemm(dst, x, m.Tensor)
	case dst.Type == device.F32 && !m.activation.Gated():
		d.gemmAndActivate(dst, dst, x, m)
	case m.Rows > 0:
		// Equal parts spare the GPU a short last one.
		for row, parts := 0, intmath.CeilDiv(x.Rows, d.sums.Rows); parts > 0; parts-- {
			end := row + intmath.CeilDiv(x.Rows-row, parts)
			d.gemmAndActivate(dst.RowRange(row, end), d.sumsFor(dst, m, end-row), x.RowRange(row, end), m)
			row = end
		}
	}
}

func (d *Device) gemm(dst, x, w device.Tensor) {
	switch {
	case d.err != nil || dst.Rows == 0 || dst.Cols == 0:
	case w.Cols == 0:
		d.copyRows(dst, device.Tensor{}, 0, 0)
	case d.options.Deterministic:
		bare := &weight{Tensor: w, outputs: w.Rows}
		d.multiplyRows(dst, x, bare, d.tilingFor(x.Rows, bare))
	case d.lt.choice.Candidate == tuning.CuBLASLt && x.Type != device.F32 && aligned(8, dst, x, w) &&
		d.product(dst, scaled{codes: x}, scaled{codes: w}, unscaled, 1):
	default:
		d.enqueued(d.blas.gemm(dst, x, w))
	}
}

// gemmAndActivate multiplies into sums, and puts what the bias and the activation make of that into dst.
func (d *Device) gemmAndActivate(dst, sums, x device.Tensor, w *weight) {
	d.gemm(sums, x, w.Tensor)
	each := width(dst, sums)
	launch(d, kernels.Activate, across(dst.Rows, dst.Cols/each), kernels.ActivateArgs{
		Dst: address(dst), DstStride: int64(dst.Stride), DstType: int32(dst.Type),
		Src: address(sums), SrcStride: int64(sums.Stride), SrcType: int32(sums.Type),
		Bias: address(w.bias), Activation: int32(w.activation),
		Cols: int32(dst.Cols), Width: int32(each),
	})
}

func (d *Device) suitsGEMV(x device.Tensor) bool {
	k, exists := gemvKernels[x.Type]
	return exists && !d.options.Deterministic && mayUse(d, k) && x.Rows > 0 && x.Rows <= kernels.GemvRows && x.Cols >= gemvLeast && aligned(8, x)
}

// gemv does the whole layer for a few rows in one launch.
func (d *Device) gemv(dst, x device.Tensor, w *weight) {
	g := grid{x: intmath.CeilDiv(w.Rows, kernels.GemvLines), y: 1, threads: kernels.GemvWarps * kernels.Warp}
	launch(d, gemvKernels[w.Type], g, kernels.GemvArgs{
		Dst: address(dst), DstStride: int64(dst.Stride), DstType: int32(dst.Type),
		X: address(x), XStride: int32(x.Stride), Rows: int32(x.Rows),
		W: address(w.Tensor), WStride: int32(w.Stride), Inputs: int32(w.Cols), Outputs: int32(w.outputs),
		Bias: address(w.bias), Activation: int32(w.activation),
	})
}
