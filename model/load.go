package model

import (
	"slices"

	"lockstep/collective"
	"lockstep/device"
)

// Options sizes a model's buffers and chooses its sharding.
type Options struct {
	MaxRows, MaxDraws int // in a batch
	LogitRows         int // the most rows whose logits exist at once
	Split             Split
}

// loader keeps the first error, after which its methods do nothing.
type loader struct {
	*Stored
	Options
	d device.Device
	g collective.Group

	input   device.DType // of every matrix product
	loaded  int          // bytes on the device
	scratch []byte       // for transposed matrices
	err     error
}

func newLoader(s *Stored, d device.Device, g collective.Group, o Options) *loader {
	return &loader{Stored: s, Options: o, d: d, g: g, input: d.InputType(s.dtype), err: s.CheckRanks(g.Size())}
}

// trunk loads all but the embedding, which a head may share.
func (l *loader) trunk() trunk {
	dim := l.HeadDim
	heads := divide(l.Heads*dim, dim, l.g)
	m := trunk{d: l.d, g: l.g, vocab: divideOutputs(l.Vocab, l.g), spec: device.CacheSpec{
		Layers: l.Layers, Input: l.input,
		Heads: device.Heads{First: heads.lo / dim, Count: (heads.hi - heads.lo) / dim, Group: l.Heads / l.KVHeads, Dim: dim},
	}}
	m.bidirectional = l.Bidirectional
	if invFreq := l.RoPE.invFreq(dim); len(invFreq) > 0 && l.err == nil {
		m.rotary, l.err = l.d.NewRotary(device.RotarySpec{InvFreq: invFreq, Scale: float32(l.RoPE.Scale)})
	}
	l.buffers(&m, heads)
	for i := 0; i < l.Layers && l.err == nil; i++ {
		if l.err = l.g.Err(); l.err == nil {
			m.layers = append(m.layers, l.layer(&m, i))
		}
	}
	for _, n := range l.norms {
		m.norms = append(m.norms, device.Norm{
			Gain: l.vector(n.gain), Bias: l.vector(n.bias), Eps: l.NormEps, Centered: l.layout.classic, Replace: l.layout.encoder,
		})
	}
	m.positions = l.learnedPositions()
	return m
}

func (l *loader) layer(m *trunk, i int) layer {
	s, q := &l.layers[i], m.attended.in
	firstKV, kvHeads := m.spec.Heads.KV()
	kvLo, kvHi := firstKV*l.HeadDim, (firstKV+kvHeads)*l.HeadDim
	loaded := layer{
		qkv:      l.weight(device.Identity, s.q.outputs(q.lo, q.hi), s.k.outputs(kvLo, kvHi), s.v.outputs(kvLo, kvHi)),
		out:      l.weight(device.Identity, m.attended.shard(s.out)),
		headNorm: device.HeadNorm{Query: l.vector(s.queryGain), Key: l.vector(s.keyGain), Eps: l.NormEps},
		scoring:  device.Scoring{Window: l.Windows[i]},
	}
	if !l.Experts.in(i) {
		loaded.up = l.weight(l.Activation, m.gated.feed(s.mlps[0].up)...)
		loaded.down = l.weight(device.Identity, m.gated.shard(s.mlps[0].down))
		return loaded
	}
	var ups, downs [][]linear
	for _, expert := range s.mlps {
		ups, downs = append(ups, m.mixture.feed(expert.up)), append(downs, []linear{m.mixture.shard(expert.down)})
	}
	loaded.router = l.weight(device.Identity, s.router)
	loaded.up, loaded.down = l.experts(l.Activation, ups), l.experts(device.Identity, downs)
	return loaded
}

// ownEmbedding loads this rank's part of an embedding that no head shares.
func (l *loader) ownEmbedding(vocab partition) (w device.Weight) {
	if part := l.embedding.outputs(vocab.lo, vocab.hi); l.err == nil {
		table := device.DenseLinear(part.matrix)
		table.EmbedOnly = true
		w, l.err = l.d.Load(table)
		l.done(w, []linear{part})
	}
	return w
}

func (l *loader) weight(a device.Activation, parts ...linear) (w device.Weight) {
	if l.err == nil {
		w, l.err = l.d.Load(l.join(a, parts))
		l.done(w, parts)
	}
	return w
}

func (l *loader) experts(a device.Activation, experts [][]linear) (w device.Weight) {
	if l.err == nil {
		layers := make([]device.Linear, len(experts))
		for e, parts := range experts {
			layers[e] = l.join(a, parts)
		}
		w, l.err = l.d.LoadExperts(layers)
		l.done(w, slices.Concat(experts...))
	}
	return w
}

// join stacks parts into one layer. If they are transposed, it is valid until the next call.
func (l *loader) join(a device.Activation, parts []linear) device.Linear {
	joined := device.Linear{Activation: a}
	l.scratch = l.scratch[:0]
	for _, part := range parts {
		matrix := part.matrix
		if part.transposed {
			shape, used := device.Dense(matrix.Type, matrix.Cols, matrix.Rows), len(l.scratch)
			l.scratch = slices.Grow(l.scratch, shape.Bytes())[:used+shape.Bytes()]
			if matrix = device.HostTensor(shape, l.scratch[used:]); shape.Type == device.F32 {
				transpose[uint32](matrix, part.matrix)
			} else {
				transpose[uint16](matrix, part.matrix)
			}
		}
		joined.Parts, joined.Bias = append(joined.Parts, device.DenseMatrix(matrix)), append(joined.Bias, widen(part.bias)...)
	}
	return joined
}

// transpose reads a few rows at a time, so that it writes whole cache lines.
func transpose[T uint16 | uint32](dst, src device.Tensor) {
	out := device.View[T](dst.Mem.(device.HostMemory))
	var rows [16][]T
	for first := 0; first < src.Rows; first += len(rows) {
		band := rows[:min(len(rows), src.Rows-first)]
		for i := range band {
			band[i] = device.View[T](src.Row(first + i))
		}
		for col := range src.Cols {
			line := out[col*dst.Stride+first:][:len(band)]
			for i, row := range band {
				line[i] = row[col]
			}
		}
	}
}

func (l *loader) done(w device.Weight, parts []linear) {
	if l.err == nil {
		l.loaded += w.Bytes()
	}
	for _, part := range parts {
		l.ckpt.Release(part.matrix)
	}
}

// widen returns a host tensor's elements. The zero Tensor has none.
func widen(t device.Tensor) []float32 {
	values := make([]float32, t.Rows*t.Cols)
	for r := range t.Rows {
		device.Widen(values[r*t.Cols:], t.Row(r), t.Type)
	}
	return values
}

// vector copies a tensor of one row to the device. The zero Tensor stays as it is.
func (l *loader) vector(stored device.Tensor) device.Tensor {
	if stored.Mem == nil {
		return stored
	}
	return l.upload(1, widen(stored))
}

// learnedPositions includes the first token type, which is that of every token in a single text.
func (l *loader) learnedPositions() device.Tensor {
	if l.positions.Mem == nil {
		return device.Tensor{}
	}
	values := widen(l.positions.RowRange(l.FirstPosition, l.positions.Rows))
	if l.TokenTypes > 0 {
		first := widen(l.tokenTypes.RowRange(0, 1))
		for i := range values {
			values[i] += first[i%l.Hidden]
		}
	}
	return l.upload(l.Context, values)
}

func (l *loader) upload(rows int, values []float32) device.Tensor {
	t := l.local(device.F32, rows, len(values)/rows)
	if l.err == nil {
		l.d.Write(t, device.Raw(values))
		l.loaded += t.Bytes()
	}
	return t
}
