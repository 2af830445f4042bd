package device

import (
	"cmp"
	"fmt"
)

// Code is the kind of small number that a quantised weight stores. Each code stands for a level.
type Code uint8

// The codes. Their numbers are part of a stored job's identity, so new ones go at the end.
const (
	// Int8 is a signed byte.
	Int8 Code = iota + 1
	// FP8 is a byte of type E4M3 that is not NaN.
	FP8
	// Int4 is a nibble. Its level is the nibble less a zero point.
	Int4
	// FP4 is a nibble of a sign and an E2M1 magnitude: 0, 0.5, 1, 1.5, 2, 3, 4 or 6.
	FP4
)

// Bits is the width of one code.
func (c Code) Bits() int {
	if c == Int4 || c == FP4 {
		return 4
	}
	return 8
}

// Bytes is the size of n codes that follow each other.
func (c Code) Bytes(n int) int { return (n*c.Bits() + 7) / 8 }

func (c Code) String() string { return [...]string{"none", "int8", "fp8", "int4", "fp4"}[c] }

// Midpoint is the zero point of Int4 in a format without Zeros.
const Midpoint = 8

var fp4Levels = [16]float32{0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6}

// Level is what a code stands for, before it is scaled. Only Int4 has a zero point.
func (c Code) Level(code, zero byte) float32 {
	switch c {
	case Int8:
		return float32(int8(code))
	case FP8:
		return fromE4M3[code]
	case Int4:
		return float32(int(code) - int(zero))
	}
	return fp4Levels[code]
}

// Format is how a weight's numbers are stored. A dense format has only a Type. In a quantised one,
// a number is the level of its code, times the scale of its group, times its Matrix's Global.
// Matrices can be stacked into one weight if their formats are equal.
type Format struct {
	Type DType // of a dense format's numbers

	Code Code
	// Group is how many consecutive numbers of a row share a scale. It may be any positive number,
	// and a row's last group may be short. 0 is the whole row.
	Group int
	// Scale is a type that holds every scale exactly. Any DType may be.
	Scale DType
	// Zeros says that each group of Int4 has a zero point of its own, from 0 to 16.
	Zeros bool
	// Inputs, unless it is 0, lets a device that gains by it round the layer's inputs: Int8 to steps of
	// 1/127 of their row's largest, or finer; FP8 to E4M3 with that largest at 448, or finer; FP4 in either way.
	// A device that was asked for float32 never does.
	Inputs Code
}

// Quantized reports whether the format has codes and scales.
func (f Format) Quantized() bool { return f.Code != 0 }

// Groups is the number of scales in a row of a quantised format.
func (f Format) Groups(cols int) int {
	if f.Group == 0 {
		return 1
	}
	return (cols + f.Group - 1) / f.Group
}

// GroupOf is the number of the group that holds a column.
func (f Format) GroupOf(col int) int { return col / cmp.Or(f.Group, col+1) }

// Bytes is the size of a matrix with its scales and zero points, without padding.
func (f Format) Bytes(rows, cols int) int {
	if !f.Quantized() {
		return rows * cols * f.Type.Size()
	}
	perGroup := f.Scale.Size()
	if f.Zeros {
		perGroup++
	}
	return rows * (f.Code.Bytes(cols) + f.Groups(cols)*perGroup)
}

func (f Format) String() string {
	if !f.Quantized() {
		return f.Type.String()
	}
	s := fmt.Sprintf("%s with %s scales", f.Code, f.Scale)
	if f.Zeros {
		s += " and zero points"
	}
	if f.Group > 0 {
		s += fmt.Sprintf(" in groups of %d", f.Group)
	}
	if f.Inputs != 0 {
		s += fmt.Sprintf(" for %s inputs", f.Inputs)
	}
	return s
}
