package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// panelCols is the number of outputs in a panel of weights.
const panelCols = 32

// tile is one pass of a gemm kernel: rows of a by vecs registers' worth of a panel's columns, from col on.
type tile struct {
	isa
	f               format
	rows, col, vecs int
}

// gemm emits the matrix kernel for one weight format.
func (s isa) gemm(f format) {
	s.begin("gemm"+string(f), "(c *float32, ldc int, a *byte, lda int, w *byte, rows, steps int, start *[32]float32, ahead uintptr, hop int)")
	ahead, hop := arg("ahead"), arg("hop")
	s.eachHeight(f, func(passes []tile) {
		if passes[0].stepBytes() < 64 {
			SHRQ(U8(1), hop) // two passes share each line, and each prefetches
		}
		for _, t := range passes {
			t.loadSums()
			t.steps(t.inputs(), arg("w"), arg("steps"), func(int) {
				// A short hop asks for each line several times. With this hint the repeats end in the first-level cache.
				PREFETCHT0(Mem{Base: ahead})
				ADDQ(hop, ahead)
			})
			t.storeSums()
		}
	})
}

// eachHeight emits a body for each number of rows, and the jump to the one that the argument names.
func (s isa) eachHeight(f format, body func(passes []tile)) {
	rows := arg("rows")
	for r := s.rows; r > 1; r-- {
		CMPQ(rows, U8(r))
		JEQ(LabelRef(fmt.Sprint("rows", r)))
	}
	for r := 1; r <= s.rows; r++ {
		Label(fmt.Sprint("rows", r))
		// Cover the panel in one pass if the sums, the weights and two spares fit the registers.
		if vecs := panelCols / s.lanes; (r+1)*vecs+2 <= s.regs {
			body([]tile{{s, f, r, 0, vecs}})
		} else {
			body([]tile{{s, f, r, 0, vecs / 2}, {s, f, r, panelCols / 2, vecs / 2}})
		}
		end()
	}
}

func (t tile) label(name string) string { return fmt.Sprintf("%s%d_%d", name, t.rows, t.col) }

// colBytes is the size of one output's weights in one step.
func (t tile) colBytes() int {
	switch t.f {
	case fp8:
		return 1
	case f16, fp8Dot:
		return 2
	}
	return 4
}

// stepBytes is how much of a step the pass reads.
func (t tile) stepBytes() int { return t.vecs * t.lanes * t.colBytes() }

func (t tile) eachSum(c, ldc reg.Register, visit func(acc reg.Register, at Mem)) {
	for r := range t.rows {
		for j := range t.vecs {
			visit(t.v(r*t.vecs+j), Mem{Base: c, Disp: 4*t.col + j*t.bytes()})
		}
		if r < t.rows-1 {
			ADDQ(ldc, c)
		}
	}
}

// firstSums returns what the sums start from. A start is a matrix whose rows lie no distance apart.
func (t tile) firstSums() (from, stride reg.Register) {
	from, stride = arg("start"), GP64()
	XORQ(stride, stride)
	TESTQ(from, from)
	JNE(LabelRef(t.label("start")))
	Load(Param("c"), from)
	Load(Param("ldc"), stride)
	Label(t.label("start"))
	return from, stride
}

func (t tile) loadSums() {
	from, stride := t.firstSums()
	t.eachSum(from, stride, func(acc reg.Register, at Mem) { VMOVUPS(at, acc) })
}

// prefetchSums starts to fetch the lines that storeSums will write, for which the next call would otherwise wait.
func (t tile) prefetchSums() {
	t.eachSum(arg("c"), arg("ldc"), func(_ reg.Register, at Mem) {
		if at.Disp%64 == 0 {
			PREFETCHT0(at)
		}
	})
}

func (t tile) storeSums() {
	t.eachSum(arg("c"), arg("ldc"), func(acc reg.Register, at Mem) { VMOVUPS(acc, at) })
}

// inputs addresses the rows of a. One base register serves four of them.
type inputs struct {
	bases     []reg.Register
	lda, lda3 reg.Register
}

func (t tile) inputs() inputs {
	in := inputs{[]reg.Register{arg("a")}, arg("lda"), GP64()}
	LEAQ(Mem{Base: in.lda, Index: in.lda, Scale: 2}, in.lda3)
	for len(in.bases)*4 < t.rows {
		next := GP64()
		LEAQ(Mem{Base: in.bases[len(in.bases)-1], Index: in.lda, Scale: 4}, next)
		in.bases = append(in.bases, next)
	}
	return in
}

func (in inputs) row(r int) Mem {
	b := in.bases[r/4]
	return []Mem{{Base: b}, {Base: b, Index: in.lda, Scale: 1}, {Base: b, Index: in.lda, Scale: 2}, {Base: b, Index: in.lda3, Scale: 1}}[r%4]
}

// steps emits the loop over count steps, which moves the inputs and w on. It
// has prefetch emit code for each line that it reads, given its distance from w.
func (t tile) steps(in inputs, w, count reg.Register, prefetch func(offset int)) {
	switch t.f {
	case bf16:
		VMOVUPS(bits(0xffff0000), t.v(t.regs-1))
	case fp8Dot:
		VMOVUPS(e4m3Fields(), t.v(t.regs-1))
	}
	first := t.col * t.colBytes()
	Label(t.label("step"))
	for offset := 0; offset < t.stepBytes(); offset += 64 {
		prefetch(first + offset)
	}
	depth := t.step(in, Mem{Base: w, Disp: first})
	for _, b := range in.bases {
		ADDQ(U8(4*depth), b)
	}
	ADDQ(U32(panelCols*t.colBytes()), w)
	DECQ(count)
	JNE(LabelRef(t.label("step")))
}

// step emits one step's multiplications, and returns how many 4-byte words of each row it used.
func (t tile) step(in inputs, w Mem) int {
	rows, vecs := t.rows, t.vecs
	weights, input, highHalves := rows*vecs, t.regs-2, t.regs-1
	depth := 1
	if t.f == bf16 {
		depth = 2
	}
	for k := range depth {
		for j := range vecs {
			from, to := w.Offset(j*t.lanes*t.colBytes()), t.v(weights+j)
			switch {
			case t.f == fp8:
				if j%2 == 0 {
					t.e4m3PairToF32(from, weights+j)
				}
			case t.f == fp8Dot:
				e4m3ToBF16(from, weights+j, input, t.regs-1, true)
			case t.f == f16:
				VCVTPH2PS(from, to)
			case t.f == bf16 && k == 0:
				VMOVUPS(from, to)
				VPSLLD(U8(16), to, to)
			case t.f == bf16:
				VANDPS(from, t.v(highHalves), to)
			default:
				VMOVUPS(from, to)
			}
		}
		for r := range rows {
			VBROADCASTSS(in.row(r).Offset(4*k), t.v(input))
			for j := range vecs {
				t.multiplyAdd(r*vecs+j, weights+j, input)
			}
		}
	}
	return depth
}
