package model

import (
	"cmp"

	"lockstep/device"
)

// attentionSpec is what a family says about the attention of one layer. The Config has its sizes and biases.
type attentionSpec struct {
	q, k, v, out string // the modules
	qkv          string // one module in place of the first three

	headNorm     normKind // of each query and key, before the rotation
	qNorm, kNorm string   // its modules

	rope   RoPE    // zero if nothing is rotated
	window int     // how many positions a token sees; 0 is all
	scale  float32 // of the scores; 0 stands for 1/sqrt(head size)
}

// attention is grouped-query attention. Each rank computes whole query heads, and the KV heads that they read.
type attention struct {
	qkvWeights []stacked // one, unless their formats differ
	outWeight  device.Weight
	headNorm   device.HeadNorm
	rotary     device.Rotary
	scoring    device.Scoring
	cache      cachePlace
	*attentionBuffers
}

// attentionShape is what attention blocks must agree in to share buffers.
type attentionShape struct{ heads, kvHeads, dim int }

type attentionBuffers struct {
	heads   device.Heads // this rank's
	qkv     device.Tensor
	project *projection
	drawn   device.Tensor // the rows of the projection's input that draws name
}

// attention builds the attention whose modules' names start with in.
func (b *builder) attention(in string, spec attentionSpec) block {
	shape := attentionShape{b.Heads, b.KVHeads, b.HeadDim}
	a := &attention{attentionBuffers: once(b, shape, func() *attentionBuffers { return b.attentionBuffers(shape) })}

	q, k, v := b.findQKV(in, spec, shape)
	out := b.findLinear(in+spec.out, b.Hidden, shape.heads*shape.dim, b.OutBias)
	firstKV, kvHeads := a.heads.KV()
	kvLo, kvHi := firstKV*shape.dim, (firstKV+kvHeads)*shape.dim
	a.qkvWeights = b.loadStacked(q.outputs(a.project.in.lo, a.project.in.hi), k.outputs(kvLo, kvHi), v.outputs(kvLo, kvHi))
	a.outWeight = b.load(device.Identity, a.project.shard(out))

	if spec.headNorm != noNorm {
		a.headNorm = device.HeadNorm{
			Query: b.gain(in+spec.qNorm+".weight", shape.dim, spec.headNorm),
			Key:   b.gain(in+spec.kNorm+".weight", shape.dim, spec.headNorm),
			Eps:   b.NormEps,
		}
	}
	a.rotary = b.rotary(spec.rope, shape.dim)
	a.scoring = device.Scoring{Scale: spec.scale, Window: spec.window}
	a.cache = b.cachePlace(a.heads, spec.window, in+cmp.Or(spec.qkv, spec.k), in+cmp.Or(spec.qkv, spec.v))
	return a
}

func (b *builder) findQKV(in string, spec attentionSpec, s attentionShape) (q, k, v linear) {
	qWidth, kvWidth := s.heads*s.dim, s.kvHeads*s.dim
	if spec.qkv != "" {
		all := b.findLinear(in+spec.qkv, qWidth+2*kvWidth, b.Hidden, b.QKVBias)
		return all.outputs(0, qWidth), all.outputs(qWidth, qWidth+kvWidth), all.outputs(qWidth+kvWidth, qWidth+2*kvWidth)
	}
	q = b.findLinear(in+spec.q, qWidth, b.Hidden, b.QKVBias)
	k = b.findLinear(in+spec.k, kvWidth, b.Hidden, b.QKVBias)
	v = b.findLinear(in+spec.v, kvWidth, b.Hidden, b.QKVBias)
	return q, k, v
}

func (b *builder) attentionBuffers(s attentionShape) *attentionBuffers {
	queries := b.divide(s.heads*s.dim, s.dim)
	a := &attentionBuffers{
		heads: device.Heads{First: queries.lo / s.dim, Count: (queries.hi - queries.lo) / s.dim, Group: s.heads / s.kvHeads, Dim: s.dim},
	}
	a.qkv = b.buffer(device.F32, b.MaxRows, a.heads.QKVCols())
	a.project = b.projection(queries, b.MaxRows)
	a.drawn = b.buffer(b.input, b.MaxDraws, a.project.input.Cols)
	return a
}

// rotary makes the table for a RoPE over dim dimensions, once for all layers. The zero RoPE has none.
func (b *builder) rotary(r RoPE, dim int) device.Rotary {
	if r == (RoPE{}) || !b.loading() {
		return nil
	}
	type key struct {
		RoPE
		dim int
	}
	return once(b, key{r, dim}, func() (table device.Rotary) {
		table, b.err = b.d.NewRotary(device.RotarySpec{InvFreq: r.invFreq(dim), Scale: float32(r.Scale)})
		return table
	})
}

func (a *attention) reader() device.Weight {
	if len(a.qkvWeights) > 1 {
		return nil
	}
	return a.qkvWeights[0].weight
}

func (a *attention) forward(p *pass, x device.Tensor) device.Tensor {
	qkv := a.qkv.RowRange(0, x.Rows)
	cache := p.caches[a.cache.group]
	for _, s := range a.qkvWeights {
		p.d.MatMul(qkv.ColRange(s.lo, s.hi), x, s.weight)
	}
	p.d.RoPE(qkv, cache, a.cache.layer, a.headNorm, a.rotary)
	if p.finished() {
		return device.Tensor{}
	}
	p.d.Attention(a.project.mine(x.Rows), qkv, cache, a.cache.layer, a.scoring)
	attended := p.dropUndrawn(a.project.collect(x.Rows), a.drawn)
	return a.project.apply(attended, a.outWeight)
}
