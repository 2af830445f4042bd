package model

import (
	"cmp"

	"lockstep/device"
)

// attentionSpec is what a family says about the attention of one layer. The Config has its query heads and biases.
type attentionSpec struct {
	q, k, v, out string // the modules
	qkv          string // one module in place of the first three
	gated        bool   // q has a query and then a gate for each head, whose sigmoid multiplies the head's result
	keysAsValues bool   // k gives the values too, before any norm and rotation

	kv KVShape // zero stands for the Config's KVHeads and HeadDim
	// kvFrom, unless it is empty, is what the names of an earlier layer's modules start with.
	// This layer then has only queries, and attends to that one's keys and values.
	kvFrom string

	headNorm     normKind // of each query and key, before the rotation
	qNorm, kNorm string   // its modules
	acrossHeads  bool     // that norm is of all queries together, and of all keys
	valueNorm    bool     // each value has an RMS norm without a gain; this needs a headNorm of each head

	rope    RoPE    // zero if nothing is rotated
	window  int     // as in Config.Windows
	scale   float32 // of the scores; 0 stands for 1/sqrt(head size)
	softCap float32 // of the scores; 0 is none
	sinks   string  // the tensor with a sink's score for each head, or empty
	indexer string  // what the names of its modules start with, if the Config has an Index

	// bias, unless it is nil, gives device.Scoring.Bias for this rank's heads.
	bias func(*builder, device.Heads) device.Tensor
}

// attention is grouped-query attention. Each rank computes whole query heads, and the KV heads that they read.
type attention struct {
	weights      []stacked     // fill products from column first on; one, unless their formats differ
	first        int           // 0, unless joint gives the queries and keys
	joint        *queryKeyNorm // nil unless the norm is across heads
	outWeight    device.Weight
	headNorm     device.HeadNorm
	rotary       device.Rotary
	scoring      device.Scoring
	cache        cachePlace
	indexer      *indexer // nil unless attention is sparse
	sharesKV     bool
	drawnQueries device.Tensor // and any gates, if it shares keys and values
	*attentionBuffers
}

// attentionShape is what attention blocks must agree in to share buffers.
type attentionShape struct {
	kv    KVShape
	gated bool
}

type attentionBuffers struct {
	heads    device.Heads  // this rank's
	products device.Tensor // queries, keys, values, and any gates
	ungated  device.Tensor // the heads' results, if they have gates
	project  *projection
	drawn    device.Tensor // the rows of the projection's input that draws name
}

// attention builds the attention whose modules' names start with in.
func (b *builder) attention(in string, spec attentionSpec) block {
	spec.kv = cmp.Or(spec.kv, KVShape{b.KVHeads, b.HeadDim})
	shape := attentionShape{spec.kv, spec.gated}
	a := &attention{
		attentionBuffers: once(b, shape, func() *attentionBuffers { return b.attentionBuffers(shape) }),
		sharesKV:         spec.kvFrom != "",
	}
	b.loadQKV(a, in, spec)
	out := b.findLinear(in+spec.out, b.Hidden, b.Heads*spec.kv.Dim, b.OutBias)
	a.outWeight = b.load(device.Identity, a.project.shard(out))

	if spec.headNorm != noNorm && !spec.acrossHeads {
		a.headNorm = device.HeadNorm{Query: b.gain(in+spec.qNorm+".weight", spec.kv.Dim, spec.headNorm), Eps: b.NormEps, Values: spec.valueNorm}
		if !a.sharesKV {
			a.headNorm.Key = b.gain(in+spec.kNorm+".weight", spec.kv.Dim, spec.headNorm)
		}
	}
	a.rotary = b.rotary(spec.rope, spec.kv.Dim)
	a.scoring = device.Scoring{Scale: spec.scale, SoftCap: spec.softCap, Window: spec.window}
	if spec.sinks != "" {
		if sinks := b.readVector(in+spec.sinks, b.Heads); b.loading() {
			a.scoring.Sinks = b.loadFloats(1, sinks[a.heads.First:][:a.heads.Count])
		}
	}
	if spec.bias != nil {
		a.scoring.Bias = spec.bias(b, a.heads)
	}
	if b.Index != (Index{}) {
		a.indexer = b.indexer(in+spec.indexer, a.rotary)
	}

	type placeOf string
	a.cache = once(b, placeOf(cmp.Or(spec.kvFrom, in)), func() cachePlace {
		return b.cachePlace(a.heads, spec.kv, spec.window, in+cmp.Or(spec.qkv, spec.k), in+cmp.Or(spec.qkv, spec.v))
	})
	if a.sharesKV {
		type key struct{ attentionShape }
		a.drawnQueries = once(b, key{shape}, func() device.Tensor {
			return b.buffer(b.sums, b.MaxDraws, a.heads.Count*a.heads.Dim+a.ungated.Cols)
		})
		b.ignore(in+spec.k+".", in+spec.v+".", in+spec.kNorm+".") // which checkpoints store all the same
	}
	return a
}

// loadQKV loads the weights that make this rank's queries, keys, values and gates.
func (b *builder) loadQKV(a *attention, in string, spec attentionSpec) {
	q, k, v := b.findQKV(in, spec)
	dim := a.heads.Dim
	firstKV, kvHeads := a.heads.KV()
	kvLo, kvHi := firstKV*dim, (firstKV+kvHeads)*dim

	var parts, gates []linear
	switch {
	case spec.acrossHeads:
		a.joint = b.queryKeyNorm(in, spec, q, k)
		a.first = (a.heads.Count + kvHeads) * dim
		a.weights = b.loadStacked(v.outputs(kvLo, kvHi))
		return
	case spec.gated:
		for h := a.heads.First; h < a.heads.First+a.heads.Count; h++ {
			parts = append(parts, q.outputs(2*h*dim, (2*h+1)*dim))
			gates = append(gates, q.outputs((2*h+1)*dim, (2*h+2)*dim))
		}
	default:
		parts = append(parts, q.outputs(a.project.in.lo, a.project.in.hi))
	}
	if !a.sharesKV {
		parts = append(parts, k.outputs(kvLo, kvHi), v.outputs(kvLo, kvHi))
	}
	a.weights = b.loadStacked(append(parts, gates...)...)
}

func (b *builder) findQKV(in string, spec attentionSpec) (q, k, v linear) {
	qWidth, kvWidth := b.Heads*spec.kv.Dim, spec.kv.Heads*spec.kv.Dim
	if spec.gated {
		qWidth *= 2
	}
	if spec.qkv != "" {
		all := b.findLinear(in+spec.qkv, qWidth+2*kvWidth, b.Hidden, b.QKVBias)
		return all.outputs(0, qWidth), all.outputs(qWidth, qWidth+kvWidth), all.outputs(qWidth+kvWidth, qWidth+2*kvWidth)
	}
	q = b.findLinear(in+spec.q, qWidth, b.Hidden, b.QKVBias)
	if spec.kvFrom == "" {
		k = b.findLinear(in+spec.k, kvWidth, b.Hidden, b.QKVBias)
		if spec.keysAsValues {
			spec.v = spec.k
		}
		v = b.findLinear(in+spec.v, kvWidth, b.Hidden, b.QKVBias)
	}
	return q, k, v
}

func (b *builder) attentionBuffers(s attentionShape) *attentionBuffers {
	dim := s.kv.Dim
	queries := b.divide(b.Heads*dim, dim)
	a := &attentionBuffers{
		heads: device.Heads{First: queries.lo / dim, Count: (queries.hi - queries.lo) / dim, Group: b.Heads / s.kv.Heads, Dim: dim},
	}
	if s.gated {
		a.ungated = b.buffer(device.F32, b.MaxRows, queries.hi-queries.lo)
	}
	a.products = b.buffer(b.sums, b.MaxRows, a.heads.QKVCols()+a.ungated.Cols)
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
		freqs := r.invFreq(r.width(dim))
		for i, factor := range b.LongRoPE.factors(b.Context) {
			freqs[i] /= factor
		}
		table, b.err = b.d.NewRotary(device.RotarySpec{InvFreq: freqs, Scale: float32(r.Scale), Interleaved: r.Interleaved})
		return table
	})
}

func (a *attention) reader() device.Weight {
	if len(a.weights) > 1 {
		return nil
	}
	return a.weights[0].weight
}

func (a *attention) forward(p *pass, x device.Tensor) device.Tensor {
	products := a.products.RowRange(0, p.rows)
	qkv := products.ColRange(0, a.heads.QKVCols())
	if a.sharesKV {
		qkv = products.ColRange(0, a.heads.Count*a.heads.Dim)
	}
	if x.Rows == p.rows {
		p.multiplyStacked(products.ColRange(a.first, products.Cols), x, a.weights)
	} else {
		// Only the drawn rows are left, in a layer that shares keys and values. The other rows keep
		// stale queries, whose results are dropped. Every product by a weight is spared them.
		drawn := a.drawnQueries.RowRange(0, x.Rows)
		p.multiplyStacked(drawn, x, a.weights)
		p.d.Spread(products.ColRange(0, drawn.Cols), drawn)
	}
	if a.joint != nil {
		a.joint.forward(p, qkv, x, a.heads)
	}
	cache := p.caches[a.cache.group]
	p.d.RoPE(qkv, cache, a.cache.layer, a.headNorm, a.rotary)
	scoring := a.scoring
	if a.indexer != nil {
		scoring.Chosen = a.indexer.forward(p, x, a.cache)
	}
	if p.finished() {
		return device.Tensor{}
	}

	if gates := products.ColRange(qkv.Cols, qkv.Cols+a.ungated.Cols); gates.Cols > 0 {
		ungated := a.ungated.RowRange(0, p.rows)
		p.d.Attention(ungated, qkv, cache, a.cache.layer, scoring)
		p.d.Elementwise(a.project.mine(p.rows), ungated, gates, device.SigmoidGate, 0)
	} else {
		p.d.Attention(a.project.mine(p.rows), qkv, cache, a.cache.layer, scoring)
	}
	attended := a.project.collect(p.rows)
	if x.Rows < p.rows {
		p.d.Select(a.drawn, attended)
		attended = a.drawn.RowRange(0, x.Rows)
	}
	return a.project.apply(p.dropUndrawn(attended, a.drawn), a.outWeight)
}

// multiplyStacked sets the columns of dst that each weight gives.
func (p *pass) multiplyStacked(dst, x device.Tensor, weights []stacked) {
	for _, s := range weights {
		p.d.MatMul(dst.ColRange(s.lo, s.hi), x, s.weight)
	}
}
