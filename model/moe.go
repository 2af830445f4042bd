package model

import (
	"cmp"
	"strconv"

	"lockstep/device"
)

// Experts describes a mixture of experts. It is zero in a model that has none.
type Experts struct {
	Count, Chosen int
	Intermediate  int
	Renormalize   bool   // the chosen experts' shares add up to 1
	Layers        []bool // which layers have experts in place of an MLP
}

func (e Experts) in(layer int) bool { return e.Count > 0 && e.Layers[layer] }

func (f *configFile) checkExperts(e Experts) error {
	return cmp.Or(
		f.checkSize("num_experts", e.Count, device.MaxExperts),
		f.checkSize("num_experts_per_tok", e.Chosen, e.Count),
		f.checkSize("moe_intermediate_size", e.Intermediate, maxDimension),
	)
}

// moe is a mixture of experts. Every rank routes alike, and holds a part of every expert, as it does of an MLP.
type moe struct {
	gate     device.Weight // gives the router's logits
	up, down device.Weight // of all experts
	*moeBuffers
}

// moeShape is what mixtures must agree in to share buffers.
type moeShape struct {
	router device.RouterSpec
	width  int
}

// moeBuffers holds slots: a slot is one of a row's chosen experts.
type moeBuffers struct {
	chosen  int
	router  device.Router
	logits  device.Tensor
	project *projection   // whose input has a row for each slot
	slots   device.Tensor // this rank's part of each slot's output
}

// moe builds the mixture whose modules' names start with in.
func (b *builder) moe(in string, expert mlpModules) block {
	e := &b.Experts
	shape := moeShape{device.RouterSpec{Experts: e.Count, Chosen: e.Chosen, Renormalize: e.Renormalize, MaxRows: b.MaxRows}, e.Intermediate}
	m := &moe{moeBuffers: once(b, shape, func() *moeBuffers { return b.moeBuffers(shape) })}
	m.gate = b.load(device.Identity, linear{matrix: b.findMatrix(in+"gate.weight", e.Count, b.Hidden)})

	var ups, downs [][]linear
	for _, stored := range b.findExperts(in+"experts.", expert) {
		ups = append(ups, m.project.feed(stored.up))
		downs = append(downs, []linear{m.project.shard(stored.down)})
	}
	m.up = b.loadExperts(b.Activation, ups)
	m.down = b.loadExperts(device.Identity, downs)
	return m
}

// findExperts finds them one by one, or fused into two tensors as Transformers 5 holds them.
func (b *builder) findExperts(in string, names mlpModules) []storedMLP {
	count, width := b.Experts.Count, b.Experts.Intermediate
	experts := make([]storedMLP, count)
	if !b.ckpt.Has(in + "gate_up_proj") {
		for e := range experts {
			experts[e] = b.findMLP(in+strconv.Itoa(e)+".", names, width)
		}
		return experts
	}
	gateUp := linear{matrix: b.findMatrix(in+"gate_up_proj", count, 2*width, b.Hidden)}
	down := linear{matrix: b.findMatrix(in+"down_proj", count, b.Hidden, width)}
	for e := range experts {
		gate, up := 2*e*width, (2*e+1)*width
		experts[e] = storedMLP{
			up:   []linear{b.quantize(gateUp.outputs(gate, gate+width)), b.quantize(gateUp.outputs(up, up+width))},
			down: b.quantize(down.outputs(e*b.Hidden, (e+1)*b.Hidden)),
		}
	}
	return experts
}

func (b *builder) moeBuffers(s moeShape) *moeBuffers {
	slots := b.MaxRows * s.router.Chosen
	m := &moeBuffers{chosen: s.router.Chosen}
	if b.loading() {
		m.router, b.err = b.d.NewRouter(s.router)
	}
	m.logits = b.buffer(device.F32, b.MaxRows, s.router.Experts)
	m.project = b.projection(b.divideOutputs(s.width), slots)
	m.slots = b.buffer(device.F32, slots, m.project.partialCols())
	b.expectScratch(slots, 2*s.width) // for the gate and up, before they are multiplied
	return m
}

func (m *moe) reader() device.Weight { return m.gate }

func (m *moe) forward(p *pass, x device.Tensor) device.Tensor {
	logits := m.logits.RowRange(0, x.Rows)
	slots := m.slots.RowRange(0, x.Rows*m.chosen)
	p.d.MatMul(logits, x, m.gate)
	p.d.Route(m.router, logits)
	p.d.MatMulExperts(m.project.mine(slots.Rows), x, m.up, m.router)
	p.d.MatMulExperts(slots, m.project.collect(slots.Rows), m.down, m.router)
	p.d.Combine(m.project.partial(x.Rows), slots, m.router)
	return m.project.whole(x.Rows)
}
