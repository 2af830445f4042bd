package model

import (
	"math"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/model/quant"
)

// layerInputs gives each layer a short vector for each token, as the small Gemma 4 models have. It is the sum of a
// row of a second embedding, whose vocabulary the ranks divide, and a norm of a projection of the first embedding.
type layerInputs struct {
	table   embedding
	project device.Weight
	cols    partition // of the projection's outputs
	norm    device.Norm

	looked, projected device.Tensor // with the columns of every layer
	one, drawn        device.Tensor // one layer's vectors, and those of the rows that draws name
}

// layerInputs loads the table, the projection and its norm from these modules.
func (b *builder) layerInputs(table, projection, norm string) *layerInputs {
	width, all := b.LayerInput, b.Layers*b.LayerInput
	e := &layerInputs{
		table:     b.table(quant.Module{Name: table, Class: quant.Embedding, Rows: b.Vocab, Cols: all}),
		cols:      b.divideOutputs(all),
		looked:    b.groupBuffer(device.Padded(device.F32, b.MaxRows, all), collective.Private),
		projected: b.groupBuffer(device.Padded(device.F32, b.MaxRows, all), collective.Gathered),
		one:       b.buffer(device.F32, b.MaxRows, width),
		drawn:     b.buffer(device.F32, b.MaxDraws, width),
		// The projection is divided by the root of the hidden size, which to the norm is the same as a larger epsilon.
		norm: device.Norm{Gain: b.gain(norm+".weight", width, rmsNorm), Eps: b.NormEps * float32(b.Hidden)},
	}
	e.table.Scale = float32(math.Sqrt(float64(width)))
	b.loadTable(&e.table)
	e.project = b.load(device.Identity, b.findLinear(projection, all, b.Hidden, false).outputs(e.cols.lo, e.cols.hi))
	return e
}

// forward starts a pass, while p.x holds the first embedding.
func (e *layerInputs) forward(p *pass, prev device.Tensor) {
	e.table.forward(p, e.looked.RowRange(0, p.rows), prev)
	projected := e.projected.RowRange(0, p.rows)
	p.d.MatMul(projected.ColRange(e.cols.lo, e.cols.hi), p.unnormed(), e.project)
	p.g.AllGather(projected, e.cols.counts)
}

// of returns a layer's vector for each row of p.x.
func (e *layerInputs) of(p *pass, layer int) device.Tensor {
	one := e.one.RowRange(0, p.rows)
	part := func(all device.Tensor) device.Tensor {
		return all.RowRange(0, p.rows).ColRange(layer*one.Cols, (layer+1)*one.Cols)
	}
	p.d.AddNorm(one, part(e.projected), device.Tensor{}, e.norm)
	p.d.Elementwise(one, one, part(e.looked), device.ScaledSum, 1/math.Sqrt2)
	if p.x.Rows == p.rows {
		return one
	}
	p.d.Select(e.drawn, one)
	return e.drawn.RowRange(0, p.x.Rows)
}

// layerInputMLP is an MLP whose gate multiplies the layer's input vector, in place of an up projection.
type layerInputMLP struct {
	inputs     *layerInputs
	layer      int
	gate, down device.Weight
	*layerInputBuffers
}

type layerInputBuffers struct {
	project *projection
	gates   device.Tensor
}

// layerInputMLP builds that of a layer from these modules.
func (b *builder) layerInputMLP(inputs *layerInputs, layer int, gate, down string) block {
	storedGate, storedDown := b.findLinear(gate, b.LayerInput, b.Hidden, false), b.findLinear(down, b.Hidden, b.LayerInput, false)
	type key struct{ group int }
	group := storedDown.matrix.Format.Group
	m := &layerInputMLP{inputs: inputs, layer: layer, layerInputBuffers: once(b, key{group}, func() *layerInputBuffers {
		cols := b.divideInputs(b.LayerInput, group)
		return &layerInputBuffers{b.projection(cols, b.MaxRows), b.buffer(device.F32, b.MaxRows, cols.hi-cols.lo)}
	})}
	m.gate = b.load(device.GELUTanh, storedGate.outputs(m.project.in.lo, m.project.in.hi))
	m.down = b.load(device.Identity, m.project.shard(storedDown))
	return m
}

func (m *layerInputMLP) reader() device.Weight { return m.gate }

func (m *layerInputMLP) forward(p *pass, x device.Tensor) device.Tensor {
	gates, mine := m.gates.RowRange(0, x.Rows), &m.project.in
	p.d.MatMul(gates, x, m.gate)
	p.d.Elementwise(m.project.mine(x.Rows), gates, m.inputs.of(p, m.layer).ColRange(mine.lo, mine.hi), device.Product, 0)
	return m.project.apply(m.project.collect(x.Rows), m.down)
}
