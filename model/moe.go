package model

import (
	"cmp"
	"slices"

	"lockstep/device"
)

// moeSpec is what a family says about the mixture of one layer. The Config's Experts has its sizes and its way of routing.
type moeSpec struct {
	router  string     // the module that gives the logits
	experts string     // what the experts' names start with
	expert  mlpModules // of an expert that is stored by itself, and of the shared one

	alternating bool // in fused experts each gate is followed by its up
	biases      bool // the router and the fused experts have them

	shared     string // what the names of the shared expert's modules start with, if the Config has one
	sharedGate string // the module whose sigmoid is that expert's share; without one the share is 1

	choiceBias string // a tensor that is added to the scores to choose experts, and not to their shares
	scales     string // a tensor that multiplies each expert's share

	// routerNorm, unless it is nil, has the router read the residual stream through a norm of its own.
	routerNorm *device.Norm
}

// moe is a mixture of experts. Every rank routes alike. It holds a part of every expert, as it does
// of an MLP, or else some whole experts.
type moe struct {
	gate      device.Weight // gives the router's logits, and then that of the shared expert's gate
	perExpert device.PerExpert
	up, down  device.Weight // of all routed experts

	sharedUp, sharedDown device.Weight // or nil

	routerNorm  *device.Norm
	routerInput device.Tensor // the zero Tensor if the router reads what the experts do
	*moeBuffers
}

// moeShape is what mixtures must agree in to share buffers.
type moeShape struct {
	router         device.RouterSpec
	routed, shared mlpShape
}

// moeBuffers holds slots: a slot is one of a row's chosen experts. The shared expert's rows follow the slots.
type moeBuffers struct {
	spec    device.RouterSpec
	router  device.Router
	logits  device.Tensor
	project *projection   // whose input has a row for each slot
	slots   device.Tensor // this rank's part of each slot's output
	// sharedProject is project if the shared expert is divided as the others are, so that one collective serves all.
	sharedProject *projection
}

// moe builds the mixture whose modules' names start with in.
func (b *builder) moe(in string, spec moeSpec) block {
	e := &b.Experts
	gates := []linear{b.findGate(in+spec.router, e.Count, spec.biases)}
	experts := b.findExperts(in+spec.experts, spec)
	shape := moeShape{router: e.routerSpec(b.MaxRows), routed: experts[0].shape(e.Intermediate)}
	var shared storedMLP
	if e.Shared > 0 {
		shared = b.findMLP(in+spec.shared, spec.expert, e.Shared)
		shape.shared = shared.shape(e.Shared)
		if spec.sharedGate != "" {
			gates = append(gates, b.findGate(in+spec.sharedGate, 1, spec.biases))
			shape.router.SharedGate = true
		}
	}

	m := &moe{moeBuffers: once(b, shape, func() *moeBuffers { return b.moeBuffers(shape) })}
	m.gate = b.load(device.Identity, gates...)
	m.perExpert = b.perExpert(in, spec)
	ups, downs := m.shards(experts)
	m.up = b.loadExperts(b.Activation, m.spec, ups)
	m.down = b.loadExperts(device.Identity, m.spec, downs)
	if e.Shared > 0 {
		m.sharedDown = b.load(device.Identity, m.sharedProject.shard(shared.down))
		m.sharedUp = b.loadFor(m.sharedDown, b.Activation, m.sharedProject.feed(shared.up)...)
	}
	m.routerNorm = spec.routerNorm
	if inFloat32 := slices.ContainsFunc(gates, linear.inFloat32); inFloat32 || m.routerNorm != nil {
		type key device.DType
		input := b.input
		if inFloat32 {
			input = device.F32
		}
		m.routerInput = once(b, key(input), func() device.Tensor { return b.buffer(input, b.MaxRows, b.Hidden) })
	}
	return m
}

// findGate finds a module that decides shares. One that is stored in float32 gets its
// input in float32, and has no say in the type of the rest of the model.
func (b *builder) findGate(module string, outputs int, bias bool) linear {
	others := b.found.dtype
	l := b.findSpared(module, outputs, b.Hidden, bias)
	if l.inFloat32() {
		b.found.dtype = others
		b.found.add(l.matrix, -1)
		b.found.floats += outputs * b.Hidden
	}
	return l
}

func (l linear) inFloat32() bool { return l.matrix.Format.Type == device.F32 }

func (b *builder) perExpert(in string, spec moeSpec) (t device.PerExpert) {
	e := &b.Experts
	if spec.choiceBias != "" {
		t.Bias = b.loadFloats(1, b.readVector(in+spec.choiceBias, e.Count))
	}
	if spec.scales != "" {
		t.Scale = b.loadFloats(1, b.readVector(in+spec.scales, e.Count))
	} else if e.Scale != 0 {
		t.Scale = b.loadFloats(1, slices.Repeat([]float32{e.Scale}, e.Count))
	}
	return t
}

func (b *builder) moeBuffers(s moeShape) *moeBuffers {
	m := &moeBuffers{spec: s.router}
	width := b.divideInputs(s.routed.width, s.routed.group)
	if b.Split == ByInput && width.cuts(s.routed.group) && m.spec.Experts >= b.ranks {
		// A GPU's fast kernels need whole groups.
		mine := b.divide(m.spec.Experts, 1)
		m.spec.First, m.spec.Held = mine.lo, mine.hi-mine.lo
		width = partition{hi: width.total, total: width.total}
	}
	if b.loading() {
		m.router, b.err = b.d.NewRouter(m.spec)
	}
	rows := m.spec.Terms() * b.MaxRows
	m.logits = b.buffer(device.F32, b.MaxRows, m.spec.Logits())
	m.project = b.projection(width, rows)
	m.slots = b.buffer(b.sums, rows, m.project.partialCols())
	b.expectScratch(b.MaxRows, 2*(m.spec.Chosen*(width.hi-width.lo)+s.shared.width)) // for the gate and up, before they are multiplied
	if m.spec.Shared {
		m.sharedProject = m.project
		if own := b.divideInputs(s.shared.width, s.shared.group); !slices.Equal(own.counts, width.counts) {
			m.sharedProject = b.withInput(*m.project, own, b.MaxRows)
		}
	}
	return m
}

// shards is this rank's part of the experts.
func (m *moeBuffers) shards(experts []storedMLP) (ups, downs [][]linear) {
	if m.spec.Held > 0 {
		for _, e := range experts[m.spec.First:][:m.spec.Held] {
			ups, downs = append(ups, e.up), append(downs, []linear{e.down})
		}
		return ups, downs
	}
	for _, e := range experts {
		ups, downs = append(ups, m.project.feed(e.up)), append(downs, []linear{m.project.shard(e.down)})
	}
	return ups, downs
}

func (m *moe) reader() device.Weight {
	if m.routerInput.Mem != nil {
		return nil
	}
	return m.gate
}

func (m *moe) forward(p *pass, x device.Tensor) device.Tensor {
	m.route(p, x)
	slots, end := x.Rows*m.spec.Chosen, x.Rows*m.spec.Terms()
	p.d.MatMulExperts(m.project.mine(slots), x, m.up, m.router)

	var inputs, sharedInputs device.Tensor
	switch m.sharedProject {
	case nil:
		inputs = m.project.collect(slots)
	case m.project:
		p.d.MatMul(m.project.mine(end).RowRange(slots, end), x, m.sharedUp)
		all := m.project.collect(end)
		inputs, sharedInputs = all.RowRange(0, slots), all.RowRange(slots, end)
	default:
		p.d.MatMul(m.sharedProject.mine(x.Rows), x, m.sharedUp)
		inputs, sharedInputs = m.project.collect(slots), m.sharedProject.collect(x.Rows)
	}

	if m.spec.Shared {
		p.d.MatMul(m.slots.RowRange(slots, end), sharedInputs, m.sharedDown)
	}
	p.d.MatMulExperts(m.slots.RowRange(0, slots), inputs, m.down, m.router)
	p.d.Combine(m.project.partial(x.Rows), m.slots.RowRange(0, end), m.router)
	return m.project.whole(x.Rows)
}

func (m *moe) route(p *pass, x device.Tensor) {
	if m.routerInput.Mem != nil {
		x = m.routerInput.RowRange(0, x.Rows)
		p.d.AddNorm(x, p.x, device.Tensor{}, *cmp.Or(m.routerNorm, &p.lastNorm))
	}
	logits := m.logits.RowRange(0, x.Rows)
	p.d.MatMul(logits, x, m.gate)
	p.d.Route(m.router, logits, m.perExpert)
}
