package model

import (
	"lockstep/device"
	"lockstep/model/quant"
)

// latentAttention is multi-head latent attention. Each head's keys and values are a matrix times a latent that all
// heads share, so only that is cached. The keys' matrix is applied to the queries instead, and the values' to the results.
//
// Every rank makes and caches the latents, and computes whole heads.
type latentAttention struct {
	toLatents             []stacked
	queryNorm, latentNorm device.Norm
	query                 device.Weight
	absorb, expand        device.Weight // a matrix for each head: from a query to the cache's space, and from there to a value
	outWeight             device.Weight
	rotary                device.Rotary
	scoring               device.Scoring
	cache                 cachePlace
	*latentBuffers
}

type latentBuffers struct {
	Latent
	heads       device.Heads  // this rank's
	latents     device.Tensor // that of the queries, that of the keys and values, and the rotated part of the key
	queryLatent device.Tensor // after its norm
	queries     device.Tensor
	qkv         device.Tensor // the queries and the key, each with its rotated part first
	attended    device.Tensor
	project     *projection
	drawn       device.Tensor // the rows of the projection's input that draws name
}

// latentAttention builds the attention whose modules' names start with in.
func (b *builder) latentAttention(in string) block {
	a := &latentAttention{latentBuffers: once(b, b.Latent, b.latentBuffers)}
	// Transformers gives these norms an epsilon of 1e-6 whatever the config says. Other engines follow the config, as this does.
	norm := func(module string, size int) device.Norm {
		return device.Norm{Gain: b.gain(in+module+".weight", size, rmsNorm), Eps: b.NormEps}
	}
	parts := []linear{b.findLinear(in+"kv_a_proj_with_mqa", a.Rank+a.Rotated, b.Hidden, b.QKVBias)}
	queryModule, queryInputs, each := "q_proj", b.Hidden, a.Plain+a.Rotated
	if a.QueryRank > 0 {
		parts = append([]linear{b.findLinear(in+"q_a_proj", a.QueryRank, b.Hidden, b.QKVBias)}, parts...)
		a.queryNorm = norm("q_a_layernorm", a.QueryRank)
		queryModule, queryInputs = "q_b_proj", a.QueryRank
	}
	a.toLatents = b.loadStacked(parts...)
	a.latentNorm = norm("kv_a_layernorm", a.Rank)
	query := b.findLinear(in+queryModule, b.Heads*each, queryInputs, false)
	a.query = b.load(device.Identity, query.outputs(a.heads.First*each, (a.heads.First+a.heads.Count)*each))
	a.queryNorm.Reader = a.query
	b.loadHeadMatrices(a, in+"kv_b_proj")
	a.outWeight = b.load(device.Identity, a.project.shard(b.findLinear(in+"o_proj", b.Hidden, b.Heads*a.Value, b.OutBias)))

	a.rotary, a.scoring = b.rotary(b.RoPE, a.Rotated), device.Scoring{Scale: b.ScoreScale}
	a.cache = b.cachePlace(a.heads, KVShape{b.KVHeads, b.HeadDim}, 0, in+"k_proj", in+"k_proj")
	return a
}

func (b *builder) latentBuffers() *latentBuffers {
	l := b.Latent
	values := b.divide(b.Heads*l.Value, l.Value)
	h := device.Heads{First: values.lo / l.Value, Count: (values.hi - values.lo) / l.Value, Group: b.Heads, Dim: b.HeadDim, Latent: true}
	a := &latentBuffers{
		Latent: l, heads: h,
		latents:     b.buffer(device.F32, b.MaxRows, l.QueryRank+l.Rank+l.Rotated),
		queryLatent: b.buffer(b.input, b.MaxRows, l.QueryRank),
		queries:     b.buffer(b.input, b.MaxRows, h.Count*(l.Plain+l.Rotated)),
		qkv:         b.buffer(device.F32, b.MaxRows, h.QKVCols()),
		attended:    b.buffer(b.input, b.MaxRows, h.Count*h.Dim),
		project:     b.projection(values, b.MaxRows),
	}
	a.drawn = b.buffer(b.input, b.MaxDraws, a.project.input.Cols)
	return a
}

// loadHeadMatrices loads absorb and expand from the module that takes the latent to each head's key and then its value.
// They are dense even if that is quantised, since its scales do not suit a transpose.
func (b *builder) loadHeadMatrices(a *latentAttention, module string) {
	each, queryDim, dim := a.Plain+a.Value, a.Plain+a.Rotated, a.heads.Dim
	stored := b.findSpared(module, b.Heads*each, a.Rank, false)
	b.found.add(stored.matrix, -1)
	b.found.weights += b.Heads * dim * (queryDim + a.Value)
	if !b.loading() {
		b.held.weights += a.heads.Count * dim * (queryDim + a.Value)
		return
	}
	stored = stored.outputs(a.heads.First*each, (a.heads.First+a.heads.Count)*each)
	if b.ckpt.Assumed() {
		stored = linear{matrix: b.noise(linear{matrix: device.Matrix{Format: device.Format{Type: b.input}, Rows: stored.outputCount(), Cols: a.Rank}})}
	}
	prepared, err := quant.Prepare(stored.matrix)
	if err != nil {
		b.refuse(err)
		return
	}
	dtype := stored.matrix.Format.Type
	if stored.quantized() {
		dtype = b.input
	}

	var absorbs, expands [][]linear
	numbers := make([]float32, each*a.Rank)
	for h := range a.heads.Count {
		prepared.RowRange(h*each, (h+1)*each).Dequantize(numbers)
		absorb, expand := make([]float32, dim*queryDim), make([]float32, a.Value*dim)
		for i := range a.Rotated {
			absorb[i*queryDim+a.Plain+i] = 1
		}
		for i, v := range numbers[:a.Plain*a.Rank] {
			absorb[(a.Rotated+i%a.Rank)*queryDim+i/a.Rank] = v
		}
		for row := range a.Value {
			copy(expand[row*dim+a.Rotated:], numbers[(a.Plain+row)*a.Rank:][:a.Rank])
		}
		absorbs, expands = append(absorbs, []linear{linearOf(absorb, dtype, queryDim)}), append(expands, []linear{linearOf(expand, dtype, dim)})
	}
	b.release(stored)
	a.absorb, a.expand = b.loadExperts(device.Identity, device.RouterSpec{}, absorbs), b.loadExperts(device.Identity, device.RouterSpec{}, expands)
}

// linearOf is the layer whose matrix has these numbers, in rows of that many inputs.
func linearOf(numbers []float32, t device.DType, inputs int) linear {
	shape := device.Dense(t, len(numbers)/inputs, inputs)
	data := make([]byte, shape.Bytes())
	device.Narrow(data, numbers, t)
	return linear{matrix: device.DenseMatrix(device.HostTensor(shape, data))}
}

func (a *latentAttention) reader() device.Weight { return a.toLatents[0].weight }

func (a *latentAttention) forward(p *pass, x device.Tensor) device.Tensor {
	latents, qkv, queries := a.latents.RowRange(0, x.Rows), a.qkv.RowRange(0, x.Rows), a.queries.RowRange(0, x.Rows)
	p.multiplyStacked(latents, x, a.toLatents)
	if a.QueryRank > 0 {
		x = a.queryLatent.RowRange(0, x.Rows)
		p.d.AddNorm(x, latents.ColRange(0, a.QueryRank), device.Tensor{}, a.queryNorm)
	}
	p.d.MatMul(queries, x, a.query)
	keyAt, rotatedAt := qkv.Cols-a.heads.Dim, a.QueryRank+a.Rank
	p.d.MatMulHeads(qkv.ColRange(0, keyAt), queries, a.absorb)
	p.d.Elementwise(qkv.ColRange(keyAt, keyAt+a.Rotated), latents.ColRange(rotatedAt, latents.Cols), device.Tensor{}, device.Scaled, 1)
	p.d.AddNorm(qkv.ColRange(keyAt+a.Rotated, qkv.Cols), latents.ColRange(a.QueryRank, rotatedAt), device.Tensor{}, a.latentNorm)

	cache := p.caches[a.cache.group]
	p.d.RoPE(qkv, cache, a.cache.layer, device.HeadNorm{}, a.rotary)
	if p.finished() {
		return device.Tensor{}
	}
	attended := a.attended.RowRange(0, x.Rows)
	p.d.Attention(attended, qkv, cache, a.cache.layer, a.scoring)
	p.d.MatMulHeads(a.project.mine(x.Rows), attended, a.expand)
	return a.project.apply(p.dropUndrawn(a.project.collect(x.Rows), a.drawn), a.outWeight)
}
