//go:build cuda

package cuda

import (
	"lockstep/device"
	"lockstep/device/cuda/kernels"
)

// byStreams is a grid with a block for each stream of each row.
func byStreams(t device.Tensor, width int) grid {
	g := byRows(t.Rows, width, maxThreads)
	g.y = t.Cols / width
	return g
}

// isFloats reports whether t is F32, of that extent.
func isFloats(t device.Tensor, rows, cols int) bool {
	return t.Type == device.F32 && t.Rows == rows && t.Cols == cols
}

// NormStreams implements device.Device.
func (d *Device) NormStreams(dst, x device.Tensor, in device.Injection, n device.StreamNorm) {
	streams, width := n.Gains.Rows, n.Gains.Cols
	must(isFloats(x, dst.Rows, dst.Cols) && x.Cols == streams*width, "NormStreams")
	must(in.Delta.Mem == nil || isFloats(in.Delta, x.Rows, width) && isFloats(in.Logits, x.Rows, streams), "NormStreams")
	launch(d, kernels.NormStreams, byStreams(x, width), kernels.NormStreamsArgs{
		Dst: address(dst), DstStride: int64(dst.Stride), DstType: int32(dst.Type), X: address(x), XStride: int64(x.Stride),
		Delta: address(in.Delta), DeltaStride: int64(in.Delta.Stride), Logits: address(in.Logits), LogitStride: int64(in.Logits.Stride),
		Gain: address(n.Gains), GainStride: int64(n.Gains.Stride), Cols: int32(width), Eps: n.Eps,
	})
}

// MixStreams implements device.Device.
func (d *Device) MixStreams(dst, x, gates device.Tensor) {
	must(dst.Type == device.F32 && dst.Rows == x.Rows && x.Cols%dst.Cols == 0 && isFloats(gates, x.Rows, x.Cols), "MixStreams")
	launch(d, kernels.MixStreams, across(dst.Rows, dst.Cols), kernels.MixStreamsArgs{
		Dst: address(dst), DstStride: int64(dst.Stride), X: address(x), XStride: int64(x.Stride), XType: int32(x.Type),
		Gates: address(gates), GateStride: int64(gates.Stride), Streams: int32(x.Cols / dst.Cols), Cols: int32(dst.Cols),
	})
}

// GateStreams implements device.Device.
func (d *Device) GateStreams(dst, queries, keys, value device.Tensor) {
	must(dst.Type == device.F32 && isFloats(queries, dst.Rows, dst.Cols) && isFloats(keys, dst.Rows, dst.Cols), "GateStreams")
	must(value.Type == device.F32 && value.Rows == dst.Rows && dst.Cols%value.Cols == 0, "GateStreams")
	launch(d, kernels.GateStreams, byStreams(dst, value.Cols), kernels.GateStreamsArgs{
		Dst: address(dst), DstStride: int64(dst.Stride), Queries: address(queries), QueryStride: int64(queries.Stride),
		Keys: address(keys), KeyStride: int64(keys.Stride), Value: address(value), ValueStride: int64(value.Stride),
		Cols: int32(value.Cols), Least: device.LeastGateScore,
	})
}
