package device

import "fmt"

// Format is how a weight's numbers are stored. It is no DType: a format may pack its numbers in
// blocks that share a scale, so that one number has neither a size nor an address.
type Format uint8

// The formats. The zero Format is invalid.
const (
	DenseF32 Format = iota + 1
	DenseF16
	DenseBF16
)

var formats = [...]struct {
	dtype                DType
	blockRows, blockCols int
}{
	DenseF32:  {F32, 1, 1},
	DenseF16:  {F16, 1, 1},
	DenseBF16: {BF16, 1, 1},
}

// Type is the type of the numbers that a matrix in this format stands for.
func (f Format) Type() DType { return formats[f].dtype }

// Block is the shape of the numbers that are stored together. A matrix may be cut only between blocks.
func (f Format) Block() (rows, cols int) { return formats[f].blockRows, formats[f].blockCols }

func (f Format) String() string { return f.Type().String() }

// Matrix is a weight on the host, with a row for each output. Like a Tensor, it is a view.
type Matrix struct {
	Format     Format
	Rows, Cols int
	// Data holds the numbers. In a dense format it has the matrix's shape, and the format's Type.
	Data Tensor
}

// DenseMatrix views a host tensor as a matrix in the dense format of its type.
func DenseMatrix(t Tensor) Matrix {
	for _, f := range []Format{DenseF32, DenseF16, DenseBF16} {
		if f.Type() == t.Type {
			return Matrix{Format: f, Rows: t.Rows, Cols: t.Cols, Data: t}
		}
	}
	panic(fmt.Sprintf("device: no dense format holds %s", t.Type))
}

// RowRange views rows lo to hi-1, which are whole blocks.
func (m Matrix) RowRange(lo, hi int) Matrix {
	unit, _ := m.Format.Block()
	checkCut(lo, hi, m.Rows, unit)
	m.Rows = hi - lo
	m.Data = m.Data.RowRange(lo, hi)
	return m
}

// ColRange views columns lo to hi-1, which are whole blocks.
func (m Matrix) ColRange(lo, hi int) Matrix {
	_, unit := m.Format.Block()
	checkCut(lo, hi, m.Cols, unit)
	m.Cols = hi - lo
	m.Data = m.Data.ColRange(lo, hi)
	return m
}

// checkCut allows a short block at the end.
func checkCut(lo, hi, total, unit int) {
	if lo%unit != 0 && lo != total || hi%unit != 0 && hi != total {
		panic(fmt.Sprintf("device: %d:%d of %d cuts a block of %d", lo, hi, total, unit))
	}
}

// Dequantize sets dst to the numbers of a row. It defines each format: every device's kernels are tested against it.
func (m Matrix) Dequantize(dst []float32, row int) {
	Widen(dst[:m.Cols], m.Data.Row(row), m.Format.Type())
}
