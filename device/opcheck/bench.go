package opcheck

import (
	"fmt"
	"math"
	"math/rand/v2"

	"lockstep/device"
)

func seededRNG(seed uint64) *rand.Rand { return rand.New(rand.NewPCG(seed, 2)) }

var dtypes = []device.DType{device.F32, device.F16, device.BF16}

// unit is the relative rounding error of a type.
var unit = map[device.DType]float64{device.F32: 0x1p-24, device.F16: 0x1p-11, device.BF16: 0x1p-8}

// leastNormal is where the rounding error stops shrinking, for the type whose range the cases leave.
var leastNormal = map[device.DType]float64{device.F16: 0x1p-14}

// bench is one run of a case on a device.
type bench struct {
	d     device.Device
	rng   *rand.Rand
	worst float64
}

// abort is the panic that ends a case early. Case.Run recovers it.
type abort struct{ err error }

// failf ends the case. A wrong answer that has no size counts as infinitely wrong.
func (b *bench) failf(format string, args ...any) {
	if b.worst <= 1 {
		b.worst = math.Inf(1)
	}
	panic(abort{&Mismatch{fmt.Sprintf(format, args...)}})
}

// within reports whether got is within slack of want, and keeps the worst error.
func (b *bench) within(got float32, want, slack float64) bool {
	off := math.Abs(float64(got) - want)
	if off != 0 {
		b.worst = max(b.worst, off/slack)
	}
	return off <= slack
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
	if err != nil {
		panic(abort{err})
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
			if g := got.row(r + 1)[c+margin]; !b.within(g, value, slack) {
				b.failf("%s: row %d, column %d of %d x %d %s is %v, want %v within %.2g", name, r, c, rows, cols, t, g, value, slack)
			}
		}
	}
}
