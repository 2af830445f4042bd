package devicetest

import (
	"fmt"
	"math"

	"lockstep/device"
)

// shapes are rows, outputs and inputs on both sides of every tile and block size.
var shapes = [][3]int{
	{1, 1, 1}, {1, 32, 64}, {2, 33, 7}, {3, 16, 33}, {5, 47, 129}, {7, 64, 390}, {11, 31, 2},
	{12, 65, 31}, {13, 96, 17}, {25, 17, 801}, {150, 40, 35}, {301, 33, 9}, {4, 0, 8}, {4, 40, 0},
	{1, 35, 264}, {8, 20, 1032}, {3, 9, 3200},
}

// dot also returns how far float32 sums may stray from it.
func dot(a, b []float32) (sum, slack float64) {
	for i := range a {
		term := float64(a[i]) * float64(b[i])
		sum, slack = sum+term, slack+math.Abs(term)
	}
	return sum, slack * 1e-6
}

// layer is a device.Linear and the values of its matrices.
type layer struct {
	device.Linear
	w, up matrix
}

func (b *bench) layer(t device.DType, outputs, inputs int, a device.Activation, bias bool) layer {
	l := layer{Linear: device.Linear{Activation: a}, w: b.random(t, outputs, inputs)}
	l.Parts = device.DenseLinear(l.w.RowRange(0, outputs/3), l.w.RowRange(outputs/3, outputs)).Parts
	if a.Gated() {
		l.up = b.random(t, outputs, inputs)
		l.Parts = device.DenseLinear(l.w.Tensor, l.up.Tensor).Parts
	}
	if bias {
		l.Bias = b.random(device.F32, 1, outputs+l.up.Rows).values
	}
	return l
}

func geluTanh(x float64) float64 {
	return x / 2 * (1 + math.Tanh(math.Sqrt(2/math.Pi)*(x+0.044715*x*x*x)))
}

// output is one of the layer's outputs for x, and its slack.
func (l layer) output(x []float32, col int) (value, slack float64) {
	sum := func(w matrix, first int) (sum, slack float64) {
		if sum, slack = dot(x, w.row(col)); len(l.Bias) > 0 {
			bias := float64(l.Bias[first+col])
			sum, slack = sum+bias, slack+1e-6*math.Abs(bias)
		}
		return sum, slack
	}
	s, slack := sum(l.w, 0)
	switch l.Activation {
	case device.GELU:
		return s / 2 * (1 + math.Erf(s/math.Sqrt2)), 2*slack + 1e-6
	case device.GELUTanh:
		return geluTanh(s), 2*slack + 1e-6
	case device.GatedGELUTanh:
		up, upSlack := sum(l.up, l.w.Rows)
		return geluTanh(s) * up, (2*slack+1e-6)*math.Abs(up) + 2*upSlack*math.Abs(s)
	case device.GatedSiLU:
		up, upSlack := sum(l.up, l.w.Rows)
		return s / (1 + math.Exp(-s)) * up, 2 * (slack*math.Abs(up) + upSlack*math.Abs(s))
	}
	return s, slack
}

// matMul checks an activation on every shape, weight type and output type, with a bias and without.
func matMul(a device.Activation) func(*bench) {
	return func(b *bench) {
		for i, t := range dtypes {
			input := b.d.InputType(t)
			for _, s := range shapes {
				for j, out := range []device.DType{device.F32, input} {
					x, l := b.random(input, s[0], s[2]), b.layer(t, s[1], s[2], a, (i+j)%2 == 0)
					weight, err := b.d.Load(l.Linear)
					b.must(err)
					b.expect(fmt.Sprint(t, s, " with biases: ", len(l.Bias)), out, x.Rows, l.Outputs(),
						func(dst device.Tensor) { b.d.MatMul(dst, b.upload(x), weight) },
						func(r, c int) (float64, float64) { return l.output(x.row(r), c) })
				}
			}
		}
	}
}

// loadViews loads some columns of a matrix that starts at an odd address, as one in a mapped file may.
func loadViews(b *bench) {
	const lo, hi = 3, 60
	for _, t := range dtypes {
		x, w := b.random(b.d.InputType(t), 2, hi-lo), b.random(t, 21, 67)
		view := device.HostTensor(w.Shape, append([]byte{0}, w.Mem.(device.HostMemory)...))
		view.Offset = 1
		weight, err := b.d.Load(device.DenseLinear(view.ColRange(lo, hi)))
		b.must(err)
		b.expect(t.String(), device.F32, x.Rows, w.Rows,
			func(dst device.Tensor) { b.d.MatMul(dst, b.upload(x), weight) },
			func(r, c int) (float64, float64) { return dot(x.row(r), w.row(c)[lo:hi]) })
	}
}

func selectRows(b *bench) {
	draws := []device.Draw{{Row: 0}, {Row: 3}, {Row: 8}}
	b.d.Stage(&device.Batch{Tokens: make([]int32, 9), Draws: draws})
	for _, t := range []device.DType{device.F32, b.d.InputType(device.BF16)} {
		src := b.random(t, 9, 21)
		b.expect("select", t, len(draws), src.Cols,
			func(dst device.Tensor) { b.d.Select(dst, b.upload(src)) },
			func(r, c int) (float64, float64) { return float64(src.row(draws[r].Row)[c]), 0 })
	}
}
