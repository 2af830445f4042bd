//go:build cuda

package cuda

import (
	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/internal/intmath"
	"lockstep/device/opcheck"
)

// table is rows in pinned host memory, of which a pass reads few.
type table struct{ device.Tensor }

// Bytes counts only the GPU's memory.
func (*table) Bytes() int { return 0 }

// LoadTable implements device.Device.
func (d *Device) LoadTable(parts []device.Tensor) (device.Weight, error) {
	if err := d.checkFeature(opcheck.NGramFeature); err != nil {
		return nil, err
	}
	s := device.Dense(parts[0].Type, 0, parts[0].Cols)
	for _, part := range parts {
		must(part.Type == s.Type && part.Cols == s.Cols, "LoadTable")
		s.Rows += part.Rows
	}
	t, free, err := d.reserveOnHost(s)
	if err != nil {
		return nil, err
	}
	for _, part := range parts {
		if part.Rows > 0 {
			pack(free[:part.Rows*rowBytes(t)], s.Type, device.DenseMatrix(part))
			free = free[part.Rows*rowBytes(t):]
		}
	}
	return &table{t}, nil
}

// HashNGrams implements device.Device.
func (d *Device) HashNGrams(ids, states device.Tensor, g device.NGrams) {
	b := &d.batch
	must(4*g.Heads.Cols == ids.Cols*sizeOf[kernels.NGramHead]() && b.spanRows <= ids.Rows, "HashNGrams")
	must(g.Past() < device.MaxNGram && states.Cols == g.Past() && b.slotsNeeded <= states.Rows, "HashNGrams")
	launch(d, kernels.HashNGrams, grid{x: len(b.spans), y: 1, threads: maxThreads}, kernels.HashNGramsArgs{
		IDs: address(ids), IDStride: int64(ids.Stride), States: address(states), StateStride: int64(states.Stride),
		Past: int32(g.Past()), Multipliers: address(g.Multipliers), Heads: pointer[kernels.NGramHead](g.Heads), HeadCount: int32(ids.Cols),
		EOS: g.EOS, Rows: b.at.rows, Spans: b.at.spans,
	})
}

// Gather implements device.Device.
func (d *Device) Gather(dst, ids device.Tensor, w device.Weight, scale float32) {
	t := w.(*table)
	must(dst.Rows == ids.Rows && dst.Cols == ids.Cols*t.Cols, "Gather")
	launch(d, kernels.Gather, across(dst.Rows, dst.Cols), kernels.GatherArgs{
		Dst: address(dst), DstStride: int64(dst.Stride), DstType: int32(dst.Type), Cols: int32(dst.Cols),
		IDs: address(ids), IDStride: int64(ids.Stride),
		Table: address(t.Tensor), TableType: int32(t.Type), Count: int32(t.Rows), Dim: int32(t.Cols), Scale: scale,
	})
}

// Convolve implements device.Device.
func (d *Device) Convolve(dst, x, states device.Tensor, c device.Convolution) {
	b := &d.batch
	must(dst.Type == device.F32 && isFloats(x, dst.Rows, dst.Cols) && b.spanRows <= x.Rows && c.Taps.Cols == x.Cols, "Convolve")
	must(states.Cols == c.Past()*x.Cols && b.slotsNeeded <= states.Rows, "Convolve")
	g := grid{x: len(b.spans), y: intmath.CeilDiv(x.Cols, kernels.Warp), threads: kernels.ConvolveThreads}
	launch(d, kernels.Convolve, g, kernels.ConvolveArgs{
		Dst: address(dst), DstStride: int64(dst.Stride), X: address(x), XStride: int64(x.Stride),
		States: address(states), StateStride: int64(states.Stride), Taps: address(c.Taps), TapStride: int64(c.Taps.Stride),
		TapCount: int32(c.Taps.Rows), Dilation: int32(c.Dilation), Cols: int32(x.Cols), Spans: b.at.spans,
	})
}
