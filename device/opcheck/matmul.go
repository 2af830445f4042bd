package opcheck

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

// sumError is how far float32 sums may stray, as a share of the sum of their terms' sizes.
const sumError = 1e-6

// dot also returns how far float32 sums may stray from it.
func dot(a, b []float32) (sum, slack float64) {
	for i := range a {
		term := float64(a[i]) * float64(b[i])
		sum, slack = sum+term, slack+math.Abs(term)
	}
	return sum, slack * sumError
}

// layer is a device.Linear and the numbers of its stacked parts.
type layer struct {
	device.Linear
	rows   [][]float32
	leeway float64
	// rounding, unless it is 0, is the code to which rounding may change the inputs.
	rounding device.Code
	// roundsSums says that they may be rounded to bfloat16 before the bias.
	roundsSums bool
}

func (b *bench) layer(s storage, outputs, inputs int, a device.Activation, bias bool) layer {
	w := b.weights(s, outputs, inputs)
	if a.Gated() {
		return b.layerOf(s, []device.Matrix{w, b.weights(s, outputs, inputs)}, a, bias)
	}
	return b.layerOf(s, []device.Matrix{w.RowRange(0, outputs/3), w.RowRange(outputs/3, outputs)}, a, bias)
}

func (b *bench) layerOf(s storage, parts []device.Matrix, a device.Activation, bias bool) layer {
	l := layer{Linear: device.Linear{Parts: parts, Activation: a, Input: b.d.InputType(s.model)}, leeway: b.leeway(s)}
	for _, part := range parts {
		inputs := part.Cols
		numbers := make([]float32, part.Rows*inputs)
		part.Dequantize(numbers)
		for r := range part.Rows {
			l.rows = append(l.rows, numbers[r*inputs:][:inputs])
		}
	}
	if bias {
		l.Bias = b.random(device.F32, 1, len(l.rows)).values
		for i := 0; a == device.GatedClampedSiLU && i < len(l.Bias); i++ {
			l.Bias[i] *= 12 // so that many sums pass the limits
		}
	}
	return l
}

// giving is the layer as a device may compute it for a result of a type.
func (b *bench) giving(out device.DType, l layer) layer {
	l.roundsSums = out == device.BF16 && b.d.SumType(out) == out && (l.Activation.Gated() || l.Parts[0].Format.Inputs == device.FP8)
	return l
}

// sum is a row's product with x plus its bias, and the slack of that.
func (l layer) sum(x []float32, row int) (sum, slack float64) {
	sum, slack = dot(x, l.rows[row])
	slack *= l.leeway
	if l.rounding != 0 {
		slack += roundingSlack(x, l.rows[row], l.rounding)
	}
	if l.roundsSums {
		slack += unit[device.BF16] * math.Abs(sum)
	}
	if len(l.Bias) > 0 {
		bias := float64(l.Bias[row])
		sum, slack = sum+bias, slack+1e-6*math.Abs(bias)
	}
	return sum, slack
}

func gelu(x float64) float64 { return x / 2 * (1 + math.Erf(x/math.Sqrt2)) }

func geluTanh(x float64) float64 {
	return x / 2 * (1 + math.Tanh(math.Sqrt(2/math.Pi)*(x+0.044715*x*x*x)))
}

// output is one of the layer's outputs for x, and its slack.
func (l layer) output(x []float32, col int) (value, slack float64) {
	s, slack := l.sum(x, col)
	switch l.Activation {
	case device.GELU:
		return gelu(s), 2*slack + 1e-6
	case device.GatedGELU:
		up, upSlack := l.sum(x, len(l.rows)/2+col)
		return gelu(s) * up, (2*slack+1e-6)*math.Abs(up) + 2*upSlack*math.Abs(s)
	case device.GELUTanh:
		return geluTanh(s), 2*slack + 1e-6
	case device.GatedGELUTanh:
		up, upSlack := l.sum(x, len(l.rows)/2+col)
		return geluTanh(s) * up, (2*slack+1e-6)*math.Abs(up) + 2*upSlack*math.Abs(s)
	case device.GatedClampedSiLU:
		up, upSlack := l.sum(x, len(l.rows)/2+col)
		s, up = min(s, 7), min(max(up, -7), 7)+1
		return s / (1 + math.Exp(-1.702*s)) * up, 2*slack*math.Abs(up) + (2*upSlack+1e-6)*math.Abs(s)
	case device.GatedSiLU:
		up, upSlack := l.sum(x, len(l.rows)/2+col)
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
					b.checkMatMul(dense(t), out, s, a, (i+j)%2 == 0)
				}
			}
		}
	}
}

// checkMatMul checks one MatMul of a shape, with weights stored as t.
func (b *bench) checkMatMul(t storage, out device.DType, shape [3]int, a device.Activation, bias bool) {
	rows, outputs, inputs := shape[0], shape[1], shape[2]
	x, l := b.inputs(t, rows, inputs), b.giving(out, b.layer(t, outputs, inputs, a, bias))
	weight, err := b.d.Load(l.Linear)
	b.must(err)
	b.expect(fmt.Sprintf("%s %v, activation %d, bias %v", t, shape, a, bias), out, rows, outputs,
		func(dst device.Tensor) { b.d.MatMul(dst, b.upload(x), weight) },
		func(r, c int) (float64, float64) { return l.output(x.row(r), c) })
}

func quickMatMul(t device.DType) func(*bench) {
	return func(b *bench) {
		b.checkMatMul(dense(t), device.F32, [3]int{5, 40, 72}, device.Identity, false)
		b.checkMatMul(dense(t), b.d.InputType(t), [3]int{5, 40, 72}, device.Identity, false)
	}
}

// quickActivations has widths that suit vectors, and odd ones.
func quickActivations(t device.DType) func(*bench) {
	return func(b *bench) {
		out := b.d.InputType(t)
		b.checkMatMul(dense(t), out, [3]int{5, 20, 72}, device.GatedSiLU, false)
		b.checkMatMul(dense(t), out, [3]int{5, 7, 72}, device.GatedSiLU, true)
		b.checkMatMul(dense(t), out, [3]int{5, 8, 72}, device.GELU, true)
		b.checkMatMul(dense(t), out, [3]int{5, 7, 72}, device.GELUTanh, true)
		b.checkMatMul(dense(t), out, [3]int{5, 8, 72}, device.GatedGELUTanh, false)
		b.checkMatMul(dense(t), out, [3]int{5, 8, 72}, device.GatedGELU, false)
	}
}

// quickGEMV has few rows of many inputs, as a step that decodes has.
func quickGEMV(t device.DType) func(*bench) {
	return func(b *bench) {
		b.checkMatMul(dense(t), device.F32, [3]int{8, 9, 1032}, device.GatedSiLU, true)
		b.checkMatMul(dense(t), device.F32, [3]int{1, 17, 256}, device.Identity, false)
		b.checkMatMul(dense(t), device.F32, [3]int{2, 7, 256}, device.GatedGELUTanh, false)
		b.checkMatMul(dense(t), device.F32, [3]int{2, 7, 256}, device.GatedGELU, true)
	}
}

// loadViews loads some columns of a matrix that starts at an odd address, as one in a mapped file may.
func loadViews(b *bench) {
	const lo, hi = 3, 60
	for _, t := range dtypes {
		x, w := b.random(b.d.InputType(t), 2, hi-lo), b.random(t, 21, 67)
		view := device.HostTensor(w.Shape, append([]byte{0}, w.Mem.(device.HostMemory)...))
		view.Offset = 1
		weight, err := b.d.Load(device.Linear{Parts: []device.Matrix{device.DenseMatrix(view).ColRange(lo, hi)}})
		b.must(err)
		b.expect(t.String(), device.F32, x.Rows, w.Rows,
			func(dst device.Tensor) { b.d.MatMul(dst, b.upload(x), weight) },
			func(r, c int) (float64, float64) { return dot(x.row(r), w.row(c)[lo:hi]) })
	}
}
