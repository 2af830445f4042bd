package main

import (
	"strings"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// fp8Rows emits the kernel that rounds keys and values for an FP8 cache. f is fp8, or a half of a pair.
func (s isa) fp8Rows(f format) {
	s.begin("fp8Rows"+strings.TrimPrefix(string(f), string(fp8)), "(dst *byte, ldd int, x *float32, ldx, rows, n int, scale float32)")
	s.splat("scale", param)
	VMOVUPS(float(448), s.v(param2))
	dst, xs, rows := arg("dst"), arg("x"), arg("rows")
	Label("row")
	s.each(func(p part) {
		VMOVUPS(p.of(xs, 4), s.v(val))
		VDIVPS(s.v(param), s.v(val), s.v(val))
		s.roundToE4M3()
		if f == fp8 {
			s.storeBytes(val, p.of(dst, 1))
			return
		}
		to := p.of(dst, 2)
		VPMOVDW(s.v(val), y(val))
		if f == firstOfPair {
			VPAND(bits(0x00ff00ff), y(val), y(val))
		} else {
			VPSLLW(U8(8), y(val), y(val))
			VMOVUPS(bits(0x00ff00ff), y(tmp))
			VPTERNLOGD(U8(0xf8), to, y(tmp), y(val)) // val | tmp & to
		}
		VMOVUPS(y(val), to)
	})
	ADDQ(arg("ldd"), dst)
	nextRow(xs, rows)
}

// widenFP8 emits the kernel that widens a piece of an FP8 cache to f16 or bf16.
func (s isa) widenFP8(f format) {
	const line = 64
	s.begin("widenFP8To"+string(f), "(dst, piece, ahead *byte)")
	dst, piece, ahead, i := arg("dst"), arg("piece"), arg("ahead"), GP64()
	if f == bf16 {
		VMOVUPS(e4m3Fields(), s.v(param))
	}
	XORQ(i, i)
	Label("line")
	PREFETCHT0(Mem{Base: ahead, Index: i, Scale: 1})
	for first := 0; first < line; first += 2 * s.lanes {
		p := part{first: first, index: i}
		if f == bf16 {
			e4m3ToBF16(p.of(piece, 1), val, tmp, param, true)
		} else {
			s.e4m3ToF16(p.of(piece, 1), val, tmp)
		}
		VMOVUPS(s.v(val), p.of(dst, 2))
	}
	ADDQ(U8(line), i)
	CMPQ(i, U32(panelCols*panelCols))
	JLT(LabelRef("line"))
	end()
}

// roundToE4M3 turns register val into codes, read as signed bytes. Register param2 holds the largest number.
// It overwrites tmp and tmp2.
func (s isa) roundToE4M3() {
	value, size, power := s.v(val), s.v(tmp), s.v(tmp2)
	VANDPS(bits(0x7fffffff), value, size)
	VMINPS(size, s.v(param2), size) // in this order it keeps a NaN
	VPMINUD(float(480), size, size) // which then becomes the number that its code would stand for

	// Float32s near 2^20 times a number's power of two lie as far apart as E4M3s near the number. So
	// the sum rounds, and its low bits count steps. Subnormals have the steps of the least normal numbers.
	VANDPS(bits(0x7f800000), size, power)
	VMAXPS(float(0x1p-6), power, power)
	VMULPS(float(0x1p20), power, power)
	VADDPS(power, size, size)
	VPSUBD(power, size, size)
	// Each higher power of two comes eight codes later.
	VPSUBD(float(0x1p14), power, power)
	VPSRLD(U8(20), power, power)
	VPADDD(power, size, size)

	VPSRAD(U8(31), value, value)
	VPSLLD(U8(7), value, value)
	VORPS(size, value, value)
}
