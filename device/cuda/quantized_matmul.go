//go:build cuda

package cuda

import (
	"lockstep/device"
	"lockstep/device/cuda/kernels"
)

// productArgs describes the product of x and a quantised weight.
func productArgs(dst, x device.Tensor, w *weight) kernels.QuantizedArgs {
	a := w.args(0)
	a.Dst, a.DstStride, a.DstType = address(dst), int64(dst.Stride), int32(dst.Type)
	a.X, a.XStride, a.XType, a.Rows = address(x), int32(x.Stride), int32(x.Type), int32(x.Rows)
	return a
}

// matMulQuantized multiplies by a quantised weight without rounding x.
func (d *Device) matMulQuantized(dst, x device.Tensor, w *weight) {
	if x.Rows > 0 {
		d.matMulBySlabs(dst, x, w)
	}
}

func (d *Device) quantizedExperts(dst, x device.Tensor, w *weight, r *router) {
	a := productArgs(dst, x, w)
	a.Bundles, a.Order, a.SlotsPerRow = r.bundles, r.order, int32(dst.Rows/x.Rows)
	g, parts := r.plainGrid(w.outputs)
	a.Parts = int32(parts)
	launch(d, kernels.MoEPlainQuantized, g, a)
}
