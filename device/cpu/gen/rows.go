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

// leastTop lies so far above the lowest float32 that a row of those has no weight.
const leastTop = -math.MaxFloat32 / 2

func (s isa) maxRows() {
	s.begin("maxRows", "(tops, x *float32, ldx, rows, n int)")
	tops, xs, rows := arg("tops"), arg("x"), arg("rows")
	Label("row")
	s.greatest(xs)
	VMOVSS(float(leastTop), x(1))
	VMAXSS(x(0), x(1), x(0)) // in this order it keeps a NaN
	VMOVSS(x(0), Mem{Base: tops})
	nextRow(xs, rows, tops)
}

func (s isa) expRows(f format) {
	s.begin("expRows"+string(f), "(sums, x *float32, ldx, rows, n int, tops *float32, by float32)")
	s.splatBase2("by", param2)
	sums, xs, rows, tops := arg("sums"), arg("x"), arg("rows"), arg("tops")
	Label("row")
	VBROADCASTSS(Mem{Base: tops}, s.v(param))
	s.exponentiate(f, xs, xs)
	VSUBSS(x(param), x(param), x(val)) // 0, or NaN if the top is
	VADDSS(x(val), x(0), x(0))
	VMOVSS(x(0), Mem{Base: sums})
	nextRow(xs, rows, sums, tops)
}

func (s isa) blendRows() {
	s.begin("blendRows", "(x, y *float32, ldx, rows, n int, byX, byY *float32)")
	xs, ys, byX, byY, rows := arg("x"), arg("y"), arg("byX"), arg("byY"), arg("rows")
	Label("row")
	VBROADCASTSS(Mem{Base: byX}, s.v(param))
	VBROADCASTSS(Mem{Base: byY}, s.v(param2))
	s.each(func(p part) {
		VMULPS(p.of(xs, 4), s.v(param), s.v(val))
		VFMADD231PS(p.of(ys, 4), s.v(param2), s.v(val))
		VMOVUPS(s.v(val), p.of(xs, 4))
	})
	ADDQ(arg("ldx"), ys)
	nextRow(xs, rows, byX, byY)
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
