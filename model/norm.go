package model

import "lockstep/device"

// normKind is how a norm treats a row, and what it stores.
type normKind uint8

const (
	noNorm    normKind = iota
	rmsNorm            // a gain
	layerNorm          // subtracts the mean; a gain and a bias
)

// norm loads a norm of the hidden size. Every rank holds all of it.
func (b *builder) norm(module string, kind normKind) device.Norm {
	gain, bias := ".weight", ".bias"
	if b.ckpt.Has(module + ".gamma") { // as converted from TensorFlow
		gain, bias = ".gamma", ".beta"
	}
	n := device.Norm{Gain: b.gain(module+gain, b.Hidden, kind), Eps: b.NormEps}
	if kind == layerNorm {
		n.Bias = b.vector(module+bias, b.Hidden)
		n.Centered = true
	}
	return n
}

// gain loads what a norm multiplies by.
func (b *builder) gain(name string, size int, _ normKind) device.Tensor {
	return b.vector(name, size)
}

// vector loads a tensor of one row.
func (b *builder) vector(name string, size int) device.Tensor {
	stored := b.findTable(name, 1, size)
	if !b.loading() {
		return device.Tensor{}
	}
	return b.loadFloats(1, widen(stored))
}
