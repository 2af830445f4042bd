package opcheck

import (
	"fmt"
	"math"

	"lockstep/device"
)

// Formats are quantised formats as checkpoints have them. Between them they have every code, type of scale and rounding of inputs.
var Formats = []device.Format{
	{Code: device.Int8, Scale: device.BF16},
	{Code: device.Int8, Scale: device.F32, Inputs: device.Int8},
	{Code: device.Int8, Group: 64, Scale: device.F16, Inputs: device.Int8},
	{Code: device.FP8, Scale: device.F16},
	{Code: device.FP8, Scale: device.F32, Inputs: device.FP8},
	{Code: device.FP8, Group: 128, Scale: device.BF16, Inputs: device.FP8},
	{Code: device.Int4, Group: 32, Scale: device.BF16},
	{Code: device.Int4, Group: 128, Scale: device.F16, Zeros: true},
	{Code: device.Int4, Scale: device.F32, Zeros: true},
	{Code: device.Int4, Group: 128, Scale: device.F16, Zeros: true, Inputs: device.Int8},
	{Code: device.FP4, Group: 32, Scale: device.E8M0},
	{Code: device.FP4, Group: 16, Scale: device.E4M3, Inputs: device.FP4},
}

// storage is how a layer's weights are stored, in a model whose other matrices are of type model.
type storage struct {
	device.Format
	model device.DType
}

func dense(t device.DType) storage { return storage{device.Format{Type: t}, t} }

func (s storage) String() string {
	if s.Quantized() {
		return fmt.Sprintf("%s, beside %s", s.Format, s.model)
	}
	return s.Format.String()
}

// plainSource is a quantised matrix with a byte for each code.
type plainSource struct {
	format       device.Format
	cols         int
	codes, zeros []byte
	scales       []float32
}

func (s *plainSource) Read(b *device.Band, row, col int) {
	clear(b.Codes)
	for r := range b.Rows {
		codes, scales, zeros := b.Row(r)
		for c, code := range s.codes[(row+r)*s.cols+col:][:b.Cols] {
			bit := c * s.format.Code.Bits()
			codes[bit/8] |= code << (bit % 8)
		}
		for j := range scales {
			at := (row+r)*s.format.Groups(s.cols) + s.format.GroupOf(col+j*b.Format.Group)
			scales[j] = s.scales[at]
			if s.format.Zeros {
				zeros[j] = s.zeros[at]
			}
		}
	}
}

// RandomMatrix is a matrix in a quantised format, with every code equally likely and numbers of about 1.
// Its Global differs from seed to seed.
func RandomMatrix(f device.Format, rows, cols int, seed uint64) device.Matrix {
	rng := seededRNG(seed)
	s := &plainSource{format: f, cols: cols, codes: make([]byte, rows*cols), zeros: make([]byte, rows*f.Groups(cols))}
	for i := range s.codes {
		if s.codes[i] = byte(rng.IntN(1 << f.Code.Bits())); f.Code == device.FP8 && s.codes[i]&0x7f == 0x7f {
			s.codes[i] = 0
		}
	}
	for i := range s.zeros {
		s.zeros[i] = byte(rng.IntN(17))
	}
	typical := map[device.Code]float64{device.Int8: 0x1p-6, device.FP8: 0x1p-7, device.Int4: 0x1p-2, device.FP4: 0x1p-2}[f.Code]
	s.scales = newMatrix(f.Scale, rows, f.Groups(cols), func(int) float32 { return float32(typical * math.Exp2(3*rng.Float64()-2)) }).values
	m := device.Matrix{Format: f, Rows: rows, Cols: cols, Source: s}
	if f.Code == device.FP4 {
		m.Global = 0.5 + rng.Float32()
	}
	return m
}

// weights is a random matrix.
func (b *bench) weights(s storage, rows, cols int) device.Matrix {
	if s.Quantized() {
		return RandomMatrix(s.Format, rows, cols, b.rng.Uint64())
	}
	return device.DenseMatrix(b.random(s.Type, rows, cols).Tensor)
}

// inputStep is the scale of the first row of exactInputs.
const inputStep = 0x1p-6

// inputs is a random input for weights stored as s. If a device may round it, that changes nothing.
func (b *bench) inputs(s storage, rows, cols int) matrix {
	if s.Inputs == 0 {
		return b.random(b.d.InputType(s.model), rows, cols)
	}
	return b.exactInputs(s, rows, cols, func(row int) float32 { return inputStep / float32(int(1)<<(row%3)) })
}

// exactInputs holds levels of s.Inputs times each row's step. Every eighth is the largest level,
// so a device finds that step in whatever groups it rounds.
func (b *bench) exactInputs(s storage, rows, cols int, step func(row int) float32) matrix {
	largest := float32(127)
	if s.Inputs != device.Int8 {
		largest = device.MaxE4M3
	}
	return newMatrix(b.d.InputType(s.model), rows, cols, func(i int) float32 {
		var level float32
		switch {
		case i%cols%8 == 0:
			level = largest * float32(1-2*b.rng.IntN(2))
		case s.Inputs == device.Int8:
			level = float32(b.rng.IntN(255) - 127)
		case s.Inputs == device.FP8:
			level = float32((b.rng.IntN(31) - 15) << b.rng.IntN(5))
		default: // either rounding may serve
			level = largest * float32(b.rng.IntN(3)-1)
		}
		return level * step(i/cols)
	})
}

// quantizedShapes are rows, outputs and inputs on both sides of the groups, and of the kernels' tiles and slices.
var quantizedShapes = [][3]int{
	{1, 1, 1}, {2, 33, 7}, {3, 16, 33}, {5, 47, 129}, {7, 64, 390}, {12, 65, 256}, {13, 32, 576},
	{25, 17, 1800}, {150, 48, 128}, {4, 0, 8}, {4, 40, 0}, {1, 35, 264}, {8, 32, 1024},
}

// quantizedMatMul checks a format on every shape. The models' types, the activations and the biases take turns.
func quantizedMatMul(f device.Format) func(*bench) {
	return func(b *bench) {
		activations := []device.Activation{device.Identity, device.GatedSiLU, device.Identity, device.GELU}
		for i, shape := range quantizedShapes {
			for j, t := range dtypes {
				out := []device.DType{device.F32, b.d.InputType(t)}[(i+j)%2]
				b.checkMatMul(storage{f, t}, out, shape, activations[(i+j)%len(activations)], (i+j)%3 == 0)
			}
		}
	}
}

// quantizedExperts checks a format's experts, on rows and on slots.
func quantizedExperts(f device.Format) func(*bench) {
	return func(b *bench) {
		for i, c := range [][4]int{{5, 1, 160, 24}, {3, 40, 128, 64}, {4, 9, 37, 33}} {
			spec := device.RouterSpec{Experts: c[0], Chosen: 2, MaxRows: c[1]}
			quickExperts(storage{f, dtypes[len(dtypes)-1-i]}, spec, c[2], c[3])(b)
		}
	}
}

// quantizedViews loads shards whose edges cut groups and bytes.
func quantizedViews(b *bench) {
	for i, f := range Formats {
		s := storage{f, dtypes[i%len(dtypes)]}
		whole := b.weights(s, 21, 300)
		numbers := make([]float32, whole.Rows*whole.Cols)
		whole.Dequantize(numbers)
		for _, cut := range [][2]int{{3, 60}, {96, 288}, {136, 300}} {
			x := b.inputs(s, 2, cut[1]-cut[0])
			view := whole.RowRange(2, 21).ColRange(cut[0], cut[1])
			weight, err := b.d.Load(device.Linear{Parts: []device.Matrix{view}, Input: x.Type})
			b.must(err)
			b.expect(fmt.Sprint(s, cut), device.F32, x.Rows, view.Rows,
				func(dst device.Tensor) { b.d.MatMul(dst, b.upload(x), weight) },
				func(r, c int) (float64, float64) {
					sum, slack := dot(x.row(r), numbers[(2+c)*whole.Cols+cut[0]:])
					return sum, slack * b.leeway(s)
				})
		}
	}
}

// leeway is how many times the error of float32 sums is allowed. A device may round each of a quantised weight's numbers to its input's type.
func (b *bench) leeway(s storage) float64 {
	input := b.d.InputType(s.model)
	if !s.Quantized() {
		if input == device.F32 {
			return 1
		}
		return 4 // tensor cores truncate their sums, and each generation differently
	}
	if s.Inputs == device.FP8 && input != device.F32 {
		return 2 + fp8SumError/sumError
	}
	return 2 + unit[input]/sumError
}

// roundedInputs checks ordinary inputs within what rounding them may cost, and inputs under a checkpoint's own scale.
func roundedInputs(b *bench) {
	const rows, outputs, inputs = 40, 48, 256
	for _, f := range Formats {
		if f.Inputs == 0 {
			continue
		}
		s := storage{f, device.BF16}
		l := b.layer(s, outputs, inputs, device.Identity, false)
		weight, err := b.d.Load(l.Linear)
		b.must(err)
		x := b.random(l.Input, rows, inputs)
		clear(x.row(1))
		clear(x.Row(1))
		b.expect(s.String(), device.F32, rows, outputs,
			func(dst device.Tensor) { b.d.MatMul(dst, b.upload(x), weight) },
			func(r, c int) (float64, float64) {
				value, slack := l.output(x.row(r), c)
				return value, slack + roundingSlack(x.row(r), l.rows[c], f.Inputs)
			})

		if f.Inputs == device.FP4 {
			continue
		}
		l.Parts[0].InputScale, l.Parts[1].InputScale = inputStep/4, inputStep
		weight, err = b.d.Load(l.Linear)
		b.must(err)
		x = b.exactInputs(s, rows, inputs, func(int) float32 { return inputStep })
		b.expect("static "+s.String(), device.F32, rows, outputs,
			func(dst device.Tensor) { b.d.MatMul(dst, b.upload(x), weight) },
			func(r, c int) (float64, float64) { return l.output(x.row(r), c) })
	}
}

// roundingSlack is five standard deviations of what rounding x to a code does to its product with w.
func roundingSlack(x, w []float32, to device.Code) float64 {
	var largest, variance float64
	for _, v := range x {
		largest = max(largest, math.Abs(float64(v)))
	}
	for i, v := range x {
		step := largest / 127
		switch to {
		case device.FP8:
			step = math.Abs(float64(v)) / 8
		case device.FP4:
			step = max(step, math.Abs(float64(v))/8)
		}
		variance += step * step * float64(w[i]) * float64(w[i]) / 12
	}
	return 5 * math.Sqrt(variance)
}

// quantizedEmbed looks tokens up in a quantised weight, as a model does whose head is tied to its embedding.
func quantizedEmbed(b *bench) {
	const vocab, width = 37, 136
	tokens := []int32{0, 36, 31, 32, 7}
	b.d.Stage(&device.Batch{Tokens: tokens, Spans: []device.Span{{Count: len(tokens)}}})
	for i, f := range Formats {
		b.checkQuantizedEmbed(storage{f, dtypes[i%len(dtypes)]}, vocab, width, tokens)
	}
}

// checkQuantizedEmbed looks up the tokens, which are those of the staged batch.
func (b *bench) checkQuantizedEmbed(s storage, vocab, width int, tokens []int32) {
	l := b.layer(s, vocab, width, device.Identity, false)
	weight, err := b.d.Load(l.Linear)
	b.must(err)
	b.expect(s.String(), device.F32, len(tokens), width,
		func(dst device.Tensor) { b.d.Embed(dst, device.Embedding{Weight: weight}, device.Tensor{}) },
		func(r, c int) (float64, float64) {
			value := float64(l.rows[tokens[r]][c])
			return value, 4 * unit[device.F32] * math.Abs(value)
		})
}

func quantizedCases() []Case {
	cases := []Case{thorough("Quantized/views", quantizedViews), thorough("Quantized/rounded inputs", roundedInputs), thorough("Quantized/Embed", quantizedEmbed)}
	for _, f := range Formats {
		cases = append(cases, thorough("Quantized/MatMul/"+f.String(), quantizedMatMul(f)), thorough("Quantized/Experts/"+f.String(), quantizedExperts(f)))
	}
	return cases
}
