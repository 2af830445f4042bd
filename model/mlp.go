package model

import "lockstep/device"

// mlpModules names the modules of an MLP. gate is empty if it has none.
type mlpModules struct {
	gate, up, down string
	gateUp         string // one module in place of the first two
}

// storedMLP is an MLP, or one expert, in the checkpoint.
type storedMLP struct {
	up   []linear // with the gate first, if there is one
	down linear
}

func (b *builder) findMLP(in string, names mlpModules, width int) storedMLP {
	var m storedMLP
	find := func(module string, outputs int) linear { return b.findLinear(in+module, outputs, b.Hidden, b.MLPBias) }
	switch {
	case names.gateUp != "":
		both := find(names.gateUp, 2*width)
		m.up = []linear{both.outputs(0, width), both.outputs(width, 2*width)}
	case names.gate != "":
		m.up = []linear{find(names.gate, width), find(names.up, width)}
	default:
		m.up = []linear{find(names.up, width)}
	}
	m.down = b.findLinear(in+names.down, b.Hidden, width, b.MLPBias)
	return m
}

func (m storedMLP) shape(width int) mlpShape { return mlpShape{width, m.down.matrix.Format.Group} }

// mlp is a feed-forward block. Each rank computes a part of its intermediate width.
type mlp struct {
	up, down device.Weight // up includes the gate and the activation
	project  *projection
}

// mlpShape is what MLPs must agree in to share buffers.
type mlpShape struct{ width, group int }

// mlp builds the MLP whose modules' names start with in.
func (b *builder) mlp(in string, names mlpModules) block {
	return b.mlpOfWidth(in, names, b.Intermediate)
}

func (b *builder) mlpOfWidth(in string, names mlpModules, width int) block {
	stored := b.findMLP(in, names, width)
	shape := stored.shape(width)
	project := once(b, shape, func() *projection {
		return b.projection(b.divideInputs(shape.width, shape.group), b.MaxRows)
	})
	down := b.load(device.Identity, project.shard(stored.down))
	return &mlp{up: b.loadFor(down, b.Activation, project.feed(stored.up)...), down: down, project: project}
}

func (m *mlp) reader() device.Weight { return m.up }

func (m *mlp) forward(p *pass, x device.Tensor) device.Tensor {
	p.d.MatMul(m.project.mine(x.Rows), x, m.up)
	return m.project.apply(m.project.collect(x.Rows), m.down)
}
