package model

import (
	"lockstep/collective"
	"lockstep/device"
)

// Split is how the output and down projections are sharded.
type Split uint8

const (
	// ByOutput gathers a projection's input and then its output. No sum crosses
	// ranks, so the answer is the same for any number of them.
	ByOutput Split = iota
	// ByInput multiplies each rank's part of the input and sums the results,
	// which moves fewer bytes.
	ByInput
)

// projection takes an activation, of which each rank computes some columns,
// back to the hidden size on all ranks. Blocks of one shape share it.
type projection struct {
	d             device.Device
	g             collective.Group
	rank          int
	split         Split
	in, out       partition
	input, output device.Tensor
}

// projection allocates the buffers of a projection whose input is divided as in.
func (b *builder) projection(in partition, inputRows int) *projection {
	p := projection{d: b.d, g: b.g, rank: b.rank, split: b.Split, out: b.divideOutputs(b.Hidden)}
	use := collective.Gathered
	if b.Split == ByInput {
		use = collective.Private
	}
	p.output = b.groupBuffer(device.Padded(b.sums, b.MaxRows, b.Hidden), use)
	return b.withInput(p, in, inputRows)
}

// withInput is a projection that has the output of p, and an input of its own.
func (b *builder) withInput(p projection, in partition, rows int) *projection {
	p.in = in
	if b.Split == ByInput {
		p.input = b.buffer(b.input, rows, in.hi-in.lo)
	} else {
		p.input = b.groupBuffer(device.Padded(b.input, rows, in.total), collective.Gathered)
	}
	return &p
}

// feed is this rank's part of the layers that make the input.
func (p *projection) feed(whole []linear) (parts []linear) {
	for _, l := range whole {
		parts = append(parts, l.outputs(p.in.lo, p.in.hi))
	}
	return parts
}

// shard is this rank's part of the projecting layer.
func (p *projection) shard(l linear) linear {
	if p.split == ByOutput {
		return l.outputs(p.out.lo, p.out.hi)
	}
	if p.rank > 0 {
		l.bias = device.Tensor{} // the sum over ranks must hold it once
	}
	return l.inputs(p.in.lo, p.in.hi)
}

// mine is where this rank writes its columns of the input.
func (p *projection) mine(rows int) device.Tensor {
	if p.split == ByInput {
		return p.input.RowRange(0, rows)
	}
	return p.input.RowRange(0, rows).ColRange(p.in.lo, p.in.hi)
}

// collect returns the input for apply, once mine is written.
func (p *projection) collect(rows int) device.Tensor {
	input := p.input.RowRange(0, rows)
	if p.split == ByOutput {
		p.g.AllGather(input, p.in.counts)
	}
	return input
}

// apply returns the whole product of input and the layer of which w is the shard.
func (p *projection) apply(input device.Tensor, w device.Weight) device.Tensor {
	p.d.MatMul(p.partial(input.Rows), input, w)
	return p.whole(input.Rows)
}

// partial is where this rank writes what its shard gives.
func (p *projection) partial(rows int) device.Tensor {
	if p.split == ByInput {
		return p.output.RowRange(0, rows)
	}
	return p.output.RowRange(0, rows).ColRange(p.out.lo, p.out.hi)
}

// partialCols is the width of partial.
func (p *projection) partialCols() int {
	if p.split == ByInput {
		return p.out.total
	}
	return p.out.hi - p.out.lo
}

// whole returns the output, once partial is written.
func (p *projection) whole(rows int) device.Tensor {
	output := p.output.RowRange(0, rows)
	if p.split == ByInput {
		p.g.AllReduce(output)
	} else {
		p.g.AllGather(output, p.out.counts)
	}
	return output
}
