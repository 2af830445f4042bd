package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// columns emits the kernel that transposes 8 rows, 4 words of each at a time. Memory bounds it, so AVX-512 has none of its own.
func (s isa) columns() {
	s.begin("columns", "(dst *byte, rows *[8]*byte, n int)")
	dst, list, n, i := arg("dst"), arg("rows"), arg("n"), GP64()
	var rows [8]reg.Register
	for r := range rows {
		rows[r] = GP64()
		MOVQ(Mem{Base: list, Disp: 8 * r}, rows[r])
	}
	XORQ(i, i)
	Label("loop")
	for r := range 4 {
		VMOVUPS(Mem{Base: rows[r], Index: i, Scale: 4}, x(r))
		VINSERTF128(U8(1), Mem{Base: rows[r+4], Index: i, Scale: 4}, y(r), y(r))
	}
	VUNPCKLPS(y(1), y(0), y(4))
	VUNPCKHPS(y(1), y(0), y(5))
	VUNPCKLPS(y(3), y(2), y(6))
	VUNPCKHPS(y(3), y(2), y(7))
	VUNPCKLPD(y(6), y(4), y(0))
	VUNPCKHPD(y(6), y(4), y(1))
	VUNPCKLPD(y(7), y(5), y(2))
	VUNPCKHPD(y(7), y(5), y(3))
	for word := range 4 {
		VMOVUPS(y(word), Mem{Base: dst, Disp: word * 4 * panelCols})
	}
	ADDQ(U32(4*4*panelCols), dst)
	ADDQ(U8(4), i)
	CMPQ(i, n)
	JLT(LabelRef("loop"))
	end()
}
