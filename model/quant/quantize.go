package quant

import (
	"cmp"
	"math"

	"lockstep/device"
)

// Quantize views a dense tensor as a matrix of Int8 or FP8, which is computed as it is read. A group's
// largest magnitude gets the largest level, and the others the nearest. A group of 0 is a whole row.
// A transposed tensor has a row for each input.
func Quantize(dense device.Tensor, transposed bool, code device.Code, group int) device.Matrix {
	rows, cols := dense.Rows, dense.Cols
	if transposed {
		rows, cols = cols, rows
	}
	q := &quantizer{dense: dense, transposed: transposed, step: 1, cols: cols, group: cmp.Or(group, cols)}
	f := device.Format{Code: code, Group: group, Scale: device.F32, Inputs: code}
	return device.Matrix{Format: f, Rows: rows, Cols: cols, Source: q}
}

// EveryOtherRow views rows 0, 2 and so on of a matrix from Quantize.
func EveryOtherRow(m device.Matrix) device.Matrix {
	q := *m.Source.(*quantizer)
	q.first, q.step = q.first+m.FirstRow*q.step, 2*q.step
	m.Source, m.FirstRow, m.Rows = &q, 0, (m.Rows+1)/2
	return m
}

type quantizer struct {
	dense       device.Tensor
	transposed  bool
	first, step int // row r of the matrix is output first + r*step of dense
	cols, group int
}

// Read implements device.Source. It reads whole groups, so that codes do not depend on where b is cut.
func (q *quantizer) Read(b *device.Band, row, col int) {
	s := scratches.Get().(*scratch)
	defer scratches.Put(s)
	end := col + b.Cols
	lo, hi := col/q.group*q.group, min(ceilDiv(end, q.group)*q.group, q.cols)
	const batch = 32 // rows, whose numbers fill a cache line of a transposed tensor
	for first := 0; first < b.Rows; first += batch {
		rows := min(batch, b.Rows-first)
		if q.transposed {
			q.gather(s, row+first, rows, lo, hi)
		}
		for r := range rows {
			var values []float32
			if q.transposed {
				values = s.values[r*(hi-lo):][:hi-lo]
			} else {
				values = sized(&s.values, hi-lo)
				device.Widen(values, q.dense.ColRange(lo, hi).Row(q.first+(row+first+r)*q.step), q.dense.Type)
			}
			codes, scales, _ := b.Row(first + r)
			found := sized(&s.line, ceilDiv(hi-lo, q.group))
			for g := range found {
				start, stop := lo+g*q.group, min(lo+(g+1)*q.group, hi)
				from, to := max(start, col), min(stop, end)
				found[g] = scaleFor(values[start-lo:stop-lo], b.Format.Code)
				encode(codes[from-col:to-col], values[from-lo:to-lo], found[g], b.Format.Code)
			}
			for j := range scales {
				scales[j] = found[(col+j*b.Format.Group-lo)/q.group]
			}
		}
	}
}

// gather sets s.values to columns lo to hi-1 of some rows, from a transposed tensor.
func (q *quantizer) gather(s *scratch, row, rows, lo, hi int) {
	part := q.dense.ColRange(q.first+row*q.step, q.first+(row+rows-1)*q.step+1)
	values, line := sized(&s.values, rows*(hi-lo)), sized(&s.line, part.Cols)
	for c := range hi - lo {
		device.Widen(line, part.Row(lo+c), part.Type)
		for r := range rows {
			values[r*(hi-lo)+c] = line[r*q.step]
		}
	}
	s.values = values
}

// scaleFor is NaN for a group that is not finite, and 0 for one too small to divide by.
func scaleFor(values []float32, code device.Code) float32 {
	var peak uint32 // magnitudes are in the order of their bits, with NaN last
	for _, v := range values {
		peak = max(peak, math.Float32bits(v)&0x7fff_ffff)
	}
	top := float32(127)
	if code == device.FP8 {
		top = device.MaxE4M3
	}
	switch scale := math.Float32frombits(peak) / top; {
	case !finite(scale):
		return nan
	case scale < 0x1p-126:
		return 0
	default:
		return scale
	}
}

// encode rounds values over scale to the nearest level, and ties to even. It overwrites values.
func encode(codes []byte, values []float32, scale float32, code device.Code) {
	switch {
	case scale == 0 || !finite(scale):
		clear(codes)
	case code == device.Int8:
		codes = codes[:len(values)]
		for i, v := range values {
			// Float32s near 1.5 * 2^23 are whole, so the sum rounds, and its last bits are the level.
			codes[i] = byte(math.Float32bits(v/scale + 0x1.8p23))
		}
	default:
		for i := range values {
			values[i] /= scale
		}
		device.Narrow(codes, values, device.E4M3)
	}
}

var nan = float32(math.NaN())

func finite(v float32) bool { return v-v == 0 }

func ceilDiv(a, b int) int { return (a + b - 1) / b }
