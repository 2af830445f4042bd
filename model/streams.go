package model

import (
	"cmp"
	"errors"

	"lockstep/device"
)

const maxStreams = 64

// Streams describes the residual streams of a model that has several. It is zero in any other.
type Streams struct {
	Count int `json:"hc_count"`
	Rank  int `json:"hc_lowrank"` // of the layers that decide how to mix them
}

func (f *configFile) readStreams(c *Config) error {
	c.Streams = Streams{Count: 4, Rank: 320}
	err := f.decode(&c.Streams)
	if c.Streams.Count == 1 {
		return errors.New("hc_count is 1, and must be at least 2")
	}
	return cmp.Or(err, f.checkSize("hc_count", c.Streams.Count, maxStreams), f.checkSize("hc_lowrank", c.Streams.Rank, maxDimension))
}

// streamMixer comes before a block of a model with several residual streams. It adds the last block's result to the
// streams, mixes their norms into the next block's input, and decides each stream's share of that block's result.
// Every rank does all of it.
type streamMixer struct {
	norm   device.StreamNorm
	down   []stacked // gives the low-rank vector, and the logits of the shares unless no block follows
	up     device.Weight
	nGrams *nGrams // nil in most layers
	*streamBuffers
}

type streamBuffers struct {
	Streams
	// These hold the streams, the low-rank vector and the logits, so that one Select keeps all that the drawn rows need.
	all, drawn         device.Tensor
	normed, low, gates device.Tensor
}

// streamMixer builds the one whose modules' names start with in.
func (b *builder) streamMixer(in string, beforeBlock bool) *streamMixer {
	count, rank, width := b.Streams.Count, b.Streams.Rank, b.Streams.Count*b.Hidden
	m := &streamMixer{norm: b.streamNorm(in + "hc_norm"), streamBuffers: once(b, b.Streams, func() *streamBuffers {
		return &streamBuffers{
			Streams: b.Streams,
			all:     b.buffer(device.F32, b.MaxRows, width+rank+count),
			drawn:   b.buffer(device.F32, b.MaxDraws, width+rank+count),
			normed:  b.buffer(b.input, b.MaxRows, width),
			low:     b.buffer(b.input, b.MaxRows, rank),
			gates:   b.buffer(device.F32, b.MaxRows, width),
		}
	})}
	down := []linear{b.findSpared(in+"input_mix_weight_down", rank, width, false)}
	if beforeBlock {
		down = append(down, b.findSpared(in+"block_inject_weight", count, width, false))
	}
	m.down = b.loadStacked(down...)
	m.up = b.load(device.Identity, b.findSpared(in+"input_mix_weight_up", width, rank, false))
	return m
}

// streamNorm loads a norm of each stream, whose gains are stored less 1.
func (b *builder) streamNorm(module string) device.StreamNorm {
	gains := b.readGain(module+".weight", b.Streams.Count*b.Hidden, offsetRMSNorm)
	return device.StreamNorm{Gains: b.loadFloats(b.Streams.Count, gains), Eps: b.NormEps}
}

// forward takes in p.delta, and leaves the mix in p.x. A nil mixer does nothing.
func (m *streamMixer) forward(p *pass) {
	if m == nil {
		return
	}
	rows, width := p.x.Rows, m.normed.Cols
	m.follow(p)
	streams, decided := p.streams.ColRange(0, width), p.streams.ColRange(width, p.streams.Cols)
	in := device.Injection{Delta: p.delta, Logits: decided.ColRange(m.Rank, decided.Cols)}
	p.delta = device.Tensor{}
	if m.nGrams != nil {
		m.nGrams.forward(p, streams, in)
		in = device.Injection{}
	}

	normed, low, gates := m.normed.RowRange(0, rows), m.low.RowRange(0, rows), m.gates.RowRange(0, rows)
	p.d.NormStreams(normed, streams, in, m.norm)
	p.multiplyStacked(decided, normed, m.down)
	p.d.Elementwise(decided, decided, device.Tensor{}, device.Scaled, 1/float32(m.Count))
	p.d.Elementwise(low, decided.ColRange(0, m.Rank), decided.ColRange(0, m.Rank), device.SigmoidGate, 0)
	p.d.MatMul(gates, low, m.up)
	p.d.MixStreams(p.x, normed, gates)
}

// follow gives p.streams the rows of p.x. At the start of a pass, each stream is a copy of the embedding.
func (m *streamMixer) follow(p *pass) {
	switch {
	case p.streams.Mem == nil:
		p.streams = m.all.RowRange(0, p.x.Rows)
		for s := range m.Count {
			p.d.Elementwise(p.streams.ColRange(s*p.x.Cols, (s+1)*p.x.Cols), p.x, device.Tensor{}, device.Scaled, 1)
		}
	case p.streams.Rows > p.x.Rows:
		p.d.Select(m.drawn, p.streams)
		p.streams = m.drawn.RowRange(0, p.x.Rows)
	}
}
