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

// e4m3ToF16 fills register to with E4M3 numbers, divided by 256, as float16s. It keeps NaN, and overwrites register spare.
func (s isa) e4m3ToF16(from Mem, to, spare int) {
	halves, carried := s.v(to), s.v(spare)
	VPMOVSXBW(from, halves)
	VPSLLW(U8(7), halves, halves)
	// The highest bit of the exponent now repeats the sign. The sum has it too, unless NaN carries into it.
	VPADDW(bits(0x00800080), halves, carried)
	if s == avx2 {
		VPAND(bits(0x40004000), carried, carried)
		VPXOR(carried, halves, halves)
	} else {
		VPTERNLOGD(U8(0x78), bits(0x40004000), carried, halves) // halves ^ carried & that bit
	}
}

// e4m3PairToF32 is e4m3ToF32 for register to and the next, and keeps NaN.
func (s isa) e4m3PairToF32(from Mem, to int) {
	s.e4m3ToF16(from, to, to+1)
	if s == avx2 {
		VEXTRACTI128(U8(1), s.v(to), s.half(to+1))
	} else {
		VEXTRACTI64X4(U8(1), s.v(to), s.half(to+1))
	}
	VCVTPH2PS(s.half(to), s.v(to))
	VCVTPH2PS(s.half(to+1), s.v(to+1))
}

// e4m3Fields is what e4m3ToBF16 wants in a register.
func e4m3Fields() Mem { return bits(0x07f007f0) }

// e4m3ToBF16 is e4m3ToF32 for 32 numbers, into bf16. Register fields holds e4m3Fields. It overwrites register spare and K1.
// Keeping NaN takes one more instruction.
func e4m3ToBF16(from Mem, to, spare, fields int, keepNaN bool) {
	codes, result := avx512.v(spare), avx512.v(to)
	VPMOVSXBW(from, codes)
	// K1 marks the codes that are looked up: the subnormals, or the 16 from NaN on if 127 wraps around to 0.
	if keepNaN {
		VPADDW(bits(0x00010001), codes, result)
		VPTESTNMW(bits(0x00700070), result, reg.K1)
	} else {
		VPTESTNMW(bits(0x00780078), codes, reg.K1)
	}
	VPSLLW(U8(4), codes, result)
	VPTERNLOGD(U8(0xea), bits(0x38003800), avx512.v(fields), result) // result & fields | the exponent's bias
	VPERMW(e4m3Table(), codes, reg.K1, result)
	VPTERNLOGD(U8(0xf8), bits(0x80008000), codes, result) // result | codes & sign
}

var e4m3Entries *Mem

// e4m3Table has 32 bf16 numbers, for a code's low five bits: the 16 smallest, which are evenly spaced, and then NaNs.
func e4m3Table() Mem {
	if e4m3Entries == nil {
		e4m3Entries = new(GLOBL("e4m3Table", RODATA|NOPTR))
		for i := range 16 {
			DATA(2*i, U16(math.Float32bits(float32(i)*0x1p-17)>>16))
		}
		for i := 16; i < 32; i++ {
			DATA(2*i, U16(0x7fc0))
		}
	}
	return *e4m3Entries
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
