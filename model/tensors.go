package model

import (
	"cmp"
	"strings"

	"lockstep/device"
	"lockstep/model/quant"
)

// inventory adds up the tensors that a builder has found.
type inventory struct {
	dtype     device.DType // of all matrices that are stored dense, or F32 if they differ
	tableType device.DType // of the first tensor that a device keeps in float32
	weights   int          // elements of dense matrices
	floats    int          // elements that a device keeps in float32
	quantized int          // bytes of quantised matrices and of those stacked with them, on any device
	tables    int          // bytes that stay in the host's memory, on any device
}

func (v inventory) bytes(weightType device.DType) int {
	return v.weights*weightType.Size() + v.floats*device.F32.Size() + v.quantized
}

// add counts a matrix, or with a sign of -1 takes it back.
func (v *inventory) add(m device.Matrix, sign int) {
	if m.Format.Quantized() {
		v.quantized += sign * m.Format.Bytes(m.Rows, m.Cols)
	} else {
		v.weights += sign * m.Rows * m.Cols
	}
}

// findMatrix finds a dense tensor that a device loads as a Weight.
func (b *builder) findMatrix(name string, shape ...int) device.Matrix {
	t := b.find(name, shape...)
	if b.err != nil {
		return device.Matrix{}
	}
	b.found.weights += t.Rows * t.Cols
	if t.Type != cmp.Or(b.found.dtype, t.Type) {
		b.found.dtype = device.F32
	} else {
		b.found.dtype = t.Type
	}
	return device.DenseMatrix(t)
}

// findTable finds a tensor that a device keeps in float32.
func (b *builder) findTable(name string, rows, cols int) device.Tensor {
	t := b.find(name, rows, cols)
	b.found.floats += t.Rows * t.Cols
	b.found.tableType = cmp.Or(b.found.tableType, t.Type)
	return t
}

// find views a tensor of the checkpoint, which must have that shape. After an error it gives the zero Tensor.
func (b *builder) find(name string, shape ...int) (t device.Tensor) {
	if b.err == nil {
		b.used[name] = true
		t, b.err = b.ckpt.Matrix(name, shape...)
	}
	return t
}

// linear is a stored matrix, and its bias if it has one.
type linear struct {
	matrix     device.Matrix
	bias       device.Tensor
	transposed bool // the matrix has a row for each input, as in GPT-2's Conv1D
	spaced     bool // it is transposed, and only its even columns are outputs
}

// findLinear finds a layer's weight, and its bias if it should have one.
func (b *builder) findLinear(module string, outputs, inputs int, bias bool) linear {
	m := quant.Module{Name: module, Class: quant.Linear, Rows: outputs, Cols: inputs, Bias: bias}
	if b.family.modules.transposed {
		m.Class = quant.Conv1D
	}
	return b.quantize(b.findModule(m), layerGroup)
}

// findSpared finds a small layer that decides something. It is never quantised as it loads.
func (b *builder) findSpared(module string, outputs, inputs int, bias bool) linear {
	return b.findModule(quant.Module{Name: module, Class: quant.Linear, Rows: outputs, Cols: inputs, Bias: bias, Spared: true})
}

// findModule finds a module as it is stored. This is where a weight gets its format.
func (b *builder) findModule(m quant.Module) (l linear) {
	if b.err == nil {
		l.matrix, b.err = b.quants.Find(b.withAliases(m))
	}
	switch {
	case l.quantized():
		b.foundQuantized(l.matrix)
	case m.Class == quant.Conv1D:
		l = linear{matrix: b.findMatrix(m.Name+".weight", m.Cols, m.Rows), transposed: true}
	default:
		l.matrix = b.findMatrix(m.Name+".weight", m.Rows, m.Cols)
	}
	if m.Bias {
		l.bias = b.findTable(m.Name+".bias", 1, m.Rows)
	}
	return l
}

// withAliases adds a module's names under the family's other roots.
func (b *builder) withAliases(m quant.Module) quant.Module {
	rest, rooted := strings.CutPrefix(m.Name, b.root)
	for _, root := range b.family.modules.roots {
		if rooted && root != b.root {
			m.Aliases = append(m.Aliases, root+rest)
		}
	}
	if m.Name != lmHead && m.Name == b.headName() {
		m.Aliases = []string{lmHead}
	}
	return m
}

func (b *builder) foundQuantized(m device.Matrix) {
	b.found.add(m, 1)
	for _, name := range quant.Tensors(m) {
		b.used[name] = true
	}
}

// hasLinear reports whether the checkpoint has a module's weight, in any form.
func (b *builder) hasLinear(module string) bool { return b.quants.Has(module, quant.Linear) }

// missing reports whether the matrix was not found.
func (l linear) missing() bool { return l.matrix.Format == device.Format{} }

func (l linear) quantized() bool { return l.matrix.Format.Quantized() }

// stacksOn reports whether two layers can be one weight without a change to either.
func (l linear) stacksOn(other linear) bool { return l.matrix.Format == other.matrix.Format }

func (l linear) inputCount() int {
	if l.transposed {
		return l.matrix.Rows
	}
	return l.matrix.Cols
}

func (l linear) outputCount() int {
	switch {
	case l.spaced:
		return (l.matrix.Cols + 1) / 2
	case l.transposed:
		return l.matrix.Cols
	}
	return l.matrix.Rows
}

// outputs is the part that gives outputs lo to hi-1.
func (l linear) outputs(lo, hi int) linear {
	switch {
	case l.missing():
	case l.spaced:
		l.matrix = l.matrix.ColRange(min(2*lo, l.matrix.Cols), min(2*hi, l.matrix.Cols))
	case l.transposed:
		l.matrix = l.matrix.ColRange(lo, hi)
	default:
		l.matrix = l.matrix.RowRange(lo, hi)
	}
	if l.bias.Mem != nil {
		l.bias = l.bias.ColRange(lo, hi)
	}
	return l
}

// inputs is the part that takes inputs lo to hi-1, with the whole bias.
func (l linear) inputs(lo, hi int) linear {
	switch {
	case l.missing():
	case l.transposed:
		l.matrix = l.matrix.RowRange(lo, hi)
	default:
		l.matrix = l.matrix.ColRange(lo, hi)
	}
	return l
}
