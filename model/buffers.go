package model

import (
	"lockstep/collective"
	"lockstep/device"
)

// rowBytes is the size of a row of each of these widths, in float32.
func rowBytes(widths ...int) (bytes int) {
	for _, cols := range widths {
		if cols > 0 {
			bytes += device.Padded(device.F32, 1, cols).Bytes()
		}
	}
	return bytes
}

// trunkBytes bounds the buffers of the layers. It takes all of them to be float32 and whole, which
// leaves room for the scratch of a device that has 16-bit inputs, and adds more for that of experts.
func (c Config) trunkBytes(rows int) int {
	h, q, e := c.Hidden, c.Heads*c.HeadDim, c.Experts
	row := rowBytes(h, h, q+2*c.KVHeads*c.HeadDim, q, h, c.Intermediate, h)
	if e.Count > 0 {
		row += rowBytes(e.Count, h) + e.Chosen*rowBytes(e.Intermediate, h, 2*e.Intermediate)
	}
	return rows * row
}

// BufferBytes is a generous estimate of what a Decoder needs beside weights and KV cache.
func (c Config) BufferBytes(rows, logitRows int) int {
	return c.trunkBytes(rows) + logitRows*rowBytes(c.Vocab, c.Hidden, c.Heads*c.HeadDim, device.PickShape(1).Cols)
}

// EmbedderBufferBytes is a generous estimate of what an Embedder needs beside weights.
func (c Config) EmbedderBufferBytes(rows, seqs int) int {
	const pageSize = 32 // the largest of any device
	cache := (rows + seqs*pageSize) * (2*c.KVHeads + 1) * rowBytes(c.HeadDim)
	return c.trunkBytes(rows) + cache + seqs*rowBytes(c.Hidden, c.Heads*c.HeadDim)
}

// buffers allocates everything that the layers write.
func (l *loader) buffers(m *trunk, heads partition) {
	rows := l.MaxRows
	m.x = l.shared(device.Padded(device.F32, rows, l.Hidden), collective.Private)
	m.normed = l.local(l.input, rows, l.Hidden)
	m.qkv = l.local(device.F32, rows, m.spec.Heads.QKVCols())
	m.attended = l.projection(heads, rows)
	if l.Intermediate > 0 {
		m.gated = l.projection(divideOutputs(l.Intermediate, l.g), rows)
	}
	if e, mix := l.Experts, &m.mixture; e.Count > 0 && l.err == nil {
		mix.router, l.err = l.d.NewRouter(device.RouterSpec{Experts: e.Count, Chosen: e.Chosen, Renormalize: e.Renormalize, MaxRows: rows})
		mix.projection, mix.chosen = l.projection(divideOutputs(e.Intermediate, l.g), rows*e.Chosen), e.Chosen
		mix.logits = l.local(device.F32, rows, e.Count)
		if l.err == nil {
			mix.slots = l.local(device.F32, rows*e.Chosen, mix.partial(0).Cols)
		}
	}
}

func (l *loader) projection(in partition, inputRows int) projection {
	p := projection{d: l.d, g: l.g, split: l.Split, in: in, out: divideOutputs(l.Hidden, l.g)}
	output := device.Padded(device.F32, l.MaxRows, l.Hidden)
	if l.Split == ByInput {
		p.input = l.local(l.input, inputRows, in.hi-in.lo)
		p.output = l.shared(output, collective.Private)
	} else {
		p.input = l.shared(device.Padded(l.input, inputRows, in.total), collective.Gathered)
		p.output = l.shared(output, collective.Gathered)
	}
	return p
}

// local allocates a tensor that no collective touches.
func (l *loader) local(t device.DType, rows, cols int) (tensor device.Tensor) {
	if l.err == nil {
		tensor, l.err = l.d.Alloc(device.Padded(t, rows, cols))
	}
	return tensor
}

func (l *loader) shared(s device.Shape, use collective.Use) (tensor device.Tensor) {
	if l.err == nil {
		tensor, l.err = l.g.Alloc(s, use)
	}
	return tensor
}
