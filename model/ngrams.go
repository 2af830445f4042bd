package model

import (
	"lockstep/collective"
	"lockstep/device"
)

// nGrams adds to the residual streams what a table says of each token's n-grams. A rank holds the rows of whole heads,
// and all ranks do the rest.
type nGrams struct {
	nGramTable
	project                      []stacked // gives a key for each stream, and one value
	keyNorm, queryNorm, convNorm device.StreamNorm
	conv                         device.Convolution
	tokens, pastRows             stateRegion
	*nGramBuffers
}

type nGramBuffers struct {
	cols                             partition // of embedded
	ids, embedded, projected, normed device.Tensor
}

// nGrams builds those whose modules' names start with in, in the layer that has that turn among the Config's.
func (b *builder) nGrams(in string, turn int) *nGrams {
	c, width, dim := b.NGrams, b.Streams.Count*b.Hidden, b.NGrams.Width/b.NGrams.heads()
	type key struct{}
	n := &nGrams{nGramBuffers: once(b, key{}, func() *nGramBuffers {
		cols := b.divide(c.Width, dim)
		return &nGramBuffers{
			cols:      cols,
			ids:       b.buffer(device.F32, b.MaxRows, (cols.hi-cols.lo)/dim),
			embedded:  b.groupBuffer(device.Padded(b.input, b.MaxRows, c.Width), collective.Gathered),
			projected: b.buffer(device.F32, b.MaxRows, width+b.Hidden),
			normed:    b.buffer(device.F32, b.MaxRows, width),
		}
	})}
	n.nGramTable = b.nGramTable(in+"ple_embedding.", turn, n.cols.lo/dim, n.cols.hi/dim)
	n.project = b.loadStacked(b.findLinear(in+"key_proj", width, c.Width, false), b.findLinear(in+"value_proj", b.Hidden, c.Width, false))
	n.keyNorm, n.queryNorm, n.convNorm = b.streamNorm(in+"norm_key"), b.streamNorm(in+"norm_query"), b.streamNorm(in+"norm_conv")

	taps := b.find(in+"conv1d.weight", width, 1, c.Taps)
	b.found.floats += width * c.Taps
	if b.loading() {
		byTap := make([]float32, c.Taps*width)
		for i, weight := range b.widen(taps) {
			byTap[i%c.Taps*width+i/c.Taps] = weight
		}
		n.conv = device.Convolution{Taps: b.loadFloats(c.Taps, byTap), Dilation: c.Longest}
	}
	n.tokens, n.pastRows = b.stateRegion(c.Longest-1), b.stateRegion((c.Taps-1)*c.Longest*width)
	return n
}

// forward adds in to the streams, and then the n-grams.
func (n *nGrams) forward(p *pass, streams device.Tensor, in device.Injection) {
	embedded := n.embedded.RowRange(0, streams.Rows)
	if ids := n.ids.RowRange(0, streams.Rows); ids.Cols > 0 {
		p.d.HashNGrams(ids, p.state(n.tokens), n.hash)
		p.d.Gather(embedded.ColRange(n.cols.lo, n.cols.hi), ids, n.table, n.scale)
	}
	p.g.AllGather(embedded, n.cols.counts)
	projected, normed := n.projected.RowRange(0, streams.Rows), n.normed.RowRange(0, streams.Rows)
	p.multiplyStacked(projected, embedded, n.project)

	keys, value := projected.ColRange(0, streams.Cols), projected.ColRange(streams.Cols, projected.Cols)
	p.d.NormStreams(keys, keys, device.Injection{}, n.keyNorm)
	p.d.NormStreams(normed, streams, in, n.queryNorm)
	gated := keys
	p.d.GateStreams(gated, normed, keys, value)
	p.d.NormStreams(normed, gated, device.Injection{}, n.convNorm)
	p.d.Convolve(gated, normed, p.state(n.pastRows), n.conv)
	p.d.Elementwise(streams, streams, gated, device.ScaledSum, 1)
}
