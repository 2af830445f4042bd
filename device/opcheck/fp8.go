package opcheck

import (
	"fmt"
	"math"
	"slices"

	"lockstep/device"
)

// FP8Feature names the quick cases for products in which the weight and the input are both FP8.
const FP8Feature = "FP8 products"

// fp8SumError is sumError for FP8 tensor cores, with the rounding of weights to 16 bits on top. Hopper's keep about 14 bits of a short sum.
const fp8SumError = 0x1p-7

// FP8Scales is how a checkpoint shares the scales of an FP8 matrix.
type FP8Scales string

// The ways.
const (
	PerTensor  FP8Scales = "tensor"
	PerChannel FP8Scales = "channel"
	PerBlock   FP8Scales = "block" // of 128 x 128
)

// FP8Matrix is a RandomMatrix of FP8, whose inputs may be rounded to FP8.
func FP8Matrix(shared FP8Scales, rows, cols int, seed uint64) device.Matrix {
	f, together := device.Format{Code: device.FP8, Scale: device.F32, Inputs: device.FP8}, 1
	switch shared {
	case PerTensor:
		together = rows
	case PerBlock:
		f.Group, together = 128, 128
	case PerChannel:
	}
	m := RandomMatrix(f, rows, cols, seed)
	scales, groups := m.Source.(*plainSource).scales, f.Groups(cols)
	for r := range rows {
		copy(scales[r*groups:][:groups], scales[(r-r%together)*groups:])
	}
	return m
}

// fp8Layer describes a layer of FP8Matrix.
type fp8Layer struct {
	shared          FP8Scales
	model           device.DType
	outputs, inputs int
	activation      device.Activation
	bias            bool
	inputScale      float32
}

func (b *bench) loadFP8(s fp8Layer, reader device.Weight) (layer, device.Weight) {
	parts := []device.Matrix{FP8Matrix(s.shared, s.outputs, s.inputs, b.rng.Uint64())}
	if s.activation.Gated() {
		parts = append(parts, FP8Matrix(s.shared, s.outputs, s.inputs, b.rng.Uint64()))
	}
	parts[0].InputScale = s.inputScale
	l := b.layerOf(storage{parts[0].Format, s.model}, parts, s.activation, s.bias)
	l.Reader = reader
	weight, err := b.d.Load(l.Linear)
	b.must(err)
	return l, weight
}

// fp8Product checks a layer on inputs that rounding leaves as they are, whose scales differ from row to row and from block to block.
func fp8Product(s fp8Layer, rows int) func(*bench) {
	return func(b *bench) {
		l, weight := b.loadFP8(s, nil)
		exact := b.exactInputs(storage{l.Parts[0].Format, s.model}, rows, s.inputs, func(int) float32 { return inputStep })
		x := newMatrix(exact.Type, rows, s.inputs, func(i int) float32 {
			if s.inputScale != 0 {
				return exact.values[i]
			}
			return exact.values[i] / float32(int(1)<<((i/s.inputs+i%s.inputs/128)%3))
		})
		outs := []device.DType{device.F32, b.d.SumType(x.Type)}
		if s.activation != device.Identity {
			outs = []device.DType{x.Type}
		}
		for _, out := range slices.Compact(outs) {
			b.expect(fmt.Sprintf("%+v", s), out, rows, s.outputs,
				func(dst device.Tensor) { b.d.MatMul(dst, b.upload(x), weight) },
				func(r, c int) (float64, float64) { return b.giving(out, l).output(x.row(r), c) })
		}
	}
}

// hints runs a norm and an MLP in which each op names the weight after it. Each result must be what that op makes of the
// one before, within what rounding its input may cost. The next product has read it as a device left it rounded, if it did.
func hints(up fp8Layer, hidden, rows int) func(*bench) {
	return func(b *bench) {
		down, downWeight := b.loadFP8(fp8Layer{shared: up.shared, model: up.model, outputs: hidden, inputs: up.outputs}, nil)
		first, upWeight := b.loadFP8(up, downWeight)
		stream, delta := b.random(device.F32, rows, up.inputs), b.random(device.F32, rows, up.inputs)
		// Neighbouring blocks differ so much that one could not pass with the other's scale.
		gain := newMatrix(device.F32, 1, up.inputs, func(c int) float32 { return float32(b.rng.NormFloat64()) / float32(1+c/128%2*3) })
		x, added, norm := b.upload(stream), b.upload(delta), device.Norm{Gain: b.upload(gain), Eps: 1e-5, Reader: upWeight}
		normed, middle := b.alloc(device.Padded(first.Input, rows, up.inputs)), b.alloc(device.Padded(first.Input, rows, up.outputs))
		result := b.alloc(device.Padded(device.F32, rows, hidden))
		b.d.AddNorm(normed, x, added, norm)
		b.d.MatMul(middle, normed, upWeight)
		b.d.MatMul(result, middle, downWeight)

		gotNormed, gotMiddle := b.download(normed), b.download(middle)
		for r := range rows {
			sums := slices.Clone(stream.row(r))
			for c := range sums {
				sums[c] += delta.row(r)[c]
			}
			squares, _ := dot(sums, sums)
			for c, sum := range sums {
				want := float64(sum*gain.values[c]) / math.Sqrt(squares/float64(len(sums))+float64(norm.Eps))
				b.expectCell("the norm", gotNormed, r, c, want, 1e-5*math.Abs(want))
			}
		}
		b.expectRounded("the activation", gotMiddle, gotNormed, first)
		b.expectRounded("the product after it", b.download(result), gotMiddle, down)
	}
}

func (b *bench) expectCell(name string, got matrix, r, c int, want, slack float64) {
	slack += unit[got.Type] * max(math.Abs(want)+slack, leastNormal[got.Type])
	if !b.within(got.row(r)[c], want, slack) {
		b.failf("%s: row %d, column %d is %v, want %v within %.2g", name, r, c, got.row(r)[c], want, slack)
	}
}

// expectRounded holds got to the layer l of x, which a device may have rounded to FP8.
func (b *bench) expectRounded(name string, got, x matrix, l layer) {
	l.rounding = device.FP8
	for r := range got.Rows {
		for c := range got.Cols {
			want, slack := l.output(x.row(r), c)
			b.expectCell(name, got, r, c, want, slack)
		}
	}
}

// fp8Cases have the shapes that a GPU gives to its FP8 tensor cores. The products come first, so that a GPU blames a fused kernel only for its own fault.
func fp8Cases() []Case {
	const bf16, f16, silu = device.BF16, device.F16, device.GatedSiLU
	cases := []Case{
		quickFor(FP8Feature, "channel", fp8Product(fp8Layer{shared: PerChannel, model: bf16, outputs: 32, inputs: 144}, 19)),
		quickFor(FP8Feature, "static", fp8Product(fp8Layer{shared: PerTensor, model: bf16, outputs: 16, inputs: 128, inputScale: inputStep}, 17)),
		quickFor(FP8Feature, "gated", fp8Product(fp8Layer{shared: PerTensor, model: f16, outputs: 16, inputs: 512, activation: silu, bias: true}, 18)),
		quickFor(FP8Feature, "block", fp8Product(fp8Layer{shared: PerBlock, model: bf16, outputs: 144, inputs: 256}, 24)),
		quickFor(FP8Feature, "block, odd rows", fp8Product(fp8Layer{shared: PerBlock, model: bf16, outputs: 16, inputs: 640, bias: true}, 17)),
		quickFor(FP8Feature, "hints by row", hints(fp8Layer{shared: PerChannel, model: bf16, outputs: 144, inputs: 64, activation: silu}, 16, 17)),
		quickFor(FP8Feature, "hints by block", hints(fp8Layer{shared: PerBlock, model: bf16, outputs: 256, inputs: 256, activation: device.GELU}, 16, 17)),
	}
	for _, shared := range []FP8Scales{PerTensor, PerChannel, PerBlock} {
		cases = append(cases, thorough(fmt.Sprint("Quantized/FP8 by ", shared), func(b *bench) {
			for i, shape := range [][3]int{{33, 128, 384}, {64, 272, 256}, {21, 48, 4224}, {18, 40, 144}, {23, 8, 272}} {
				for j, a := range []device.Activation{device.Identity, silu, device.GELU} {
					s := fp8Layer{shared: shared, model: dtypes[1+(i+j)%2], outputs: shape[1], inputs: shape[2], activation: a, bias: (i+j)%3 == 1}
					if i%2 == 1 {
						s.inputScale = inputStep
					}
					fp8Product(s, shape[0])(b)
				}
			}
			hints(fp8Layer{shared: shared, model: bf16, outputs: 2304, inputs: 256, activation: silu, bias: true}, 16, 21)(b)
			hints(fp8Layer{shared: shared, model: f16, outputs: 32, inputs: 4224, activation: device.GELU}, 32, 20)(b)
		}))
	}
	return cases
}
