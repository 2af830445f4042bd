package main

import (
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// These kernels take a tile's rows in one call, so that the processor overlaps the latencies of short ones.

// nextRow ends a loop over rows that starts at the label "row". Each of numbers points at a float32 for each row.
func nextRow(xs, rows reg.Register, numbers ...reg.Register) {
	ADDQ(arg("ldx"), xs)
	for _, p := range numbers {
		ADDQ(U8(4), p)
	}
	DECQ(rows)
	JNE(LabelRef("row"))
	end()
}

func (s isa) maxRows() {
	s.begin("maxRows", "(tops, x *float32, ldx, rows, n int)")
	tops, xs, rows := arg("tops"), arg("x"), arg("rows")
	Label("row")
	s.greatest(xs)
	VMOVSS(Mem{Base: tops}, x(1))
	VMAXSS(x(0), x(1), x(0)) // in this order it keeps a NaN
	VMOVSS(x(0), Mem{Base: tops})
	nextRow(xs, rows, tops)
}

func (s isa) expRows(f format) {
	s.begin("expRows"+string(f), "(sums, x *float32, ldx, rows, n int, tops *float32, by float32)")
	s.splat("by", param2)
	sums, xs, rows, tops := arg("sums"), arg("x"), arg("rows"), arg("tops")
	Label("row")
	VBROADCASTSS(Mem{Base: tops}, s.v(param))
	if f == bf16 {
		s.exponentiateToBF16(xs)
	} else {
		s.exponentiate(xs, xs)
	}
	VSUBSS(x(param), x(param), x(val)) // 0, or NaN if the top is
	VADDSS(x(val), x(0), x(0))
	VMOVSS(x(0), Mem{Base: sums})
	nextRow(xs, rows, sums, tops)
}

// powerOfTwo is a polynomial, highest power first, that gives 2^x from 0 to 1 within a ratio of 1.1e-4.
var powerOfTwo = []float32{0.0782679701, 0.226307682, 0.695424348, 1}

// exponentiateToBF16 is exponentiate in place, in half the instructions, to a twentieth of bf16's rounding.
func (s isa) exponentiateToBF16(xs reg.Register) {
	const floor, by, coefficients, lessOrdered, roundDown = poison, poison + 1, poison + 2, U8(0x11), U8(9)
	VMOVUPS(float(expFloor*math.Log2E), s.v(floor))
	VMULPS(float(math.Log2E), s.v(param2), s.v(by))
	for i, c := range powerOfTwo {
		VMOVUPS(float(c), s.v(coefficients+i))
	}
	s.sum(func(p part) {
		power, fraction := s.v(tmp), s.v(tmp2)
		VMOVUPS(p.of(xs, 4), power)
		VSUBPS(s.v(param), power, power)
		VMULPS(s.v(by), power, power)
		VCMPPS(lessOrdered, power, s.v(floor), reg.K1)
		VREDUCEPS(roundDown, power, fraction)
		VMOVAPS(s.v(coefficients), s.v(val))
		for i := 1; i < len(powerOfTwo); i++ {
			VFMADD213PS(s.v(coefficients+i), fraction, s.v(val))
		}
		VSCALEFPS_Z(power, s.v(val), reg.K1, s.v(val))
		VMOVAPS(s.v(val), s.v(tmp))
		s.store(bf16, tmp, p.of(xs, 2))
	})
}

func (s isa) scaleRows(f format) {
	s.begin("scaleRows"+string(f), "(dst *byte, ldd int, x *float32, ldx, rows, n int, by *float32)")
	dst, xs, by, rows := arg("dst"), arg("x"), arg("by"), arg("rows")
	Label("row")
	VBROADCASTSS(Mem{Base: by}, s.v(param))
	s.each(func(p part) {
		VMULPS(p.of(xs, 4), s.v(param), s.v(val))
		s.store(f, val, p.of(dst, f.size()))
	})
	ADDQ(arg("ldd"), dst)
	nextRow(xs, rows, by)
}
