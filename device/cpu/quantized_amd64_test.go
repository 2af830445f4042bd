package cpu

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"lockstep/device"
	"lockstep/device/opcheck"
)

// product multiplies the rows of x, which are float32, by a matrix, with inputs of type input.
func product(t *testing.T, k kernels, o Options, m device.Matrix, input device.DType, x []float32) []float32 {
	t.Helper()
	d := newDevice(k, o)
	defer d.Close()
	rows := len(x) / m.Cols
	w, err := d.Load(device.Linear{Parts: []device.Matrix{m}, Input: input})
	if err != nil {
		t.Fatal(err)
	}
	in, _ := d.Alloc(device.Padded(input, rows, m.Cols))
	out, _ := d.Alloc(device.Padded(device.F32, rows, m.Rows))
	narrowed, result := make([]byte, len(x)*input.Size()), make([]float32, rows*m.Rows)
	device.Narrow(narrowed, x, input)
	d.Write(in, narrowed)
	d.MatMul(out, in, w)
	d.Read(device.Raw(result), out)
	return result
}

func normal(n int) []float32 {
	rng, v := rand.New(rand.NewPCG(5, 6)), make([]float32, n)
	for i := range v {
		v[i] = float32(rng.NormFloat64())
	}
	return v
}

// eachArithmetic runs a test with every set of assembly kernels that this processor has, on the inputs that suit it.
func eachArithmetic(t *testing.T, test func(t *testing.T, k kernels, input device.DType)) {
	for _, name := range allKernels[:3] {
		t.Run(name, func(t *testing.T) {
			k, input := needKernels(t, name), device.F32
			if k.dot != nil {
				input = device.BF16
			}
			for _, integer := range integerKernels(name != "avx2") {
				k.scaled[inInt8] = integer
				test(t, k, input)
			}
		})
	}
}

func TestQuantizedBitsDependOnNeitherRowsNorShards(t *testing.T) {
	const rows, outputs, inputs = 14, 45, 1700
	x := normal(rows * inputs)
	eachArithmetic(t, func(t *testing.T, k kernels, input device.DType) {
		for i, f := range opcheck.Formats {
			m := opcheck.RandomMatrix(f, outputs, inputs, 1)
			whole := product(t, k, Options{Threads: 1}, m, input, x)
			for _, n := range []int{1, 2 + i%11} {
				part := product(t, k, Options{Threads: 2}, m.RowRange(7, outputs), input, x[(rows-n)*inputs:])
				for r := range n {
					if !slices.Equal(part[r*(outputs-7):][:outputs-7], whole[(rows-n+r)*outputs+7:][:outputs-7]) {
						t.Fatalf("%s: row %d of %d differs from that of %d rows", f, r, n, rows)
					}
				}
			}
		}
	})
}

func TestQuantizedKernelsAgreeBitForBit(t *testing.T) {
	const outputs, inputs = 40, 400
	x := normal(12 * inputs)
	want := map[string][]float32{}
	eachArithmetic(t, func(t *testing.T, k kernels, input device.DType) {
		for _, f := range opcheck.Formats {
			m := opcheck.RandomMatrix(f, outputs, inputs, 2)
			for rows := 1; rows <= 12; rows++ {
				got, key := product(t, k, Options{}, m, input, x[:rows*inputs]), fmt.Sprint(f, input, rows)
				if want[key] == nil {
					want[key] = got
					plain := product(t, referenceBF16(), Options{}, m, input, x[:rows*inputs])
					compare(t, []outcome{{values: got}}, []outcome{{key, plain, 1e-4}}, false)
				}
				if !slices.Equal(got, want[key]) {
					t.Fatalf("%s: the kernel sets differ", key)
				}
			}
		}
	})
}

// uniform is a Source whose row r holds the byte r throughout, with scales of 1.
type uniform struct{}

func (uniform) Read(b *device.Band, row, _ int) {
	for r := range b.Rows {
		codes, scales, zeros := b.Row(r)
		code := byte(row + r)
		if b.Format.Code == device.FP8 && code&0x7f == 0x7f {
			code = 0
		}
		copy(codes, bytes.Repeat([]byte{code}, len(codes)))
		copy(scales, slices.Repeat([]float32{1}, len(scales)))
		copy(zeros, bytes.Repeat([]byte{16 * (code & 1)}, len(zeros)))
	}
}

// With the largest inputs throughout, a product of bytes that saturates would show too.
func TestEveryCodeIsExact(t *testing.T) {
	const inputs = 128
	x := slices.Concat(slices.Repeat([]float32{127}, inputs), slices.Repeat([]float32{-127}, inputs))
	eachArithmetic(t, func(t *testing.T, k kernels, input device.DType) {
		for _, f := range opcheck.Formats {
			m := device.Matrix{Format: f, Rows: 256, Cols: inputs, Source: uniform{}, InputScale: 1}
			numbers := make([]float32, m.Rows*inputs)
			m.Dequantize(numbers)
			got := product(t, k, Options{}, m, input, x)
			for code := range m.Rows {
				want := (numbers[code*inputs] + numbers[code*inputs+1]) * 127 * inputs / 2
				if got[code] != want || got[m.Rows+code] != -want {
					t.Fatalf("%s: code %#x gives %v and %v, want ±%v", f, code, got[code], got[m.Rows+code], want)
				}
			}
		}
	})
}

func TestRoundingHidesNoDamagedInput(t *testing.T) {
	const outputs, inputs = 32, 200
	eachArithmetic(t, func(t *testing.T, k kernels, input device.DType) {
		for _, inputScale := range []float32{0, 0.05} {
			m := opcheck.RandomMatrix(device.Format{Code: device.Int8, Scale: device.F32, Inputs: device.Int8}, outputs, inputs, 3)
			m.InputScale = inputScale
			x := normal(3 * inputs)
			x[inputs-1], x[inputs+70] = float32(math.NaN()), float32(math.Inf(-1))
			for i, v := range product(t, k, Options{}, m, input, x) {
				if finite := v-v == 0; finite != (i/outputs == 2) {
					t.Fatalf("with an input scale of %v, row %d has %v", inputScale, i/outputs, v)
				}
			}
		}
	})
}

func TestAStoredInputScaleClampsAndFloat32IgnoresIt(t *testing.T) {
	m := device.Matrix{Format: device.Format{Code: device.Int8, Scale: device.F32, Inputs: device.Int8}, Rows: 2, Cols: 3, Source: uniform{}, InputScale: 0.5}
	x := []float32{1e12, 1.125, -100}
	eachArithmetic(t, func(t *testing.T, k kernels, input device.DType) {
		if got := product(t, k, Options{}, m, input, x)[1]; got != 63.5+1-63.5 {
			t.Errorf("the sum of the rounded inputs is %v, want 1", got)
		}
		if got := product(t, k, Options{Float32: true}, m, device.F32, x)[1]; got != 1e12 {
			t.Errorf("the sum in float32 is %v, want 1e12", got)
		}
	})
}

func TestOneExpertsInputScaleDoesNotRoundAnothersInputs(t *testing.T) {
	d := newDevice(available()[0], Options{})
	defer d.Close()
	var experts []device.Linear
	for _, scale := range []float32{2, 0.02} {
		m := device.Matrix{Format: device.Format{Code: device.Int8, Scale: device.F32, Inputs: device.Int8}, Rows: 2, Cols: 3, Source: uniform{}, InputScale: scale}
		experts = append(experts, device.Linear{Parts: []device.Matrix{m}, Input: device.F32})
	}
	w, err := d.LoadExperts(experts)
	if err != nil {
		t.Fatal(err)
	}
	router, err := d.NewRouter(device.RouterSpec{Experts: 2, Chosen: 1, MaxRows: 1})
	if err != nil {
		t.Fatal(err)
	}
	row := func(values ...float32) device.Tensor {
		x, err := d.Alloc(device.Padded(device.F32, 1, len(values)))
		if err != nil {
			t.Fatal(err)
		}
		copy(floats(x, 0), values)
		return x
	}
	sums := row(0, 0)
	d.Route(router, row(0, 1), device.PerExpert{})
	d.MatMulExperts(sums, row(0.5, 0.25, 0.125), w, router)
	if got := floats(sums, 0)[1]; math.Abs(float64(got)-0.875) > 0.03 {
		t.Errorf("the second expert's inputs add up to %v, want 0.875", got)
	}
}

func TestQuantizedWeightsStayAtTheirStoredWidth(t *testing.T) {
	for _, f := range opcheck.Formats {
		d := newDevice(available()[0], Options{})
		w, err := d.Load(device.Linear{Parts: []device.Matrix{opcheck.RandomMatrix(f, 32, 2048, 4)}, Input: d.InputType(device.BF16)})
		if stored := f.Bytes(32, 2048); err != nil || w.Bytes() < stored || w.Bytes() > stored+stored/16 {
			t.Errorf("%s takes %d bytes for %d stored, with error %v", f, w.Bytes(), stored, err)
		}
		d.Close()
	}
}

// BenchmarkQuantizedMatMul is BenchmarkMatMul for each format.
func BenchmarkQuantizedMatMul(b *testing.B) {
	for _, f := range opcheck.Formats {
		b.Run(f.String(), func(b *testing.B) {
			benchmarkMatMul(b, func(outputs, inputs int) device.Matrix { return opcheck.RandomMatrix(f, outputs, inputs, 1) })
		})
	}
}
