//go:build cuda

package cuda

import (
	"math/bits"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/internal/intmath"
)

// slabBytes bounds the part of a quantised matrix that is unpacked at once, for cuBLAS to multiply. Tests lower it.
var slabBytes = 128 << 20

// slabAlign, in outputs, keeps slabs at whole tiles of cuBLAS, and their results aligned.
const slabAlign = 256

// slabOutputs is how many of a quantised weight's outputs a slab has.
func (w *weight) slabOutputs() int {
	// A slab's biases must follow each other, and those of gates and ups do not.
	if w.outputs == 0 || w.activation.Gated() && w.bias.Mem != nil {
		return w.outputs
	}
	slabs := max(intmath.CeilDiv(w.slabShape(w.outputs).Bytes(), slabBytes), 1)
	return min(intmath.RoundUp(intmath.CeilDiv(w.outputs, slabs), slabAlign), w.outputs)
}

// slabShape is that of the dense matrix for so many outputs.
func (w *weight) slabShape(outputs int) device.Shape {
	if w.activation.Gated() {
		outputs *= 2
	}
	return device.Shape{Type: w.Type, Rows: outputs, Cols: w.Cols, Stride: intmath.RoundUp(w.Cols, weightAlign)}
}

// reserveScratch makes the scratch large enough for products with w. It at least doubles, so that little is left behind.
func (d *Device) reserveScratch(w *weight) error {
	bytes := max(w.slabShape(w.slabOutputs()).Bytes(), d.sliceBytes())
	if bytes <= d.scratch.Cols {
		return nil
	}
	scratch, err := d.reserve(byteRows(1, max(bytes, min(1<<bits.Len(uint(bytes-1)), slabBytes)), 1))
	if err == nil {
		d.scratch = scratch
	}
	return err
}

// matMulBySlabs unpacks a quantised weight into dense ones, a slab at a time, and multiplies by those.
func (d *Device) matMulBySlabs(dst, x device.Tensor, w *weight) {
	for first, each := 0, w.slabOutputs(); first < w.outputs; first += each {
		outputs := min(each, w.outputs-first)
		slab := weight{Tensor: device.Tensor{Shape: w.slabShape(outputs), Mem: d.scratch.Mem}, activation: w.activation, outputs: outputs}
		d.dequantize(slab.RowRange(0, outputs), w, first)
		if w.activation.Gated() {
			d.dequantize(slab.RowRange(outputs, 2*outputs), w, w.outputs+first)
		}
		if w.bias.Mem != nil {
			slab.bias = w.bias.ColRange(first, first+slab.Rows)
		}
		// The GEMV kernel reads its weights ahead of its turn, so it cannot take a slab.
		d.gemmLayer(dst.ColRange(first, first+outputs), x, &slab)
	}
}

// dequantize sets dst to w's rows from row on.
func (d *Device) dequantize(dst device.Tensor, w *weight, row int) {
	a := w.args(row)
	a.Dst, a.DstStride, a.DstType = address(dst), int64(dst.Stride), int32(dst.Type)
	if k, suits := w.fastKernels(); suits && mayUse(d, k.dequantize) {
		launch(d, k.dequantize, across(dst.Rows, dst.Stride/8), a)
		return
	}
	launch(d, kernels.DequantizePlain, across(dst.Rows, dst.Cols), a)
}
