package model

import (
	"lockstep/collective"
	"lockstep/device"
)

// trunk is one rank's shard of a model up to its last norm, with its buffers.
type trunk struct {
	d             device.Device
	g             collective.Group
	spec          device.CacheSpec
	cache         device.Cache
	rotary        device.Rotary // nil if nothing is rotated
	bidirectional bool
	vocab         partition
	weight        int // bytes

	embedding device.Weight
	positions device.Tensor
	// A norm before each block and a norm after each block make the same chain. They
	// differ in whether the residual stream goes on from the norm's input or its output.
	norms  []device.Norm
	layers []layer

	x, normed, qkv   device.Tensor
	attended, gated  projection
	mixture          mixture
	drawnX, drawnAtt device.Tensor // the rows of x and attended that the draws name
}

type layer struct {
	qkv, out device.Weight
	headNorm device.HeadNorm
	scoring  device.Scoring
	router   device.Weight // nil unless up and down are experts
	up, down device.Weight
}

// mixture is the buffers of the layers with experts. Every rank routes alike,
// and holds a part of every expert, as it does of an MLP.
type mixture struct {
	projection // whose input has a row for each slot
	router     device.Router
	chosen     int
	logits     device.Tensor
	slots      device.Tensor // this rank's part of each slot's output
}

// WeightBytes is the memory that this rank's weights take.
func (m *trunk) WeightBytes() int { return m.weight }

// forward enqueues the layers for the staged batch, and returns the result of the last
// norm: for all rows, or for those of the draws if they are fewer. If the group fails, it has no rows.
func (m *trunk) forward(rows, draws int, prev device.Tensor) (normed device.Tensor) {
	d := m.d

	// One rank holds each token's embedding and the others add zeros, so this sum is exact.
	x, normed, qkv := m.x.RowRange(0, rows), m.normed.RowRange(0, rows), m.qkv.RowRange(0, rows)
	d.Embed(x, device.Embedding{Weight: m.embedding, First: m.vocab.lo, Positions: m.positions}, prev)
	m.g.AllReduce(x)

	var delta device.Tensor // what is yet to be added to x
	for i := range m.layers {
		l, last, cached := &m.layers[i], i == len(m.layers)-1, i%m.spec.Layers
		d.AddNorm(normed, x, delta, m.norms[2*i])
		d.MatMul(qkv, normed, l.qkv)
		d.RoPE(qkv, m.cache, cached, l.headNorm, m.rotary)
		if last && draws == 0 || m.g.Err() != nil {
			return device.Tensor{}
		}
		d.Attention(m.attended.mine(rows), qkv, m.cache, cached, l.scoring)
		attended := m.attended.collect(rows)
		if last && draws < rows {
			// With their keys and values stored, the other rows have no further use.
			rows = draws
			d.Select(m.drawnX, x)
			d.Select(m.drawnAtt, attended)
			x, attended, normed = m.drawnX.RowRange(0, rows), m.drawnAtt.RowRange(0, rows), normed.RowRange(0, rows)
		}
		delta = m.attended.apply(attended, l.out)

		d.AddNorm(normed, x, delta, m.norms[2*i+1])
		if l.router != nil {
			delta = m.mixture.mix(normed, l)
		} else {
			d.MatMul(m.gated.mine(rows), normed, l.up)
			delta = m.gated.apply(m.gated.collect(rows), l.down)
		}
	}
	d.AddNorm(normed, x, delta, m.norms[len(m.norms)-1])
	return normed
}

// mix returns the sum of each row's chosen experts.
func (e *mixture) mix(normed device.Tensor, l *layer) device.Tensor {
	d, rows := e.d, normed.Rows
	logits, slots := e.logits.RowRange(0, rows), e.slots.RowRange(0, rows*e.chosen)
	d.MatMul(logits, normed, l.router)
	d.Route(e.router, logits)
	d.MatMulExperts(e.mine(slots.Rows), normed, l.up, e.router)
	d.MatMulExperts(slots, e.collect(slots.Rows), l.down, e.router)
	d.Combine(e.partial(rows), slots, e.router)
	return e.whole(rows)
}
