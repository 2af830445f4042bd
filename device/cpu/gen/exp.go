package main

import (
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// expFloor is the exponent at and below which expSum gives 0. It keeps
// subnormal numbers, which some processors multiply slowly, out of attention.
const expFloor = -64

// powerOfTwo is a polynomial, highest power first, for 2^x from -1/2 to 1/2. It is a minimax fit of the
// ratio that is exact at 0: within 1e-7, or for a result in bf16 within 1.1e-4.
func powerOfTwo(result format) []float32 {
	if result == bf16 {
		return []float32{0.0550089329, 0.242210969, 0.693282902, 1}
	}
	return []float32{0.00132647273, 0.00967151299, 0.0555073358, 0.240222424, 0.693147004, 1}
}

// polynomial sets register dst to a polynomial of register of.
func (s isa) polynomial(dst, of int, coefficients []float32) {
	VMOVUPS(float(coefficients[0]), s.v(dst))
	for _, c := range coefficients[1:] {
		VFMADD213PS(float(c), s.v(of), s.v(dst))
	}
}

// exp2 sets register val to 2 to the power of register tmp, if that lies between -120 and 120. It overwrites tmp2
// and tmp3. These kernels are bound by the length of their chains of instructions, and base 2 has the shortest.
// AVX-512 may give a mask, outside which val is zero.
func (s isa) exp2(result format, mask ...Op) {
	const nearest = U8(8)
	whole := s.v(tmp2)
	if s == avx2 {
		VROUNDPS(nearest, s.v(tmp), whole)
	} else {
		VRNDSCALEPS(nearest, s.v(tmp), whole)
	}
	VSUBPS(whole, s.v(tmp), s.v(tmp3))
	s.polynomial(val, tmp3, powerOfTwo(result))
	if s == avx2 {
		VCVTPS2DQ(whole, whole)
		VPSLLD(U8(23), whole, whole)
		VPADDD(whole, s.v(val), s.v(val))
	} else if len(mask) > 0 {
		VSCALEFPS_Z(whole, s.v(val), mask[0], s.v(val))
	} else {
		VSCALEFPS(whole, s.v(val), s.v(val))
	}
}

// splatBase2 fills register i with what a factor of e's exponent is for 2's.
func (s isa) splatBase2(name string, i int) {
	s.splat(name, i)
	VMULPS(float(math.Log2E), s.v(i), s.v(i))
	VMINPS(float(math.MaxFloat32), s.v(i), s.v(i))
}

func (s isa) expSum() {
	s.begin("expSum", "(dst, x *float32, n int, top, by float32) float32")
	s.splat("top", param)
	s.splatBase2("by", param2)
	s.exponentiate(f32, arg("dst"), arg("x"))
	ret()
}

// exponentiate sets dst, of format f, to 2^((xs - register param) * register param2),
// and leaves its sum before rounding in register 0.
func (s isa) exponentiate(f format, dst, xs reg.Register) {
	const floor = poison
	VMOVUPS(float(expFloor*math.Log2E), s.v(floor))
	s.sum(func(p part) {
		VMOVUPS(p.of(xs, 4), s.v(tmp))
		VSUBPS(s.v(param), s.v(tmp), s.v(tmp))
		VMULPS(s.v(param2), s.v(tmp), s.v(tmp))
		if s == avx2 {
			s.exp2(f)
			s.keepIfLess(val, s.v(floor), s.v(tmp), tmp2)
		} else {
			VCMPPS(lessOrdered, s.v(tmp), s.v(floor), reg.K1)
			s.exp2(f, reg.K1)
		}
		VMOVAPS(s.v(val), s.v(tmp))
		s.store(f, tmp, p.of(dst, f.size()))
	})
}
