package model

import (
	"lockstep/collective"
	"lockstep/device"
)

// stack is what a family builds: a model from its embedding to its last norm.
type stack struct {
	embedding   embedding
	layerInputs *layerInputs // nil in most families
	layers      []layer
	lastStreams *streamMixer // nil in most families
	norm        device.Norm
}

// trunk is one rank's shard of a stack, with the buffers of the residual stream.
type trunk struct {
	stack
	pass
	stream      device.Tensor // the buffer for pass.x
	head        device.Weight // reads the result of the last norm; nil in an embedder
	weightBytes int
	lastWriter  int // the last layer that writes a cache
	stateWidth  int // the floats in a slot of recurrent state
}

// trunk builds all but the embedding's table, which the caller loads, since a head may share it.
func (b *builder) trunk() trunk {
	var m trunk
	m.d, m.g = b.d, b.g
	m.stream = b.groupBuffer(device.Padded(device.F32, b.MaxRows, b.Hidden), collective.Private)
	m.normed = b.buffer(b.input, b.MaxRows, b.Hidden)
	m.drawn = b.buffer(device.F32, b.MaxDraws, b.Hidden)
	m.stack = b.family.build(b)
	m.stateWidth = b.stateWidth
	m.lastWriter = b.Layers - b.SharedKVLayers - 1
	return m
}

// WeightBytes is the memory that this rank's weights take.
func (m *trunk) WeightBytes() int { return m.weightBytes }

// forward enqueues the layers for the staged batch, and returns the result of the last norm: for all
// rows, or for those of the draws if they are fewer. If the group fails, it has no rows.
// prev holds the picks of the batch before.
func (m *trunk) forward(rows, draws int, prev device.Tensor) device.Tensor {
	p := &m.pass
	p.x = m.stream.RowRange(0, rows)
	p.delta, p.streams = device.Tensor{}, device.Tensor{}
	p.rows, p.draws = rows, draws

	m.embedding.forward(p, p.x, prev)
	if m.layerInputs != nil {
		m.layerInputs.forward(p, prev)
	}
	for i := range m.layers {
		p.lastLayer = i == m.lastWriter
		if !p.runLayer(&m.layers[i]) {
			return device.Tensor{}
		}
	}
	m.lastStreams.forward(p)
	return p.addNorm(m.norm, m.head)
}
