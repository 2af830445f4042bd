package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// paged emits the gemm kernel whose panels lie in scattered pieces.
func (s isa) paged(f format) {
	s.begin("paged"+string(f), "(c *float32, ldc int, a *byte, lda int, pieces, ahead **byte, pitch, rows, panels, steps int)")
	pieceSteps := panelCols
	if f == bf16Dot || f == fp8Dot {
		pieceSteps /= 2
	}
	s.eachHeight(f, func(passes []tile) {
		Label(passes[0].label("panel"))
		for _, t := range passes {
			for acc := range t.rows * t.vecs {
				t.zero(acc)
			}
			in, left, piece := t.inputs(), arg("steps"), GP64()
			XORQ(piece, piece)

			Label(t.label("piece"))
			w, distance, count := arg("pieces"), arg("ahead"), GP64()
			MOVQ(Mem{Base: w, Index: piece, Scale: 8}, w)
			MOVQ(Mem{Base: distance, Index: piece, Scale: 8}, distance)
			SUBQ(w, distance)
			MOVQ(U32(pieceSteps), count)
			CMPQ(left, count)
			CMOVQLT(left, count)
			t.steps(in, w, count, func(offset int) { PREFETCHT0(Mem{Base: w, Index: distance, Scale: 1, Disp: offset}) })
			INCQ(piece)
			SUBQ(U8(pieceSteps), left)
			JGT(LabelRef(t.label("piece")))
			t.storeSums()
		}

		// Registers are short, so the arguments keep the place.
		pitch := arg("pitch")
		SHLQ(U8(3), pitch)
		ADDQ(pitch, slot("pieces"))
		ADDQ(pitch, slot("ahead"))
		ADDQ(U32(4*panelCols), slot("c"))
		DECQ(slot("panels"))
		JNE(LabelRef(passes[0].label("panel")))
	})
}

// slot is where an argument lies.
func slot(name string) Mem {
	b, err := Param(name).Resolve()
	if err != nil {
		panic(err)
	}
	return b.Addr
}
