package device

import (
	"math"

	"github.com/x448/float16"
)

// Widen converts the elements of type t in src to float32, exactly.
func Widen(dst []float32, src []byte, t DType) {
	switch t {
	case F32:
		copy(Raw(dst), src)
	case F16:
		for i, v := range View[uint16](src) {
			dst[i] = float16.Frombits(v).Float32()
		}
	case BF16:
		for i, v := range View[uint16](src) {
			dst[i] = math.Float32frombits(uint32(v) << 16)
		}
	case E4M3:
		for i, v := range src {
			dst[i] = fromE4M3[v]
		}
	case E8M0:
		for i, v := range src {
			dst[i] = fromE8M0(v)
		}
	}
}

// Narrow converts src to elements of type t, rounding to nearest even. E4M3 saturates, and E8M0 keeps only the exponent.
func Narrow(dst []byte, src []float32, t DType) {
	half := View[uint16](dst)
	switch t {
	case F32:
		copy(dst, Raw(src))
	case F16:
		for i, v := range src {
			half[i] = float16.Fromfloat32(v).Bits()
		}
	case BF16:
		for i, v := range src {
			half[i] = toBF16(v)
		}
	case E4M3:
		for i, v := range src {
			dst[i] = toE4M3(v)
		}
	case E8M0:
		for i, v := range src {
			dst[i] = byte(math.Float32bits(v) >> 23)
		}
	}
}

// toBF16 flushes subnormals to zero as VCVTNEPS2BF16 does, so that a scalar
// tail and a vector body round alike.
func toBF16(v float32) uint16 {
	const sign, exponent, quiet = 0x8000_0000, 0x7f80_0000, 0x40
	bits := math.Float32bits(v)
	switch {
	case bits&^sign > exponent:
		return uint16(bits>>16) | quiet
	case bits&exponent == 0:
		return uint16(bits & sign >> 16)
	}
	return uint16((bits + 0x7fff + bits>>16&1) >> 16)
}
