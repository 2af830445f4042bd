// Package devicetest holds every device to the same cases: odd sizes, guarded
// outputs, and answers worked out in float64 straight from each op's definition.
package devicetest

import (
	"math"
	"math/rand/v2"
	"testing"

	"lockstep/device"
)

// The suite's batches stay within these limits.
const (
	MaxRows    = 4096
	MaxDraws   = 3000
	MaxContext = 2048
)

// Run checks every op. open returns a fresh device, which the suite closes.
func Run(t *testing.T, open func(t *testing.T) device.Device) {
	for name, check := range map[string]func(*bench){
		"MatMul": matMul(device.Identity), "Gated": matMul(device.GatedSiLU), "GELU": matMul(device.GELU), "GELUTanh": matMul(device.GELUTanh),
		"GatedGELUTanh": matMul(device.GatedGELUTanh),
		"Experts":       experts, "DamagedRoutes": damagedRoutes, "Pool": pool, "Window": window, "Bidirectional": bidirectional, "HeadNorm": headNorm,
		"Embed": embed, "AddNorm": addNorm, "Select": selectRows,
		"Attention": attention, "Greedy": greedy, "Frequencies": frequencies, "NotFinite": notFinite,
		"LoadViews": loadViews, "LongAttention": longAttention, "NarrowAttention": narrowAttention, "LargeVocabulary": largeVocabulary,
		"Pass": pass, "SteadyState": steadyState, "Adjustments": adjustments, "PendingToken": pendingToken,
	} {
		t.Run(name, func(t *testing.T) {
			b := &bench{T: t, d: open(t), rng: newRNG()}
			defer func() { b.must(b.d.Close()) }()
			check(b)
		})
	}
}

func newRNG() *rand.Rand { return rand.New(rand.NewPCG(1, 2)) }

var dtypes = []device.DType{device.F32, device.F16, device.BF16}

// unit is the relative rounding error of a type.
var unit = map[device.DType]float64{device.F32: 0x1p-24, device.F16: 0x1p-11, device.BF16: 0x1p-8}

// leastNormal is where the rounding error stops shrinking, for the type whose range the cases leave.
var leastNormal = map[device.DType]float64{device.F16: 0x1p-14}

type bench struct {
	*testing.T
	d   device.Device
	rng *rand.Rand
}

// matrix is a host matrix of values that its type holds exactly.
type matrix struct {
	device.Tensor
	values []float32
}

func (m matrix) row(r int) []float32 { return m.values[r*m.Cols:][:m.Cols] }

func newMatrix(t device.DType, rows, cols int, value func(i int) float32) matrix {
	s := device.Dense(t, rows, cols)
	m := matrix{device.HostTensor(s, make([]byte, s.Bytes())), make([]float32, rows*cols)}
	for i := range m.values {
		m.values[i] = value(i)
	}
	device.Narrow(m.Mem.(device.HostMemory), m.values, t)
	device.Widen(m.values, m.Mem.(device.HostMemory), t)
	return m
}

func (b *bench) random(t device.DType, rows, cols int) matrix {
	return newMatrix(t, rows, cols, func(int) float32 { return float32(b.rng.NormFloat64()) })
}

func (b *bench) must(err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

func (b *bench) alloc(s device.Shape) device.Tensor {
	t, err := b.d.Alloc(s)
	b.must(err)
	return t
}

func (b *bench) upload(m matrix) device.Tensor {
	t := b.alloc(device.Padded(m.Type, m.Rows, m.Cols))
	b.d.Write(t, m.Mem.(device.HostMemory))
	return t
}

func (b *bench) download(t device.Tensor) matrix {
	m := newMatrix(t.Type, t.Rows, t.Cols, func(int) float32 { return 0 })
	b.d.Read(m.Mem.(device.HostMemory), t)
	b.must(device.Sync(b.d))
	device.Widen(m.values, m.Mem.(device.HostMemory), t.Type)
	return m
}

// expect runs an op that fills dst, and compares each element with want, within
// its slack and the rounding to dst's type. Nothing around dst may change.
func (b *bench) expect(name string, t device.DType, rows, cols int, op func(dst device.Tensor), want func(r, c int) (value, slack float64)) {
	b.Helper()
	const guard, margin = 12288, 32
	whole := b.upload(newMatrix(t, rows+2, cols+2*margin, func(int) float32 { return guard }))
	op(whole.RowRange(1, rows+1).ColRange(margin, margin+cols))
	got := b.download(whole)
	for r := -1; r <= rows; r++ {
		for c := -margin; c < cols+margin; c++ {
			value, slack := float64(guard), 0.0
			if r >= 0 && r < rows && c >= 0 && c < cols {
				value, slack = want(r, c)
				slack += unit[t] * max(math.Abs(value)+slack, leastNormal[t])
			}
			if g := float64(got.row(r + 1)[c+margin]); !(math.Abs(g-value) <= slack) {
				b.Fatalf("%s: row %d, column %d of %d x %d %s is %v, want %v within %.2g", name, r, c, rows, cols, t, g, value, slack)
			}
		}
	}
}
