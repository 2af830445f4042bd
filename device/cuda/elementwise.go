//go:build cuda

package cuda

import (
	"lockstep/device"
	"lockstep/device/cuda/kernels"
)

// Elementwise implements device.Device.
func (d *Device) Elementwise(dst, x, y device.Tensor, f device.Formula, by float32) {
	like := func(t device.Tensor) bool { return isSum(t) && t.Rows == dst.Rows && t.Cols == dst.Cols }
	must(like(x) && (f.HasY() && like(y) || !f.HasY() && y.Mem == nil), "Elementwise")
	d.byHalves([]device.Tensor{dst, x, y}, func(h half) { d.elementwise(h.of(dst), h.of(x), h.of(y), f, by) })
}

func (d *Device) elementwise(dst, x, y device.Tensor, f device.Formula, by float32) {
	each := width(dst, x, y)
	launch(d, kernels.Elementwise, across(dst.Rows, dst.Cols/each), kernels.ElementwiseArgs{
		Dst: address(dst), DstStride: int64(dst.Stride), DstType: int32(dst.Type),
		X: address(x), XStride: int64(x.Stride), XType: int32(x.Type),
		Y: address(y), YStride: int64(y.Stride), YType: int32(y.Type),
		Cols: int32(dst.Cols), Formula: int32(f), By: by, Width: int32(each),
	})
}
