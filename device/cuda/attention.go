//go:build cuda

package cuda

import (
	"cmp"
	"math"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/internal/intmath"
)

// noWindow is longer than any sequence, and leaves the kernels' arithmetic room in 32 bits.
const noWindow = 1 << 30

func (d *Device) tensorCoreAttention(spec device.CacheSpec) (attentionPair, bool) {
	k, exists := d.fastAttention(spec)
	return k, exists && mayUse(d, k.prefill) && mayUse(d, k.decode)
}

// Attention implements device.Device. The plain kernel takes what the tensor-core
// ones cannot: other head sizes, and a device in float32.
func (d *Device) Attention(dst, qkv device.Tensor, kv device.Cache, layer int, s device.Scoring) {
	c := kv.(*cache)
	heads := c.spec.Heads
	must(d.fits(qkv, c) && dst.Rows == qkv.Rows && dst.Cols == heads.Count*heads.Dim, "Attention")
	must(s.Scale >= 0 && (s.Sinks.Mem == nil || s.Sinks.Type == device.F32 && s.Sinks.Cols == heads.Count), "Attention")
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
		QKV: address(qkv), QKVStride: int64(qkv.Stride),
		Cache: c.layer(layer), CacheType: int32(c.data.Type),
		Rows: d.batch.at.rows, PageTable: d.batch.tables[c.spec.Group].at,
		KVHeads: int32(c.kvHeads), Group: int32(heads.Group), Skew: int32(heads.First % heads.Group), Dim: int32(heads.Dim),
		Scale: float32(scale * float64(stored.Key)), SoftCap: math.Log2E * s.SoftCap, Sinks: address(s.Sinks),
		Window: int32(min(cmp.Or(s.Window, noWindow), noWindow)), ValueScale: stored.Value,
		Latent: flag(heads.Latent), Chosen: address(s.Chosen), ChosenStride: int64(s.Chosen.Stride),
	}
	k, ok := d.tensorCoreAttention(c.spec)
	if ok && aligned(2, dst, qkv) {
		d.prefill(k.prefill, c, &args, &d.batch.causal, false)
		d.prefill(k.prefill, c, &args, &d.batch.bidirectional, true)
		d.decode(k.decode, c, &args)
		return
	}
	if _, exists := d.fastAttention(c.spec); !exists || ok {
		d.warnOfPlain("this model's attention", func() []any {
			return []any{"head_dim", heads.Dim, "cache", c.data.Type, "latent", heads.Latent, "sparse", c.spec.IndexDim > 0}
		})
	}
	plain := kernels.AttendPlain
	if c.spec.FP8 {
		plain = kernels.AttendPlainFP8
	}
	launch(d, plain, grid{qkv.Rows, heads.Count, kernels.PlainKeys, 2 * heads.Dim * 4}, args)
}

// prefill does the part of a that lies in these tiles.
func (d *Device) prefill(k kernels.Kernel[kernels.PrefillArgs], c *cache, a *kernels.AttendPlainArgs, t *tileList, bidirectional bool) {
	launch(d, k, c.kind().prefillGrid(c.spec.Heads.Count, len(t.tiles)), kernels.PrefillArgs{
		Dst: a.Dst, DstStride: a.DstStride, DstType: a.DstType,
		QKV: a.QKV, QKVStride: a.QKVStride,
		Cache: a.Cache, Tiles: t.at, PageTable: a.PageTable,
		KVHeads: a.KVHeads, Group: a.Group, Skew: a.Skew,
		Scale: a.Scale, SoftCap: a.SoftCap, Sinks: a.Sinks, Window: a.Window, Chosen: a.Chosen, ChosenStride: a.ChosenStride,
		Bidirectional: flag(bidirectional), ValueScale: a.ValueScale,
	})
}

// decode does the part of a that lies in spans of one row.
func (d *Device) decode(k kernels.Kernel[kernels.DecodeArgs], c *cache, a *kernels.AttendPlainArgs) {
	b, heads := &d.batch, c.spec.Heads
	launch(d, k, c.kind().decodeGrid(c.blocksPerPiece(), len(b.pieces)), kernels.DecodeArgs{
		Dst: a.Dst, DstStride: a.DstStride, DstType: a.DstType,
		QKV: a.QKV, QKVStride: a.QKVStride,
		Cache: a.Cache, Pieces: b.at.pieces, PageTable: a.PageTable,
		KVHeads: a.KVHeads, Group: a.Group, Skew: a.Skew,
		Scale: a.Scale, SoftCap: a.SoftCap, Sinks: a.Sinks, Window: a.Window, Chosen: a.Chosen, ChosenStride: a.ChosenStride,
		ValueScale: a.ValueScale, Heads: int32(heads.Count), Partials: address(c.partials),
	})
	launch(d, kernels.AttendMerge, grid{x: heads.Count, y: len(b.merges), threads: intmath.RoundUp(heads.Dim, kernels.Warp)}, kernels.AttendMergeArgs{
		Dst: a.Dst, DstStride: a.DstStride, DstType: a.DstType,
		Partials: address(c.partials), Merges: b.at.merges, Dim: a.Dim,
	})
}
