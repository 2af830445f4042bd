//go:build cuda

package cuda

import (
	"math"
	"slices"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/opcheck"
)

// PrepareDeltaNet implements device.Device.
func (d *Device) PrepareDeltaNet(h device.DeltaHeads) error {
	if !fitsChunks(h) {
		d.warnOfPlain("a prompt through Gated DeltaNet's heads of this size", func() []any {
			return []any{"key_dim", h.KeyDim, "value_dim", h.ValueDim}
		})
	}
	return d.checkFeature(opcheck.DeltaNetFeature)
}

func fitsChunks(h device.DeltaHeads) bool {
	return h.KeyDim == kernels.DeltaDim && h.ValueDim == kernels.DeltaDim
}

// DeltaNet implements device.Device. The recurrent kernel takes the spans of one row, and any that the chunked one cannot.
func (d *Device) DeltaNet(dst, x, states device.Tensor, n device.DeltaNet) {
	b, h := &d.batch, n.Heads
	must(h.KeyDim%device.DeltaDimStep == 0 && max(h.KeyDim, h.ValueDim) <= kernels.DeltaDim && aligned(4, dst, states, n.Conv, n.Gain), "DeltaNet")
	must(x.Type == device.F32 && x.Cols == h.InputCols() && aligned(4, x.ColRange(0, h.ConvCols())) && b.spanRows <= x.Rows, "DeltaNet")
	must(dst.Rows == x.Rows && dst.Cols == h.Count*h.ValueDim && states.Cols == h.Count*h.HeadState() && b.slotsNeeded <= states.Rows, "DeltaNet")
	must(n.Conv.Rows == kernels.ConvTaps && n.Conv.Cols == h.ConvCols() && n.Rate.Cols == h.Count && n.StepBias.Cols == h.Count && n.Gain.Cols == h.ValueDim, "DeltaNet")

	_, keyHeads := h.Keys()
	args := kernels.DeltaArgs{
		Dst: address(dst), DstStride: int64(dst.Stride), DstType: int32(dst.Type),
		X: address(x), XStride: int64(x.Stride), States: address(states), StateStride: int64(states.Stride),
		Conv: address(n.Conv), ConvStride: int64(n.Conv.Stride), Rates: address(n.Rate), StepBiases: address(n.StepBias),
		Gain: address(n.Gain), Eps: n.Eps, SigmoidGate: flag(n.SigmoidGate),
		KeyHeads: int32(keyHeads), Group: int32(h.Group), Skew: int32(h.First % h.Group), KeyDim: int32(h.KeyDim), ValueDim: int32(h.ValueDim),
		Spans: b.at.spans, LeastRows: 1, MostRows: math.MaxInt32,
	}
	if fitsChunks(h) && !d.options.Deterministic && mayUse(d, kernels.DeltaChunked) {
		d.deltaChunks(h.Count, args)
		args.MostRows = 1
	}
	launch(d, kernels.DeltaRecurrent, grid{x: h.Count, y: len(b.spans), threads: h.KeyDim / kernels.DeltaStrip * kernels.Warp}, args)
}

// deltaChunks takes the spans of several rows. They usually lie together, so it leaves out the others at both ends.
func (d *Device) deltaChunks(heads int, args kernels.DeltaArgs) {
	spans := d.batch.spans
	first := slices.IndexFunc(spans, func(s kernels.Span) bool { return s.Count > 1 })
	if first < 0 {
		return
	}
	for spans[len(spans)-1].Count <= 1 {
		spans = spans[:len(spans)-1]
	}
	args.Spans = args.Spans.Plus(first)
	args.LeastRows = 2
	launch(d, kernels.DeltaChunked, grid{heads, len(spans) - first, kernels.DeltaThreads, kernels.ChunkedSharedBytes}, args)
}
