package quant

import (
	"cmp"

	"lockstep/device"
)

// Common is the smallest format that holds the numbers of both a and b exactly. If no quantised one does, it is of type dense.
func Common(a, b device.Format, dense device.DType) device.Format {
	if a == b {
		return a
	}
	f := device.Format{Code: commonCode(a.Code, b.Code), Group: gcd(a.Group, b.Group), Scale: a.Scale}
	if f.Code == 0 {
		return device.Format{Type: dense}
	}
	if a.Scale != b.Scale {
		f.Scale = device.F32
	}
	f.Zeros = f.Code == device.Int4 && (a.Zeros || b.Zeros)
	if a.Code == b.Code && a.Inputs == b.Inputs {
		f.Inputs = a.Inputs
	}
	return f
}

// commonCode has every level of both codes, or is 0. Either kind of byte has every level of either kind of nibble.
func commonCode(a, b device.Code) device.Code {
	switch {
	case a == b:
		return a
	case a == 0 || b == 0 || a.Bits() == 8 && b.Bits() == 8:
		return 0
	case a == device.FP8 || b == device.FP8:
		return device.FP8
	}
	return device.Int8
}

// gcd takes 0, a whole row, to be a multiple of every group.
func gcd(a, b int) int {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}

// Convert gives a prepared matrix a format that Common made of its own. Only a dense one takes memory.
func Convert(m device.Matrix, f device.Format) device.Matrix {
	if m.Format == f {
		return m
	}
	if !f.Quantized() {
		return dequantized(m, f.Type)
	}
	s := &recoded{inner: m}
	converted := device.Matrix{Format: f, Rows: m.Rows, Cols: m.Cols, Source: s, Global: m.Global}
	if f.Inputs != 0 {
		converted.InputScale = m.InputScale
	}
	if m.Format.Code == f.Code {
		return converted
	}
	factor := float32(1)
	if m.Format.Code == device.FP4 && f.Code == device.Int8 {
		factor = 2 // which makes its levels whole
		converted.Global = cmp.Or(m.Global, 1) / factor
	}
	for zero := range s.bytes {
		for code := range s.bytes[zero] {
			level := factor * m.Format.Code.Level(byte(code), byte(zero))
			if f.Code == device.Int8 {
				s.bytes[zero][code] = byte(int8(level))
			} else {
				device.Narrow(s.bytes[zero][code:], []float32{level}, device.E4M3)
			}
		}
	}
	return converted
}

func dequantized(m device.Matrix, t device.DType) device.Matrix {
	const band = 32
	shape := device.Dense(t, m.Rows, m.Cols)
	data, values := make([]byte, shape.Bytes()), make([]float32, band*m.Cols)
	for first := 0; first < m.Rows; first += band {
		part := m.RowRange(first, min(first+band, m.Rows))
		part.Dequantize(values)
		device.Narrow(data[first*m.Cols*t.Size():], values[:part.Rows*m.Cols], t)
	}
	return device.DenseMatrix(device.HostTensor(shape, data))
}

// recoded reads a matrix with smaller groups, with zero points, or with a byte for each nibble.
type recoded struct {
	inner device.Matrix
	bytes [17][16]byte // for each zero point and nibble
}

// Read implements device.Source.
func (s *recoded) Read(b *device.Band, row, col int) {
	work := scratches.Get().(*scratch)
	defer scratches.Put(work)
	part, own := s.inner.RowRange(row, row+b.Rows).ColRange(col, col+b.Cols), &work.band
	part.Format.Group = b.Format.Group
	part.Read(own)
	copy(b.Scales, own.Scales)
	if own.Format.Code == b.Format.Code {
		copy(b.Codes, own.Codes)
		for i := copy(b.Zeros, own.Zeros); i < len(b.Zeros); i++ {
			b.Zeros[i] = device.Midpoint
		}
		return
	}
	for r := range b.Rows {
		dst, _, _ := b.Row(r)
		nibbles, _, zeros := own.Row(r)
		for c := range dst {
			zero := byte(device.Midpoint)
			if zeros != nil {
				zero = zeros[b.Format.GroupOf(c)]
			}
			dst[c] = s.bytes[zero][nibbles[c/2]>>(c%2*4)&0xf]
		}
	}
}
