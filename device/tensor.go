package device

import (
	"fmt"
	"unsafe"
)

// DType is the type of a tensor's elements.
type DType uint8

// The element types. The zero DType is invalid.
const (
	F32 DType = iota + 1
	F16
	BF16
	// E4M3 is a float of one byte. It has no infinity, and ends at MaxE4M3.
	E4M3
	// E8M0 is a byte s that stands for 2^(s-127).
	E8M0
)

// Size is the width of one element in bytes. It panics for a type that is not listed above.
func (t DType) Size() int {
	switch t {
	case F32:
		return 4
	case F16, BF16:
		return 2
	case E4M3, E8M0:
		return 1
	}
	panic("device: size of an unknown DType")
}

func (t DType) String() string {
	switch t {
	case F32:
		return "float32"
	case F16:
		return "float16"
	case BF16:
		return "bfloat16"
	case E4M3:
		return "float8_e4m3"
	case E8M0:
		return "float8_e8m0"
	}
	return fmt.Sprintf("DType(%d)", uint8(t))
}

// Shape is the layout of a row-major matrix.
type Shape struct {
	Type       DType
	Rows, Cols int
	Stride     int // elements from the start of one row to the next; at least Cols
}

// Dense is the shape whose rows follow each other without a gap.
func Dense(t DType, rows, cols int) Shape { return Shape{t, rows, cols, cols} }

// Padded is the shape for activations. Each row is padded to a multiple of 32
// elements, so that kernels may read whole vectors, and never to a multiple of
// 1 KiB, at which the rows of a tile would compete for one cache set. Rows that
// are whole cache lines of a GPU, which have 128 bytes, stay so.
func Padded(t DType, rows, cols int) Shape {
	stride := (cols + 31) &^ 31
	if stride*t.Size()%1024 == 0 {
		stride += 128 / t.Size()
	}
	return Shape{t, rows, cols, stride}
}

// Bytes is the size of an allocation of this shape.
func (s Shape) Bytes() int { return s.Rows * s.Stride * s.Type.Size() }

// Memory is an allocation. Only the device or group that made it knows what it is.
type Memory interface {
	// Len is the size in bytes.
	Len() int
}

// HostMemory is Memory that this process can address.
type HostMemory []byte

// Len implements Memory.
func (m HostMemory) Len() int { return len(m) }

// Tensor is a view of a matrix in Memory. It is a small value; copies share the memory.
type Tensor struct {
	Shape
	Mem    Memory
	Offset int // of the first element, in bytes
}

// HostTensor views data, which it does not copy, as a matrix.
func HostTensor(s Shape, data []byte) Tensor { return Tensor{Shape: s, Mem: HostMemory(data)} }

// RowRange views rows lo to hi-1.
func (t Tensor) RowRange(lo, hi int) Tensor {
	if lo < 0 || hi < lo || hi > t.Rows {
		panic(fmt.Sprintf("device: rows %d:%d of %d", lo, hi, t.Rows))
	}
	t.Offset += lo * t.Stride * t.Type.Size()
	t.Rows = hi - lo
	return t
}

// ColRange views columns lo to hi-1.
func (t Tensor) ColRange(lo, hi int) Tensor {
	if lo < 0 || hi < lo || hi > t.Cols {
		panic(fmt.Sprintf("device: columns %d:%d of %d", lo, hi, t.Cols))
	}
	t.Offset += lo * t.Type.Size()
	t.Cols = hi - lo
	return t
}

// Flat views a dense tensor as one row.
func (t Tensor) Flat() Tensor {
	if t.Stride != t.Cols {
		panic("device: Flat of a padded tensor")
	}
	t.Shape = Dense(t.Type, 1, t.Rows*t.Cols)
	return t
}

// Row is the bytes of row r of a tensor in HostMemory.
func (t Tensor) Row(r int) []byte {
	size := t.Type.Size()
	start := t.Offset + r*t.Stride*size
	return t.Mem.(HostMemory)[start : start+t.Cols*size]
}

// Scalar is an element that View and Raw can reinterpret.
type Scalar interface {
	~uint8 | ~uint16 | ~uint32 | ~int32 | ~uint64 | ~float32
}

// View reinterprets bytes as elements without copying.
func View[T Scalar](b []byte) []T {
	var zero T
	if len(b) < int(unsafe.Sizeof(zero)) {
		return nil // a *T there could reach past the allocation
	}
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/int(unsafe.Sizeof(zero)))
}

// Raw reinterprets elements as bytes without copying.
func Raw[T Scalar](s []T) []byte {
	var zero T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(zero)))
}
