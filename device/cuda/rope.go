//go:build cuda

package cuda

import (
	"cmp"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/internal/intmath"
)

type ropeKind struct {
	qkv device.DType
	fp8 bool // the cache
}

var ropeKernels = map[ropeKind]kernels.Kernel[kernels.RoPEArgs]{
	{device.F32, false}: kernels.RoPE, {device.F32, true}: kernels.RoPEFP8,
	{device.BF16, false}: kernels.RoPEBFloat16, {device.BF16, true}: kernels.RoPEFP8BFloat16,
}

// rotary keeps only the frequencies. The kernel works out the sines and cosines.
type rotary struct {
	spec    device.RotarySpec
	invFreq device.Tensor
}

func (r *rotary) Spec() device.RotarySpec { return r.spec }

// NewRotary implements device.Device.
func (d *Device) NewRotary(spec device.RotarySpec) (device.Rotary, error) {
	must(len(spec.InvFreq) > 0, "NewRotary")
	invFreq, err := d.floats(spec.InvFreq)
	if err != nil {
		return nil, err
	}
	return &rotary{spec, invFreq}, nil
}

// RoPE implements device.Device.
func (d *Device) RoPE(qkv device.Tensor, kv device.Cache, layer int, n device.HeadNorm, rotation device.Rotary) {
	c := kv.(*cache)
	heads := c.spec.Heads
	var r rotary // rotates nothing
	if rotation != nil {
		r = *rotation.(*rotary)
	}
	must(d.fits(qkv, c) && r.spec.Width() <= heads.Dim, "RoPE")
	kvHeads := (qkv.Cols/heads.Dim - heads.Count) / heads.Vectors() // the cache's, or none
	unnormed := n.Query.Mem == nil && n.Key.Mem == nil && !n.Values
	must(unnormed || n.Query.Cols == heads.Dim && (n.Key.Cols == heads.Dim || kvHeads == 0), "RoPE")

	warps := intmath.CeilDiv(qkv.Cols/heads.Dim, kernels.RopeHeads)
	kernel, scale := ropeKernels[ropeKind{qkv.Type, c.spec.FP8}], c.spec.Scale(layer)
	a := kernels.RoPEArgs{
		QKVStride: int64(qkv.Stride),
		Cache:     c.layer(layer), CacheType: int32(c.data.Type),
		InvFreq: address(r.invFreq), RotaryPairs: int32(len(r.spec.InvFreq)),
		Interleaved: flag(r.spec.Interleaved), RotaryScale: cmp.Or(r.spec.Scale, 1),
		QueryGain: address(n.Query), KeyGain: address(n.Key), Eps: n.Eps, NormValues: flag(n.Values),
		PageTable: d.batch.tables[c.spec.Group].at,
		Heads:     int32(heads.Count), KVHeads: int32(kvHeads), Dim: int32(heads.Dim), Latent: flag(heads.Latent),
		KeyScale: scale.Key, ValueScale: scale.Value,
	}
	d.byHalves([]device.Tensor{qkv}, func(h half) {
		rows := h.of(qkv)
		a.QKV, a.Rows = address(rows), d.batch.at.rows.Plus(h.lo)
		launch(d, kernel, across(rows.Rows, warps*kernels.Warp), a)
	})
}
