package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// group is the number of float32s that a vector kernel takes at a time.
const group = 16

// Registers 0 and 1 hold the lanes of a reduction; AVX-512 needs only the first.
const (
	val = 2 + iota
	tmp
	tmp2
	tmp3
	param
	param2
	poison
)

// part is one register's worth of a group.
type part struct {
	acc   int // its reduction register
	first int // its first element within the group
	index reg.Register
}

// of is the part's place in an array of elements of the given size.
func (p part) of(array reg.Register, size int) Mem {
	return Mem{Base: array, Index: p.index, Scale: uint8(size), Disp: p.first * size}
}

// loops numbers the labels within a function.
var loops int

// each loops over the n elements, emitting body for each register of a group.
func (s isa) each(body func(p part)) {
	n, i := arg("n"), GP64()
	XORQ(i, i)
	loops++
	loop := fmt.Sprint("loop", loops)
	Label(loop)
	for acc := range group / s.lanes {
		body(part{acc, acc * s.lanes, i})
	}
	ADDQ(U8(group), i)
	CMPQ(i, n)
	JLT(LabelRef(loop))
}

// fold combines the 16 lanes in registers 0 and 1 pairwise, and returns the result.
func (s isa) fold(op func(...Op)) {
	if s == avx512 {
		VEXTRACTF64X4(U8(1), s.v(0), y(1))
	}
	op(y(1), y(0), y(0))
	VEXTRACTF128(U8(1), y(0), x(1))
	op(x(1), x(0), x(0))
	VMOVHLPS(x(0), x(0), x(1))
	op(x(1), x(0), x(0))
	VMOVSHDUP(x(0), x(1))
	op(x(1), x(0), x(0))
}

func ret() {
	VZEROUPPER()
	Store(x(0), ReturnIndex(0))
	RET()
}

// sum emits a loop that adds up, in register 0, what term leaves in register val.
func (s isa) sum(term func(p part)) {
	s.zero(0)
	s.zero(1)
	s.each(func(p part) {
		term(p)
		VADDPS(s.v(val), s.v(p.acc), s.v(p.acc))
	})
	s.fold(VADDPS)
}

func (s isa) add() {
	s.begin("add", "(x, delta *float32, n int, by float32)")
	s.splat("by", param)
	xs, delta := arg("x"), arg("delta")
	s.each(func(p part) {
		VMULPS(p.of(delta, 4), s.v(param), s.v(val))
		VADDPS(p.of(xs, 4), s.v(val), s.v(val))
		VMOVUPS(s.v(val), p.of(xs, 4))
	})
	end()
}

func (s isa) total() {
	s.begin("total", "(x *float32, n int) float32")
	xs := arg("x")
	s.sum(func(p part) { VMOVUPS(p.of(xs, 4), s.v(val)) })
	ret()
}

func (s isa) shift() {
	s.begin("shift", "(dst, x *float32, n int, by float32)")
	s.splat("by", param)
	dst, xs := arg("dst"), arg("x")
	s.each(func(p part) {
		VADDPS(p.of(xs, 4), s.v(param), s.v(val))
		VMOVUPS(s.v(val), p.of(dst, 4))
	})
	end()
}

func (s isa) sumSquares() {
	s.begin("sumSquares", "(x *float32, n int) float32")
	xs := arg("x")
	s.sum(func(p part) {
		VMOVUPS(p.of(xs, 4), s.v(val))
		VMULPS(s.v(val), s.v(val), s.v(val))
	})
	ret()
}

func (s isa) scale() {
	s.begin("scale", "(dst, x, gain *float32, n int, by float32)")
	s.splat("by", param)
	dst, xs, gain := arg("dst"), arg("x"), arg("gain")
	s.each(func(p part) {
		VMULPS(p.of(xs, 4), s.v(param), s.v(val))
		VMULPS(p.of(gain, 4), s.v(val), s.v(val))
		VMOVUPS(s.v(val), p.of(dst, 4))
	})
	end()
}

func (s isa) rotate() {
	s.begin("rotate", "(re, im, cos, sin *float32, n int)")
	re, im, cos, sin := arg("re"), arg("im"), arg("cos"), arg("sin")
	s.each(func(p part) {
		VMOVUPS(p.of(re, 4), s.v(tmp))
		VMOVUPS(p.of(im, 4), s.v(tmp2))
		VMULPS(p.of(cos, 4), s.v(tmp), s.v(val))
		VFNMADD231PS(p.of(sin, 4), s.v(tmp2), s.v(val))
		VMOVUPS(s.v(val), p.of(re, 4))
		VMULPS(p.of(cos, 4), s.v(tmp2), s.v(val))
		VFMADD231PS(p.of(sin, 4), s.v(tmp), s.v(val))
		VMOVUPS(s.v(val), p.of(im, 4))
	})
	end()
}

func (s isa) maximum() {
	s.begin("maximum", "(x *float32, n int) float32")
	s.greatest(arg("x"))
	ret()
}

// greatest leaves the maximum of xs in register 0, or NaN if an element is not finite.
func (s isa) greatest(xs reg.Register) {
	VBROADCASTSS(Mem{Base: xs}, s.v(0))
	VMOVAPS(s.v(0), s.v(1))
	s.zero(poison)
	s.each(func(p part) {
		VMOVUPS(p.of(xs, 4), s.v(val))
		VMAXPS(s.v(val), s.v(p.acc), s.v(p.acc))
		VSUBPS(s.v(val), s.v(val), s.v(val)) // 0, or NaN if not finite
		VORPS(s.v(val), s.v(poison), s.v(poison))
	})
	s.fold(VMAXPS)
	VMOVAPS(x(0), x(val))
	VMOVAPS(s.v(poison), s.v(0))
	VMOVAPS(s.v(poison), s.v(1))
	s.fold(VORPS)
	VADDSS(x(val), x(0), x(0))
}

func (s isa) keepAbove() {
	s.begin("keepAbove", "(x *float32, n int, pivot float32) float32")
	s.splat("pivot", param)
	xs := arg("x")
	s.sum(func(p part) {
		VMOVUPS(p.of(xs, 4), s.v(val))
		s.keepIfLess(val, s.v(param), s.v(val), tmp)
		VMOVUPS(s.v(val), p.of(xs, 4))
	})
	ret()
}

func (s isa) narrow(f format) {
	s.begin("narrow"+string(f), "(dst *byte, x *float32, n int)")
	dst, xs := arg("dst"), arg("x")
	s.each(func(p part) {
		VMOVUPS(p.of(xs, 4), s.v(val))
		s.store(f, val, p.of(dst, f.size()))
	})
	end()
}
