package model

import (
	"slices"

	"lockstep/device"
)

// normKind is how a norm treats a row, and what it stores.
type normKind uint8

const (
	noNorm        normKind = iota
	rmsNorm                // a gain
	offsetRMSNorm          // a gain, stored less 1
	layerNorm              // subtracts the mean; a gain and a bias
	gainLayerNorm          // subtracts the mean; only a gain
)

// norm loads a norm of the hidden size. Every rank holds all of it.
func (b *builder) norm(module string, kind normKind) device.Norm {
	gain, bias := ".weight", ".bias"
	if b.ckpt.Has(module + ".gamma") { // as converted from TensorFlow
		gain, bias = ".gamma", ".beta"
	}
	n := device.Norm{Gain: b.gain(module+gain, b.Hidden, kind), Eps: b.NormEps, Centered: kind == layerNorm || kind == gainLayerNorm}
	if kind == layerNorm {
		n.Bias = b.loadFloats(1, b.readVector(module+bias, b.Hidden))
	}
	return n
}

// identityNorm leaves a row exactly as it is, for a block that reads the stream itself. Its epsilon
// is so large that the mean square vanishes beside it, and its gain is that epsilon's root.
func (b *builder) identityNorm() device.Norm {
	type key struct{}
	return once(b, key{}, func() device.Norm {
		return device.Norm{Gain: b.loadFloats(1, slices.Repeat([]float32{0x1p50}, b.Hidden)), Eps: 0x1p100}
	})
}

// gain loads what a norm of that kind multiplies by.
func (b *builder) gain(name string, size int, kind normKind) device.Tensor {
	return b.loadFloats(1, b.readGain(name, size, kind))
}

func (b *builder) readGain(name string, size int, kind normKind) []float32 {
	values := b.readVector(name, size)
	if kind == offsetRMSNorm {
		for i := range values {
			values[i]++
		}
	}
	return values
}

// readVector finds a tensor of one row. Only a real run reads it.
func (b *builder) readVector(name string, size int) []float32 {
	stored := b.findTable(name, 1, size)
	if !b.loading() {
		return nil
	}
	return b.widen(stored)
}

// readScalar finds a tensor of one number. In a dry run it gives nil.
func (b *builder) readScalar(name string) *float32 {
	if values := b.readVector(name, 1); values != nil {
		return &values[0]
	}
	return nil
}

// postNorm is a block whose result passes through a norm before it joins the residual stream.
type postNorm struct {
	inner block
	norm  device.Norm
	out   device.Tensor
}

func (b *builder) postNorm(inner block, n device.Norm) block {
	type key struct{}
	out := once(b, key{}, func() device.Tensor { return b.buffer(device.F32, b.MaxRows, b.Hidden) })
	return &postNorm{inner: inner, norm: n, out: out}
}

func (n *postNorm) reader() device.Weight { return n.inner.reader() }

func (n *postNorm) forward(p *pass, x device.Tensor) device.Tensor {
	delta := n.inner.forward(p, x)
	if delta.Mem == nil {
		return delta
	}
	out := n.out.RowRange(0, delta.Rows)
	p.d.AddNorm(out, delta, device.Tensor{}, n.norm)
	return out
}
