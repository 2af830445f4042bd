package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// round emits the kernel that rounds a row of inputs of format f to bytes.
func (s isa) round(f format) {
	s.begin("round"+string(f), "(dst, x *byte, total, n int, byLargest, least float32, offset int)")
	dst, xs, left := arg("dst"), arg("x"), arg("total")
	load := func(p part) {
		if f == f32 {
			VMOVUPS(p.of(xs, 4), s.v(val))
			return
		}
		VPMOVZXWD(p.of(xs, 2), s.v(val))
		VPSLLD(U8(16), s.v(val), s.v(val))
	}

	Label("group")
	// The loops read n, so a short last group goes there.
	n := arg("n")
	CMPQ(n, left)
	CMOVQGT(left, n)
	MOVQ(n, slot("n"))

	// As integers, sizes are in order, with NaN the largest.
	s.zero(0)
	s.zero(1)
	s.each(func(p part) {
		load(p)
		VANDPS(bits(0x7fffffff), s.v(val), s.v(val))
		VPMAXSD(s.v(val), s.v(p.acc), s.v(p.acc))
	})
	s.fold(VPMAXSD)
	VMULSS(slot("byLargest"), x(0), x(0))
	VADDSS(slot("least"), x(0), x(0))
	VMOVSS(x(0), Mem{Base: dst, Index: n, Scale: 1, Disp: 4})
	VMOVSS(float(1), x(1))
	VDIVSS(x(0), x(1), x(0))
	VBROADCASTSS(x(0), s.v(param))

	s.zero(0)
	s.zero(1)
	s.each(func(p part) {
		load(p)
		VMULPS(s.v(param), s.v(val), s.v(val))
		VMINPS(float(127), s.v(val), s.v(val))
		VMAXPS(float(-127), s.v(val), s.v(val))
		VCVTPS2DQ(s.v(val), s.v(val))
		VPADDD(s.v(val), s.v(p.acc), s.v(p.acc))
		s.storeBytes(val, p.of(dst, 1).Offset(4))
	})
	s.fold(VPADDD)
	sum := GP64()
	VMOVD(x(0), sum.As32())
	IMULQ(slot("offset"), sum)
	NEGQ(sum)
	MOVL(sum.As32(), Mem{Base: dst})

	LEAQ(Mem{Base: dst, Index: n, Scale: 1, Disp: 8}, dst)
	LEAQ(Mem{Base: xs, Index: n, Scale: uint8(f.size())}, xs)
	SUBQ(n, left)
	JGT(LabelRef("group"))
	end()
}

// storeBytes writes the small integers in register i as signed bytes. It may overwrite that register and tmp.
func (s isa) storeBytes(i int, to Mem) {
	if s == avx512 {
		VPMOVDB(s.v(i), to)
		return
	}
	VEXTRACTI128(U8(1), y(i), x(tmp))
	VPACKSSDW(x(tmp), x(i), x(i))
	VPACKSSWB(x(i), x(i), x(i))
	VMOVQ(x(i), to)
}
