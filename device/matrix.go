package device

import (
	"cmp"
	"fmt"
	"slices"

	"lockstep/device/internal/intmath"
)

// Matrix is a weight on the host, with a row for each output. Like a Tensor, it is a view.
type Matrix struct {
	Format     Format
	Rows, Cols int
	// Data holds the numbers of a dense format, in the matrix's shape.
	Data Tensor

	// Source holds those of a quantised format. The view starts at its row FirstRow and column FirstCol.
	Source             Source
	FirstRow, FirstCol int
	// Global multiplies every scale. 0 stands for 1.
	Global float32
	// InputScale, unless it is 0, is the checkpoint's scale for inputs that are rounded to the
	// Format's Inputs, if those are Int8 or FP8. Of stacked matrices the largest counts. Experts find their own.
	InputScale float32

	// Overlapping is set only in a whole matrix from Noise. It views the numbers or the codes, which a device may copy by itself.
	Overlapping Tensor
}

// Source reads a quantised matrix, however a checkpoint lays it out.
type Source interface {
	// Read fills b, which is not empty, with the part that starts at any row and column. The scale and zero point of
	// b's group j are those of column col + j*b.Format.Group. It may be called concurrently.
	Read(b *Band, row, col int)
}

// Band is some rows of a quantised matrix, in the one layout that every device loads from.
type Band struct {
	Format     Format
	Rows, Cols int
	// Codes has Format.Code.Bytes(Cols) bytes for each row. The low nibble comes first, and a spare one is 0.
	Codes []byte
	// Scales has Format.Groups(Cols) for each row, without the Matrix's Global.
	Scales []float32
	// Zeros has as many if the Format has Zeros, and is otherwise empty.
	Zeros []byte
}

// Row is the codes, scales and zero points of row r.
func (b *Band) Row(r int) (codes []byte, scales []float32, zeros []byte) {
	width, groups := b.Format.Code.Bytes(b.Cols), b.Format.Groups(b.Cols)
	if b.Format.Zeros {
		zeros = b.Zeros[r*groups:][:groups]
	}
	return b.Codes[r*width:][:width], b.Scales[r*groups:][:groups], zeros
}

// DenseMatrix views a host tensor as a matrix in the dense format of its type.
func DenseMatrix(t Tensor) Matrix {
	return Matrix{Format: Format{Type: t.Type}, Rows: t.Rows, Cols: t.Cols, Data: t}
}

// RowRange views rows lo to hi-1.
func (m Matrix) RowRange(lo, hi int) Matrix {
	checkRange(lo, hi, m.Rows)
	m.Rows, m.Overlapping = hi-lo, Tensor{}
	if m.Format.Quantized() {
		m.FirstRow += lo
	} else {
		m.Data = m.Data.RowRange(lo, hi)
	}
	return m
}

// ColRange views columns lo to hi-1. If lo cuts a group, the view has smaller groups, which repeat the scales.
func (m Matrix) ColRange(lo, hi int) Matrix {
	checkRange(lo, hi, m.Cols)
	m.Cols, m.Overlapping = hi-lo, Tensor{}
	if !m.Format.Quantized() {
		m.Data = m.Data.ColRange(lo, hi)
		return m
	}
	m.FirstCol += lo
	if m.Format.Group > 0 {
		m.Format.Group = intmath.GCD(m.Format.Group, lo)
	}
	return m
}

func checkRange(lo, hi, total int) {
	if lo < 0 || hi < lo || hi > total {
		panic(fmt.Sprintf("device: %d:%d of a matrix's %d", lo, hi, total))
	}
}

// Read sets b, whose memory it reuses, to all of a quantised matrix. Read a few dozen rows at a time, through RowRange.
func (m Matrix) Read(b *Band) {
	f := m.Format
	b.Format, b.Rows, b.Cols = f, m.Rows, m.Cols
	b.Codes = resize(b.Codes, m.Rows*f.Code.Bytes(m.Cols))
	b.Scales = resize(b.Scales, m.Rows*f.Groups(m.Cols))
	b.Zeros = b.Zeros[:0]
	if f.Zeros {
		b.Zeros = resize(b.Zeros, len(b.Scales))
	}
	if len(b.Codes) == 0 {
		clear(b.Scales)
		clear(b.Zeros)
		return
	}
	m.Source.Read(b, m.FirstRow, m.FirstCol)
}

func resize[T any](s []T, n int) []T { return slices.Grow(s[:0], n)[:n] }

// Dequantize sets dst to the matrix's numbers, row after row. It defines each format: every device's kernels are tested against it.
func (m Matrix) Dequantize(dst []float32) {
	f := m.Format
	if !f.Quantized() {
		for r := range m.Rows {
			Widen(dst[r*m.Cols:][:m.Cols], m.Data.Row(r), f.Type)
		}
		return
	}
	var b Band
	m.Read(&b)
	for r := range m.Rows {
		codes, scales, zeros := b.Row(r)
		for c := range m.Cols {
			code, zero, group := codes[c*f.Code.Bits()/8], byte(Midpoint), f.GroupOf(c)
			if f.Code.Bits() == 4 {
				code = code >> (c % 2 * 4) & 0xf
			}
			if f.Zeros {
				zero = zeros[group]
			}
			dst[r*m.Cols+c] = f.Code.Level(code, zero) * (scales[group] * cmp.Or(m.Global, 1))
		}
	}
}
