package device

import (
	"math"
	"math/rand/v2"
	"sync"
)

const (
	// noiseBytes holds the rows of any vocabulary, noiseStep apart.
	noiseBytes = 8 << 20
	noiseStep  = 16
	// noiseDeviation is that with which Transformers initialises weights.
	noiseDeviation = 0.02
)

// noises has a HostMemory for each Type and each Code that has been asked for.
var noises sync.Map

// Noise is a matrix of random numbers, for timing. Its rows are overlapping windows of one short
// vector, so it takes no memory of its own. It starts at the given window, and has at most 2^18 rows.
func Noise(f Format, rows, cols, first int) Matrix {
	t, width := f.Type, cols
	if f.Quantized() {
		t, width = E4M3, f.Code.Bytes(cols)
	}
	windows := Tensor{Shape: Shape{t, rows, width, noiseStep / t.Size()}, Mem: noiseOf(f), Offset: first % (1 << 17) * noiseStep}
	m := Matrix{Format: f, Rows: rows, Cols: cols, Data: windows, Overlapping: windows}
	if f.Quantized() {
		m.Data, m.Source = Tensor{}, noiseSource{windows}
	}
	return m
}

func noiseOf(f Format) HostMemory {
	key := Format{Type: f.Type, Code: f.Code}
	if known, ok := noises.Load(key); ok {
		return known.(HostMemory)
	}
	noise, seed := make(HostMemory, noiseBytes), rand.NewChaCha8([32]byte{})
	t, deviation := f.Type, noiseDeviation
	if f.Code == FP8 {
		t, deviation = E4M3, levelDeviations[FP8]
	}
	if t == 0 {
		_, _ = seed.Read(noise) // it cannot fail
	} else {
		values, rng := make([]float32, noiseBytes/t.Size()), rand.New(seed)
		for i := range values {
			values[i] = float32(deviation * rng.NormFloat64())
		}
		Narrow(noise, values, t)
	}
	known, _ := noises.LoadOrStore(key, noise)
	return known.(HostMemory)
}

// levelDeviations is about the standard deviation of each code's levels in the noise.
var levelDeviations = map[Code]float64{Int8: 74, FP8: 64, Int4: 4.6, FP4: 2.9}

type noiseSource struct{ windows Tensor }

// Read implements Source. Every scale is the same power of 2, which any type of scale holds.
func (s noiseSource) Read(b *Band, row, col int) {
	code := b.Format.Code
	scale := math.Exp2(math.Round(math.Log2(noiseDeviation / levelDeviations[code])))
	for r := range b.Rows {
		codes, scales, zeros := b.Row(r)
		copy(codes, s.windows.Row(row + r)[col*code.Bits()/8:])
		if b.Cols*code.Bits()%8 != 0 {
			codes[len(codes)-1] &= 0xf
		}
		for i := range scales {
			scales[i] = float32(scale)
		}
		for i := range zeros {
			zeros[i] = Midpoint
		}
	}
}
