package model

import (
	"lockstep/collective"
	"lockstep/device"
)

// partition divides a dimension among the ranks.
type partition struct {
	counts []int // for each rank
	lo, hi int   // this rank's part
	total  int
}

// divide deals out total in whole units, as evenly as it can. The last unit may be short.
func divide(total, unit int, g collective.Host) partition {
	p := partition{counts: make([]int, g.Size()), total: total}
	p.deal(total, unit, g.Rank())
	return p
}

// deal is divide into an existing partition.
func (p *partition) deal(total, unit, rank int) {
	units, ranks := (total+unit-1)/unit, len(p.counts)
	edge := func(r int) int { return min((units*r+ranks-1)/ranks*unit, total) }
	for r := range p.counts {
		p.counts[r] = edge(r+1) - edge(r)
	}
	p.lo, p.hi, p.total = edge(rank), edge(rank+1), total
}

// divideOutputs divides a matrix's outputs at the boundaries that kernels and
// cache lines like, unless it is so small that this would be lopsided.
func divideOutputs(total int, g collective.Host) partition {
	unit := 32
	for unit > 1 && total < 2*unit*g.Size() {
		unit /= 2
	}
	return divide(total, unit, g)
}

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
// back to the hidden size on all ranks. All layers share its buffers.
type projection struct {
	d             device.Device
	g             collective.Group
	split         Split
	in, out       partition
	input, output device.Tensor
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
	if p.g.Rank() > 0 {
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
