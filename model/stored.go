package model

import (
	"lockstep/device"
	"lockstep/model/checkpoint"
)

// Stored is a model's tensors, as views of an open checkpoint.
type Stored struct {
	Config
	ckpt   *checkpoint.Checkpoint
	layout layout

	dtype   device.DType // of all matrices, or F32 if they differ
	weights int          // elements of matrices
	floats  int          // elements that a device keeps in float32

	embedding, head       linear
	positions, tokenTypes device.Tensor
	norms                 []storedNorm // in the order of use: two for each layer, and one more
	layers                []storedLayer
}

type storedNorm struct{ gain, bias device.Tensor }

type storedLayer struct {
	q, k, v, out       linear
	queryGain, keyGain device.Tensor
	router             linear
	mlps               []storedMLP // one, or the experts
}

type storedMLP struct {
	up   []linear // with the gate first, if there is one
	down linear
}

// linear is a stored matrix, and its bias if it has one.
type linear struct {
	matrix, bias device.Tensor
	transposed   bool // the matrix has a row for each input
}

// outputs is the part that gives outputs lo to hi-1.
func (l linear) outputs(lo, hi int) linear {
	if l.transposed {
		l.matrix = l.matrix.ColRange(lo, hi)
	} else {
		l.matrix = l.matrix.RowRange(lo, hi)
	}
	if l.bias.Mem != nil {
		l.bias = l.bias.ColRange(lo, hi)
	}
	return l
}

// inputs is the part that takes inputs lo to hi-1, with the whole bias.
func (l linear) inputs(lo, hi int) linear {
	if l.transposed {
		l.matrix = l.matrix.RowRange(lo, hi)
	} else {
		l.matrix = l.matrix.ColRange(lo, hi)
	}
	return l
}

// WeightType is the type of all matrices, or F32 if they differ.
func (s *Stored) WeightType() device.DType { return s.dtype }

// Bytes is about the memory that the whole model's weights take on a device.
func (s *Stored) Bytes(d device.Device) int { return s.bytes(d.WeightType(s.dtype)) }

// HostBytes is the memory that the weights take at their stored width, or widened to float32.
func (s *Stored) HostBytes(widened bool) int {
	if widened {
		return s.bytes(device.F32)
	}
	return s.bytes(s.dtype)
}

func (s *Stored) bytes(t device.DType) int { return s.weights*t.Size() + s.floats*device.F32.Size() }
