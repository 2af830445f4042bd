package main

import (
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// formulas writes a kernel for each device.Formula.
func (s isa) formulas() {
	s.formula("Scaled", func(Mem) { VMULPS(s.v(param), s.v(val), s.v(val)) })
	s.formula("ScaledSum", func(y Mem) {
		VADDPS(y, s.v(val), s.v(val))
		VMULPS(s.v(param), s.v(val), s.v(val))
	})
	s.formula("Product", func(y Mem) { VMULPS(y, s.v(val), s.v(val)) })
	s.formula("SigmoidGate", s.sigmoidGate)
	s.softCap()
}

const formulaSignature = "(dst, x, y *float32, n int, by float32)"

// formula writes a kernel whose emit turns x, in register val, into the result. Register param holds by.
func (s isa) formula(name string, emit func(y Mem)) {
	s.begin("formula"+name, formulaSignature)
	s.splat("by", param)
	s.eachElement(emit)
}

func (s isa) eachElement(emit func(y Mem)) {
	dst, xs, ys := arg("dst"), arg("x"), arg("y")
	s.each(func(p part) {
		VMOVUPS(p.of(xs, 4), s.v(val))
		emit(p.of(ys, 4))
		VMOVUPS(s.v(val), p.of(dst, 4))
	})
	end()
}

func (s isa) sigmoidGate(y Mem) {
	VMOVAPS(s.v(val), s.v(param2))
	VMOVUPS(y, s.v(tmp))
	VMULPS(float(-math.Log2E), s.v(tmp), s.v(tmp))
	s.onePlusExp2()
	VDIVPS(s.v(val), s.v(param2), s.v(val))
}

// softCap uses that tanh u is e / (e + 2), where e is exp(2u) - 1. The polynomial for that
// leaves out its constant 1, so that a small x keeps its digits under a large cap.
func (s isa) softCap() {
	const least, most, nearest = 0, 1, U8(8)
	s.begin("formulaSoftCap", formulaSignature)
	s.splat("by", param)
	VMOVUPS(float(2*math.Log2E), s.v(param2))
	VDIVPS(s.v(param), s.v(param2), s.v(param2))
	VMOVUPS(float(-40), s.v(least))
	VMOVUPS(float(40), s.v(most))
	s.eachElement(func(Mem) {
		exponent, whole, e := s.v(tmp), s.v(tmp2), s.v(val)
		VMULPS(s.v(param2), s.v(val), exponent)
		VMAXPS(exponent, s.v(least), exponent) // in this order they keep a NaN
		VMINPS(exponent, s.v(most), exponent)
		if s == avx2 {
			VROUNDPS(nearest, exponent, whole)
		} else {
			VRNDSCALEPS(nearest, exponent, whole)
		}
		VSUBPS(whole, exponent, exponent)
		coefficients := powerOfTwo(f32)
		s.polynomial(val, tmp, coefficients[:len(coefficients)-1])
		VMULPS(exponent, e, e)

		// With p for 2^whole, e becomes e*p + (p - 1).
		VCVTPS2DQ(whole, whole)
		VPSLLD(U8(23), whole, whole)
		VPADDD(float(1), whole, whole)
		VSUBPS(float(1), whole, s.v(tmp3))
		VFMADD213PS(s.v(tmp3), whole, e)

		VADDPS(float(2), e, s.v(tmp3))
		VDIVPS(s.v(tmp3), e, e)
		VMULPS(s.v(param), e, e)
	})
}
