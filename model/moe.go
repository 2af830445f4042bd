package model

import (
	"cmp"
	"strconv"

	"lockstep/device"
	"lockstep/model/quant"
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
	group  int // of the down projections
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
	gate := b.findModule(quant.Module{Name: in + "gate", Class: quant.Linear, Rows: e.Count, Cols: b.Hidden, Spared: true})
	experts := b.findExperts(in+"experts.", expert)
	shape := moeShape{
		router: device.RouterSpec{Experts: e.Count, Chosen: e.Chosen, Renormalize: e.Renormalize, MaxRows: b.MaxRows},
		width:  e.Intermediate, group: experts[0].down.matrix.Format.Group,
	}
	m := &moe{moeBuffers: once(b, shape, func() *moeBuffers { return b.moeBuffers(shape) })}
	m.gate = b.load(device.Identity, gate)

	var ups, downs [][]linear
	for _, stored := range experts {
		ups = append(ups, m.project.feed(stored.up))
		downs = append(downs, []linear{m.project.shard(stored.down)})
	}
	m.up = b.loadExperts(b.Activation, ups)
	m.down = b.loadExperts(device.Identity, downs)
	return m
}

// findExperts finds them one by one, or fused into two tensors as Transformers 5 holds them.
func (b *builder) findExperts(in string, names mlpModules) []storedMLP {
	width := b.Experts.Intermediate
	experts := make([]storedMLP, b.Experts.Count)
	if !b.quants.Has(in+"gate_up_proj", quant.Experts) {
		for e := range experts {
			experts[e] = b.findMLP(in+strconv.Itoa(e)+".", names, width)
		}
		return experts
	}
	ups := b.findFused(in+"gate_up_proj", 2, width, b.Hidden)
	downs := b.findFused(in+"down_proj", 1, b.Hidden, width)
	for e := range experts {
		experts[e] = storedMLP{up: ups[2*e:][:2], down: downs[e]}
	}
	return experts
}

// findFused finds a tensor that holds so many matrices of that shape for each expert. It lists them expert by expert.
func (b *builder) findFused(name string, each, outputs, inputs int) (parts []linear) {
	count := b.Experts.Count
	var quantized []device.Matrix
	if b.err == nil {
		m := quant.Module{Name: name, Class: quant.Experts, Rows: each * outputs, Cols: inputs}
		quantized, b.err = b.quants.FindExperts(b.withAliases(m), count, each == 2)
	}
	for _, m := range quantized {
		b.foundQuantized(m)
		parts = append(parts, linear{matrix: m})
	}
	if parts != nil {
		return parts
	}
	all := linear{matrix: b.findMatrix(name, count, each*outputs, inputs)}
	for i := range count * each {
		parts = append(parts, b.quantize(all.outputs(i*outputs, (i+1)*outputs), layerGroup))
	}
	return parts
}

func (b *builder) moeBuffers(s moeShape) *moeBuffers {
	slots := b.MaxRows * s.router.Chosen
	m := &moeBuffers{chosen: s.router.Chosen}
	if b.loading() {
		m.router, b.err = b.d.NewRouter(s.router)
	}
	m.logits = b.buffer(device.F32, b.MaxRows, s.router.Experts)
	m.project = b.projection(b.divideInputs(s.width, s.group), slots)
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
