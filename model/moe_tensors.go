package model

import (
	"fmt"
	"slices"
	"strconv"

	"lockstep/device"
	"lockstep/model/quant"
)

// fused is a tensor that holds one layer of all experts.
type fused struct {
	name            string
	each            int // matrices for each expert: a gate and an up, or one
	outputs, inputs int // of each matrix
	transposed      bool
	alternating     bool // an expert's two matrices take turns, output by output
}

// findExperts finds them one by one, or fused into two tensors as Transformers 5 holds them.
func (b *builder) findExperts(in string, spec moeSpec) []storedMLP {
	width := b.Experts.Intermediate
	experts := make([]storedMLP, b.Experts.Count)
	up := fused{name: in + "gate_up_proj", each: 2, outputs: width, inputs: b.Hidden, alternating: spec.alternating}
	down := fused{name: in + "down_proj", each: 1, outputs: b.Hidden, inputs: width}
	if spec.expert != (mlpModules{}) && !b.quants.Has(up.name, quant.Experts) {
		for e := range experts {
			experts[e] = b.findMLP(in+strconv.Itoa(e)+".", spec.expert, width)
		}
		return experts
	}

	// One of the two may be square, but never both, so their shapes tell the layout.
	up.transposed = b.fitsTransposed(up) && b.fitsTransposed(down)
	down.transposed = up.transposed
	ups, downs := b.findFused(up), b.findFused(down)
	if spec.biases {
		b.findFusedBiases(up, ups)
		b.findFusedBiases(down, downs)
	}
	for e := range experts {
		experts[e] = storedMLP{up: ups[2*e:][:2], down: downs[e]}
	}
	return experts
}

// fitsTransposed reports whether a tensor has the shape [expert, input, output].
func (b *builder) fitsTransposed(f fused) bool {
	stored, _ := b.ckpt.Raw(f.name)
	return slices.Equal(stored.Shape, []int64{int64(b.Experts.Count), int64(f.inputs), int64(f.each * f.outputs)})
}

// findFused lists a tensor's matrices expert by expert.
func (b *builder) findFused(f fused) (parts []linear) {
	count, outputs := b.Experts.Count, f.each*f.outputs
	var quantized []device.Matrix
	if b.err == nil {
		m := quant.Module{Name: f.name, Class: quant.Experts, Rows: outputs, Cols: f.inputs, Transposed: f.transposed}
		quantized, b.err = b.quants.FindExperts(b.withAliases(m), count, f.each == 2)
	}
	if method := b.Quantization.Method; quantized != nil && f.alternating && method != "mxfp4" {
		b.err = fmt.Errorf("%s is quantised by %q, which is not supported in a %s model; use a release in MXFP4 or bf16", f.name, method, b.Type)
	}
	for _, m := range quantized {
		b.foundQuantized(m)
		parts = append(parts, linear{matrix: m})
	}
	if parts != nil {
		return parts
	}

	rows, cols := outputs, f.inputs
	if f.transposed {
		rows, cols = cols, rows
	}
	all := b.findMatrix(f.name, count, rows, cols)
	if b.err != nil {
		return make([]linear, count*f.each)
	}
	for e := range count {
		expert := b.quantize(linear{matrix: all.RowRange(e*rows, (e+1)*rows), transposed: f.transposed}, layerGroup)
		for i := range f.each {
			if f.alternating {
				parts = append(parts, expert.everyOther(i))
			} else {
				parts = append(parts, expert.outputs(i*f.outputs, (i+1)*f.outputs))
			}
		}
	}
	return parts
}

// findFusedBiases gives each of findFused's parts its bias. Only a real run reads them.
func (b *builder) findFusedBiases(f fused, parts []linear) {
	stored := b.findTable(f.name+"_bias", b.Experts.Count, f.each*f.outputs)
	if !b.loading() {
		return
	}
	all := b.widen(stored)
	for i := range parts {
		bias := all[i*f.outputs:][:f.outputs]
		if f.alternating {
			bias = make([]float32, f.outputs)
			for j := range bias {
				bias[j] = all[(i/2*f.outputs+j)*2+i%2]
			}
		}
		parts[i].bias = device.HostTensor(device.Dense(device.F32, 1, f.outputs), device.Raw(bias))
	}
}

// everyOther is the part that gives the even outputs, or the odd. l has an even number of them, and no bias.
func (l linear) everyOther(first int) linear {
	l = l.outputs(first, l.outputCount()-1+first)
	switch m := &l.matrix; {
	case l.quantized():
		*m = quant.EveryOtherRow(*m)
	case l.transposed:
		l.spaced = true
	default:
		*m = device.DenseMatrix(evenRows(m.Data))
	}
	return l
}

// evenRows views rows 0, 2 and so on.
func evenRows(t device.Tensor) device.Tensor {
	t.Rows, t.Stride = (t.Rows+1)/2, 2*t.Stride
	return t
}
