package model

import (
	"cmp"

	"lockstep/device"
)

// inventory adds up the tensors that a builder has found.
type inventory struct {
	dtype     device.DType // of all matrices that are stored dense, or F32 if they differ
	weights   int          // elements of dense matrices
	floats    int          // elements that a device keeps in float32
	quantized int          // bytes of quantised matrices, which every device keeps at that width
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

// findMatrix finds a tensor that a device loads as a Weight. This is where a weight gets its format.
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
}

// findLinear finds a module's weight, and its bias if it should have one.
func (b *builder) findLinear(module string, outputs, inputs int, bias bool) linear {
	l := linear{transposed: b.family.modules.transposed}
	if l.transposed {
		l.matrix = b.findMatrix(module+".weight", inputs, outputs)
	} else {
		l.matrix = b.findMatrix(module+".weight", outputs, inputs)
	}
	if bias {
		l.bias = b.findTable(module+".bias", 1, outputs)
	}
	return b.quantize(l)
}

// missing reports whether the matrix was not found.
func (l linear) missing() bool { return l.matrix.Format == device.Format{} }

// outputs is the part that gives outputs lo to hi-1.
func (l linear) outputs(lo, hi int) linear {
	switch {
	case l.missing():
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
