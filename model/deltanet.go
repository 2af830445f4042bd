package model

import (
	"math"
	"slices"

	"lockstep/device"
)

// deltaNet is Gated DeltaNet, a mixer that keeps a state of fixed size for each sequence, and no
// KV cache. Each rank computes whole value heads, and the queries and keys that they read.
type deltaNet struct {
	inWeights []stacked // one, unless their formats differ
	outWeight device.Weight
	layer     device.DeltaNet
	state     stateRegion
	*deltaNetBuffers
}

type deltaNetBuffers struct {
	heads   device.DeltaHeads // this rank's
	input   device.Tensor
	project *projection
	drawn   device.Tensor // the rows of the projection's input that draws name
}

// deltaNet builds the Gated DeltaNet whose modules' names start with in.
func (b *builder) deltaNet(in string) block {
	n := &deltaNet{deltaNetBuffers: once(b, b.DeltaNet, b.deltaNetBuffers)}
	all, h := b.allDeltaHeads(), n.heads
	if b.hasLinear(in + "in_proj_qkvz") {
		n.inWeights = b.loadStacked(b.findGroupedDeltaInputs(in, h)...)
	} else {
		n.inWeights = b.loadStacked(b.findDeltaInputs(in, h)...)
	}
	out := b.findLinear(in+"out_proj", b.Hidden, all.Count*all.ValueDim, false)
	n.outWeight = b.load(device.Identity, n.project.shard(out))
	n.state = b.stateRegion(h.Count * h.HeadState())

	n.layer = device.DeltaNet{
		Heads: h, Conv: b.deltaConv(in+"conv1d.weight", h),
		Gain: b.gain(in+"norm.weight", h.ValueDim, rmsNorm), Eps: b.NormEps, SigmoidGate: b.DeltaNet.SigmoidGate,
	}
	rates, biases := b.readVector(in+"A_log", all.Count), b.readVector(in+"dt_bias", all.Count)
	if b.loading() {
		for i, log := range rates {
			rates[i] = float32(math.Exp(float64(log)))
		}
		n.layer.Rate = b.loadFloats(1, rates[h.First:][:h.Count])
		n.layer.StepBias = b.loadFloats(1, biases[h.First:][:h.Count])
	}
	return n
}

func (c Config) allDeltaHeads() device.DeltaHeads {
	n := c.DeltaNet
	return device.DeltaHeads{Count: n.ValueHeads, Group: n.ValueHeads / n.KeyHeads, KeyDim: n.KeyDim, ValueDim: n.ValueDim}
}

func (b *builder) deltaNetBuffers() *deltaNetBuffers {
	h := b.allDeltaHeads()
	values := b.divide(h.Count*h.ValueDim, h.ValueDim)
	h.First, h.Count = values.lo/h.ValueDim, (values.hi-values.lo)/h.ValueDim
	if b.loading() {
		b.err = b.d.PrepareDeltaNet(h)
	}
	n := &deltaNetBuffers{heads: h, input: b.buffer(device.F32, b.MaxRows, h.InputCols()), project: b.projection(values, b.MaxRows)}
	n.drawn = b.buffer(b.input, b.MaxDraws, n.project.input.Cols)
	return n
}

// deltaChannels is where some heads' queries, keys and values lie among those of all heads.
func (c Config) deltaChannels(h device.DeltaHeads) [3]struct{ lo, n int } {
	at := c.allDeltaHeads().Columns(h.First)
	_, keys := h.Keys()
	return [3]struct{ lo, n int }{{at.Query, keys * h.KeyDim}, {at.Key, keys * h.KeyDim}, {at.Value, h.Count * h.ValueDim}}
}

// findDeltaInputs lists the layers that give some heads' input, in the order of its columns.
// The last two are tiny and decide what is forgotten, so they are never quantised as they load.
func (b *builder) findDeltaInputs(in string, h device.DeltaHeads) (parts []linear) {
	all := b.allDeltaHeads()
	qkv := b.findLinear(in+"in_proj_qkv", all.ConvCols(), b.Hidden, false)
	for _, c := range b.deltaChannels(h) {
		parts = append(parts, qkv.outputs(c.lo, c.lo+c.n))
	}
	lo, hi := h.First, h.First+h.Count
	return append(parts,
		b.findLinear(in+"in_proj_z", all.Count*h.ValueDim, b.Hidden, false).outputs(lo*h.ValueDim, hi*h.ValueDim),
		b.findSpared(in+"in_proj_b", all.Count, b.Hidden, false).outputs(lo, hi),
		b.findSpared(in+"in_proj_a", all.Count, b.Hidden, false).outputs(lo, hi))
}

// findGroupedDeltaInputs is findDeltaInputs for Qwen3-Next's two modules. For each key head in turn,
// one has a query, a key, its group's values and their gates, and the other its group's betas and steps.
func (b *builder) findGroupedDeltaInputs(in string, h device.DeltaHeads) []linear {
	all := b.allDeltaHeads()
	group := device.DeltaHeads{Count: h.Group, Group: h.Group, KeyDim: h.KeyDim, ValueDim: h.ValueDim}
	width := group.Columns(0).Beta
	wide := b.findLinear(in+"in_proj_qkvz", b.DeltaNet.KeyHeads*width, b.Hidden, false)
	narrow := b.findSpared(in+"in_proj_ba", 2*all.Count, b.Hidden, false)

	var queries, keys, values, gates, betas, steps []linear
	for head := h.First; head < h.First+h.Count; head++ {
		key, at := head/h.Group, group.Columns(head%h.Group)
		part := func(first, n int) linear { return wide.outputs(key*width+first, key*width+first+n) }
		if head == h.First || head%h.Group == 0 {
			queries, keys = append(queries, part(at.Query, h.KeyDim)), append(keys, part(at.Key, h.KeyDim))
		}
		values, gates = append(values, part(at.Value, h.ValueDim)), append(gates, part(at.Gate, h.ValueDim))
		beta := 2*key*h.Group + head%h.Group
		betas, steps = append(betas, narrow.outputs(beta, beta+1)), append(steps, narrow.outputs(beta+h.Group, beta+h.Group+1))
	}
	return slices.Concat(queries, keys, values, gates, betas, steps)
}

// deltaConv loads some heads' part of the convolution. If that has fewer taps than a device takes, the oldest are zero.
func (b *builder) deltaConv(name string, h device.DeltaHeads) device.Tensor {
	taps, width := b.DeltaNet.Taps, h.ConvCols()
	stored := b.find(name, b.allDeltaHeads().ConvCols(), 1, taps)
	b.found.floats += stored.Rows * device.ConvTaps
	if !b.loading() {
		return device.Tensor{}
	}
	var byChannel []float32
	for _, c := range b.deltaChannels(h) {
		byChannel = append(byChannel, b.widen(stored.RowRange(c.lo, c.lo+c.n))...)
	}
	byTap := make([]float32, device.ConvTaps*width)
	for i, weight := range byChannel {
		byTap[(device.ConvTaps-taps+i%taps)*width+i/taps] = weight
	}
	return b.loadFloats(device.ConvTaps, byTap)
}

func (n *deltaNet) reader() device.Weight { return n.inWeights[0].weight }

func (n *deltaNet) forward(p *pass, x device.Tensor) device.Tensor {
	input := n.input.RowRange(0, x.Rows)
	p.multiplyStacked(input, x, n.inWeights)
	p.d.DeltaNet(n.project.mine(x.Rows), input, p.state(n.state), n.layer)
	if p.finished() {
		return device.Tensor{}
	}
	mixed := p.dropUndrawn(n.project.collect(x.Rows), n.drawn)
	return n.project.apply(mixed, n.outWeight)
}
