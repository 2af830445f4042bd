package main

import (
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// These widen small numbers on their way from memory to a register. Each is exact, but for a
// power of two that the caller folds into a scale. None makes a subnormal, which some processors are slow with.

// half is the register that holds as many 16-bit numbers as register i holds float32s.
func (s isa) half(i int) reg.Register {
	if s == avx2 {
		return x(i)
	}
	return y(i)
}

// e4m3ToF32 fills register to with E4M3 numbers, divided by 256. The code of NaN gives 480/256.
func (s isa) e4m3ToF32(from Mem, to int) {
	// With a zero between the sign and the exponent it is a float16, also if it is subnormal.
	VPMOVSXBW(from, s.half(to))
	VPSLLW(U8(7), s.half(to), s.half(to))
	VANDPS(bits(0xbf80bf80), s.half(to), s.half(to))
	VCVTPH2PS(s.half(to), s.v(to))
}

// e4m3Fields is what e4m3ToBF16 wants in a register.
func e4m3Fields() Mem { return bits(0x07f007f0) }

// e4m3ToBF16 is e4m3ToF32 for 32 numbers, into bf16. Register fields holds e4m3Fields. It overwrites register spare and K1.
func e4m3ToBF16(from Mem, to, spare, fields int) {
	codes, result := avx512.v(spare), avx512.v(to)
	VPMOVSXBW(from, codes)
	VPSLLW(U8(4), codes, result)
	VPTERNLOGD(U8(0xea), bits(0x38003800), avx512.v(fields), result) // result & fields | the exponent's bias
	VPTESTNMW(bits(0x00780078), codes, reg.K1)
	VPERMW(e4m3Subnormals(), codes, reg.K1, result)
	VPTERNLOGD(U8(0xf8), bits(0x80008000), codes, result) // result | codes & sign
}

var subnormals *Mem

// e4m3Subnormals is a table of 32 bf16 numbers, which starts with the eight whose exponent is 0.
func e4m3Subnormals() Mem {
	if subnormals == nil {
		subnormals = new(GLOBL("e4m3Subnormals", RODATA|NOPTR))
		for i := range 32 {
			DATA(2*i, U16(math.Float32bits(float32(i%8)*0x1p-17)>>16))
		}
	}
	return *subnormals
}

// int8ToF32 fills register to with signed bytes.
func (s isa) int8ToF32(from Mem, to int) {
	VPMOVSXBD(from, s.v(to))
	VCVTDQ2PS(s.v(to), s.v(to))
}

// int8ToBF16 fills register to with 32 signed bytes, times 2^16. It overwrites register spare.
func int8ToBF16(from Mem, to, spare int) {
	high, low := avx512.v(to), avx512.v(spare)
	VPMOVSXBW(from, high)
	VPSLLD(U8(16), high, low)
	VANDPS(bits(0xffff0000), high, high)
	VCVTDQ2PS(low, low)
	VCVTDQ2PS(high, high)
	VPSRLD(U8(16), low, low)
	VORPS(low, high, high)
}
