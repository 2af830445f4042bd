//go:build cuda

package cuda

import (
	"cmp"
	"math"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/cuda/tuning"
	"lockstep/device/internal/intmath"
)

// noWindow is longer than any sequence, and leaves the kernels' arithmetic room in 32 bits.
const noWindow = 1 << 30

func (d *Device) tensorCoreAttention(spec device.CacheSpec) (attentionPair, bool) {
	k, exists := d.fastAttention(spec)
	return k, exists && mayUse(d, k.prefill) && mayUse(d, k.decode)
}

func hasBiasedPrefill(c *cache) bool {
	_, exists := biasedPrefillKernels[c.kind()]
	return exists && !c.spec.Heads.Latent && c.spec.IndexDim == 0
}

// biasedPrefill finds the tensor-core kernel for the staged batch with a bias. The decode kernels
// have no bias, and they take the spans of one row unless the device is deterministic.
func (d *Device) biasedPrefill(c *cache) (kernels.Kernel[kernels.PrefillArgs], bool) {
	k := biasedPrefillKernels[c.kind()]
	return k, hasBiasedPrefill(c) && mayUse(d, k) && (d.options.Deterministic || len(d.batch.uncut) == 0)
}

// Attention implements device.Device. The plain kernel takes what the tensor-core
// ones cannot: other head sizes, some biases, and a device in float32.
func (d *Device) Attention(dst, qkv device.Tensor, kv device.Cache, layer int, s device.Scoring) {
	c := kv.(*cache)
	heads := c.spec.Heads
	must(d.fits(qkv, c) && dst.Rows == qkv.Rows && dst.Cols == heads.Count*heads.Dim, "Attention")
	must(s.Scale >= 0 && (s.Sinks.Mem == nil || s.Sinks.Type == device.F32 && s.Sinks.Cols == heads.Count), "Attention")
	biased := s.Bias.Mem != nil
	must(!biased || s.Bias.Type == device.F32 && s.Bias.Rows == heads.Count && s.Bias.Cols%2 == 1, "Attention")
	// A wider window than the cache's would reach pages that have been given back.
	must(c.spec.Window == 0 || s.Window >= 1 && s.Window <= c.spec.Window, "Attention")
	must(s.Chosen.Mem == nil || c.spec.IndexDim > 0 && s.Window == 0 && d.fitsChoices(s.Chosen, qkv.Rows), "Attention")

	scale := math.Log2E / math.Sqrt(float64(heads.Dim))
	if s.Scale != 0 {
		scale = math.Log2E * float64(s.Scale)
	}
	stored := c.spec.Scale(layer)
	args := kernels.AttendPlainArgs{
		Dst: address(dst), DstStride: int64(dst.Stride), DstType: int32(dst.Type),
		QKV: address(qkv), QKVStride: int64(qkv.Stride), QKVType: int32(qkv.Type),
		Cache: c.layer(layer), CacheType: int32(c.data.Type),
		Rows: d.batch.at.rows, PageTable: d.batch.tables[c.spec.Group].at,
		KVHeads: int32(c.kvHeads), Group: int32(heads.Group), Skew: int32(heads.First % heads.Group), Dim: int32(heads.Dim),
		Scale: float32(scale * float64(stored.Key)), SoftCap: math.Log2E * s.SoftCap, Sinks: address(s.Sinks),
		Window: int32(min(cmp.Or(s.Window, noWindow), noWindow)), ValueScale: stored.Value,
		Latent: flag(heads.Latent), Chosen: address(s.Chosen), ChosenStride: int64(s.Chosen.Stride),
		Bias: address(s.Bias), BiasStride: int64(s.Bias.Stride), BiasReach: int32(s.Bias.Cols / 2),
	}
	k, ok := d.tensorCoreAttention(c.spec)
	if biased {
		k.prefill, ok = d.biasedPrefill(c)
	}
	if ok && aligned(2, dst, qkv) {
		d.byHalves([]device.Tensor{dst, qkv}, func(h half) {
			if h.hi == 0 {
				d.attend(k, c, &args)
			} else {
				d.onMainLane(func() { d.decode(k.decode, c, &args, &d.batch.halves[min(h.lo, 1)]) })
			}
		})
		return
	}
	if _, exists := d.fastAttention(c.spec); !exists || ok || biased && !hasBiasedPrefill(c) {
		d.warnOfPlain("this model's attention", func() []any {
			return []any{"head_dim", heads.Dim, "cache", c.data.Type, "latent", heads.Latent, "sparse", c.spec.IndexDim > 0, "position_bias", biased}
		})
	}
	plain := kernels.AttendPlain
	if c.spec.FP8 {
		plain = kernels.AttendPlainFP8
	}
	launch(d, plain, grid{qkv.Rows, heads.Count, kernels.PlainKeys, 2 * heads.Dim * 4}, args)
}

// attend does all of a on tensor cores.
func (d *Device) attend(k attentionPair, c *cache, a *kernels.AttendPlainArgs) {
	b := &d.batch
	d.prefill(k.prefill, c, a, kernels.Causal)
	d.prefill(k.prefill, c, a, kernels.Bidirectional)
	switch {
	case d.options.Deterministic:
		d.prefill(k.prefill, c, a, kernels.Grouped)
	case b.shares() && c.spec.Group == 0 && a.Window == noWindow && a.Chosen == 0:
		d.candidateOps++
		d.prefill(k.prefill, c, a, kernels.Shared)
		d.decode(k.decode, c, a, &b.unshared)
	default:
		d.decode(k.decode, c, a, &b.whole)
	}
}

// prefill does the part of a that lies in the tiles of a role.
func (d *Device) prefill(k kernels.Kernel[kernels.PrefillArgs], c *cache, a *kernels.AttendPlainArgs, role int) {
	t, kind, heads := &d.batch.tiles[role], c.kind(), c.spec.Heads.Count
	if len(t.list) == 0 {
		return
	}
	g := kind.prefillGrid(heads, len(t.list))
	if role == kernels.Grouped {
		g.x = c.blocksPerRow(kind.prefillQueries())
	} else if onHopper, exists := wgmmaPrefillKernels[kind]; exists && wgmmaTakes(role, a) && d.choosesWgmmaPrefill(c, t.list[0]) {
		d.candidateOps++
		k, g = onHopper, grid{heads, len(t.list), kernels.WgmmaThreads, kernels.WgmmaAttentionBytes}
	}
	launch(d, k, g, kernels.PrefillArgs{
		Dst: a.Dst, DstStride: a.DstStride, DstType: a.DstType,
		QKV: a.QKV, QKVStride: a.QKVStride, QKVType: a.QKVType,
		Cache: a.Cache, Tiles: t.at, PageTable: a.PageTable,
		KVHeads: a.KVHeads, Group: a.Group, Skew: a.Skew,
		Scale: a.Scale, SoftCap: a.SoftCap, Sinks: a.Sinks, Window: a.Window, Chosen: a.Chosen, ChosenStride: a.ChosenStride,
		Role: int32(role), ValueScale: a.ValueScale, Heads: int32(heads), Sharers: d.batch.sharers.at, Partials: address(c.partials),
		Bias: a.Bias, BiasStride: a.BiasStride, BiasReach: a.BiasReach,
	})
}

// wgmmaTakes reports whether the wgmma kernel has the mask of a role. It lacks a window that reaches ahead.
func wgmmaTakes(role int, a *kernels.AttendPlainArgs) bool {
	return role == kernels.Causal || role == kernels.Bidirectional && a.Window == noWindow
}

func (d *Device) choosesWgmmaPrefill(c *cache, longest kernels.Tile) bool {
	return d.hasWgmma() && !d.options.Deterministic && d.choose(prefillShape(c.data.Type, int(longest.SpanEnd))).Candidate == tuning.WgmmaAttention
}

func prefillShape(stored device.DType, positions int) tuning.Shape {
	return tuning.Shape{Op: tuning.Prefill, Size: positions, Format: device.Format{Type: stored}}
}

// decode does the part of a that lies in some pieces of spans of one row.
func (d *Device) decode(k kernels.Kernel[kernels.DecodeArgs], c *cache, a *kernels.AttendPlainArgs, cut *cutRows) {
	heads := c.spec.Heads
	launch(d, k, c.kind().decodeGrid(c.blocksPerRow(kernels.Queries), len(cut.pieces.list)), kernels.DecodeArgs{
		Dst: a.Dst, DstStride: a.DstStride, DstType: a.DstType,
		QKV: a.QKV, QKVStride: a.QKVStride, QKVType: a.QKVType,
		Cache: a.Cache, Pieces: cut.pieces.at, PageTable: a.PageTable,
		KVHeads: a.KVHeads, Group: a.Group, Skew: a.Skew,
		Scale: a.Scale, SoftCap: a.SoftCap, Sinks: a.Sinks, Window: a.Window, Chosen: a.Chosen, ChosenStride: a.ChosenStride,
		ValueScale: a.ValueScale, Heads: int32(heads.Count), Partials: address(c.partials),
	})
	launch(d, kernels.AttendMerge, grid{x: heads.Count, y: len(cut.merges.list), threads: intmath.RoundUp(heads.Dim, kernels.Warp)}, kernels.AttendMergeArgs{
		Dst: a.Dst, DstStride: a.DstStride, DstType: a.DstType,
		Partials: address(c.partials), Merges: cut.merges.at, Dim: a.Dim,
	})
}
