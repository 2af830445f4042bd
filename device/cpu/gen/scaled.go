package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/ir"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// code is how a quantised weight's codes are unpacked.
type code string

const (
	int8Code   code = "Int8"
	fp8Code    code = "FP8"
	nibbleCode code = "Nibble"
)

// These formats multiply bytes: by VPDPBUSD, or on a processor that lacks it by VPMADDUBSW.
const (
	vnni    format = "VNNI"
	pairSum format = "PairSum"
)

func (f format) integer() bool { return f == vnni || f == pairSum }

// scaledStepBytes is a word for each column of a panel.
const scaledStepBytes = 4 * panelCols

// The numbers of the types of scale, as in package device.
const (
	scaleF32 = iota + 1
	scaleF16
	scaleBF16
	scaleE4M3
	scaleE8M0
)

// scaledTile is one pass of a kernel for quantised weights.
type scaledTile struct {
	tile
	*scaledLocals
	code       code
	in         inputs
	w, scratch reg.Register
}

// scaledLocals is what such a pass keeps on the stack, as registers are short.
type scaledLocals struct {
	left   Mem // steps
	scales Mem // of the group
	zeros  Mem // of the next group
}

// scaled emits the matrix kernel for one kind of code, and inputs of format f.
func (s isa) scaled(c code, f format) {
	s.begin("scaled"+string(c)+string(f), "(c *float32, ldc int, a *byte, lda int, w *byte, rows, steps int, start *[32]float32, ahead uintptr, hop int, "+
		"groupSteps int, factors *[32]float32, scales *byte, scaleType, scalePitch int, zeros *byte, zeroPitch int, table *[64]byte, scratch *float32)")
	locals := &scaledLocals{AllocLocal(8), AllocLocal(8), AllocLocal(8)}
	ahead, hop := arg("ahead"), arg("hop")
	if c == nibbleCode {
		VMOVUPS(Mem{Base: arg("table")}, s.v(s.regs-1))
		if s == avx512 {
			VMOVUPS(bits(nibbleMasks[f]), s.v(maskRegister))
		}
	} else if c == fp8Code && f == bf16Dot {
		VMOVUPS(e4m3Fields(), s.v(s.regs-1))
	}
	if f == vnni && c == int8Code {
		s.rows = 6 // so that AVX-512 keeps the totals in registers
	}
	s.eachHeight(f, func(passes []tile) {
		for _, t := range passes {
			scaledTile{t, locals, c, t.inputs(), arg("w"), arg("scratch")}.groups(ahead, hop)
		}
	})
}

// The registers beside the sums.
func (t scaledTile) weight(j int) int { return t.rows*t.vecs + j }
func (t scaledTile) input() int       { return t.regs - 2 }
func (t scaledTile) table() int       { return t.regs - 1 }

// On AVX-512 this register holds the mask of nibbles, and the next two hold their zero points.
const maskRegister = 27

// nibbleMasks are the bits of a word that hold a nibble as it is looked up, for each format of the inputs.
var nibbleMasks = map[format]uint32{f32: 0x0f000000, bf16Dot: 0x000f000f, vnni: 0x0f0f0f0f, pairSum: 0x0f0f0f0f}

// points is the group's zero points for vector j, in the places of that mask.
func (t scaledTile) points(j int) Op {
	if t.isa == avx512 {
		return t.v(maskRegister + 1 + j)
	}
	return t.column(Mem{Base: t.scratch}, j, 4)
}

// nibbles fills register to with the masked bits of each word, after moving the word right by a number of bits that may be negative.
func (t scaledTile) nibbles(words Mem, right, to int) {
	VMOVUPS(words, t.v(to))
	if right > 0 {
		VPSRLD(U8(right), t.v(to), t.v(to))
	} else if right < 0 {
		VPSLLD(U8(-right), t.v(to), t.v(to))
	}
	if t.isa == avx512 {
		VANDPS(t.v(maskRegister), t.v(to), t.v(to))
	} else {
		VANDPS(bits(nibbleMasks[t.f]), t.v(to), t.v(to))
	}
}

// column is where vector j starts in an array with an element of that size for each column.
func (t scaledTile) column(array Mem, j, size int) Mem {
	return array.Offset((t.col + j*t.lanes) * size)
}

func (t scaledTile) moveInputs(bytes int) {
	for _, base := range t.in.bases {
		ADDQ(U8(bytes), base)
	}
}

// groups emits the loop over the groups.
func (t scaledTile) groups(ahead, hop reg.Register) {
	t.prefetchSums()
	MOVQ(arg("steps"), t.left)
	MOVQ(arg("scales"), t.scales)
	MOVQ(arg("zeros"), t.zeros)
	t.zero(t.input())
	t.eachTotal(func(_, _ int, total Op) { VMOVUPS(t.v(t.input()), total) })

	Label(t.label("group"))
	t.startGroup()
	count := arg("groupSteps")
	CMPQ(count, t.left)
	CMOVQGT(t.left, count)
	Label(t.label("step"))
	// A step of bytes in integers is so short that the loop's own instructions would hold it up.
	steps, hops := 1, uint8(1)
	if t.f == vnni && t.code == int8Code {
		steps = 2
		if t.rows > 4 {
			hops = 2
		}
	}
	for range steps * t.vecs * t.bytes() / 64 / int(hops) {
		PREFETCHT0(Mem{Base: ahead})
		PREFETCHT0(Mem{Base: ahead, Index: hop, Scale: hops})
		LEAQ(Mem{Base: ahead, Index: hop, Scale: 2 * hops}, ahead)
	}
	t.steps(steps)
	SUBQ(U8(steps), count)
	JNE(LabelRef(t.label("step")))

	CMPQ(slot("scaleType"), U8(0))
	JEQ(LabelRef(t.label("unscaled")))
	t.loadScales()
	t.endGroup(true)
	JMP(LabelRef(t.label("ended")))
	Label(t.label("unscaled"))
	t.endGroup(false)
	Label(t.label("ended"))
	if t.f.integer() {
		t.moveInputs(4)
	}
	SUBQ(arg("groupSteps"), t.left)
	JGT(LabelRef(t.label("group")))

	factors := Mem{Base: arg("factors")}
	t.loadSums()
	for j := range t.vecs {
		VMOVUPS(t.column(factors, j, 4), t.v(t.weight(j)))
	}
	t.eachTotal(func(r, j int, total Op) { VFMADD231PS(total, t.v(t.weight(j)), t.v(r*t.vecs+j)) })
	t.storeSums()
}

// eachTotal visits the sums of the groups so far. They stay in registers if enough are left.
func (t scaledTile) eachTotal(visit func(r, j int, total Op)) {
	sums, free := t.rows*t.vecs, min(t.input(), maskRegister)
	for i := range sums {
		if t.weight(t.vecs)+sums <= free {
			visit(i/t.vecs, i%t.vecs, t.v(t.weight(t.vecs)+i))
		} else {
			visit(i/t.vecs, i%t.vecs, Mem{Base: t.scratch, Disp: 4*panelCols + i*t.bytes()})
		}
	}
}

// startGroup sets the sums to where a group's start, and readies its zero points.
func (t scaledTile) startGroup() {
	for acc := range t.rows * t.vecs {
		switch {
		case !t.f.integer() || t.bySign():
			t.zero(acc)
		case acc%t.vecs == 0:
			VBROADCASTSS(t.in.row(acc/t.vecs), t.v(acc))
		default:
			VMOVAPS(t.v(acc-1), t.v(acc))
		}
	}
	if t.f.integer() {
		t.moveInputs(4)
	}
	if t.code != nibbleCode {
		return
	}
	zeros, points := GP64(), t.v(t.input())
	MOVQ(t.zeros, zeros)
	for j := range t.vecs {
		VPMOVZXBD(t.column(Mem{Base: zeros}, j, 1), points)
		VPMULLD(bits(nibbleMasks[t.f]/0xf), points, points)
		VMOVUPS(points, t.points(j))
	}
	ADDQ(slot("zeroPitch"), zeros)
	MOVQ(zeros, t.zeros)
}

// steps emits the multiplications of n words of each column, and moves on. It takes a word of each row of inputs at a time.
func (t scaledTile) steps(n int) {
	words := map[format]int{f32: 4, bf16Dot: 2, vnni: 1, pairSum: 1}[t.f]
	if t.code == nibbleCode {
		words *= 2
	}
	for k := range n * words {
		if t.f == pairSum {
			t.addPairSums(k)
			continue
		}
		for j := range t.vecs {
			t.unpack(k, j, t.weight(j))
		}
		for r := range t.rows {
			VBROADCASTSS(t.in.row(r).Offset(4*k), t.v(t.input()))
			for j := range t.vecs {
				t.multiplyAdd(r*t.vecs+j, t.weight(j), t.input())
			}
		}
	}
	t.moveInputs(4 * n * words)
	ADDQ(U32(n*scaledStepBytes), t.w)
}

// multiplyAdd adds the products of two registers to a third, in the tile's format.
func (t tile) multiplyAdd(acc, weights, input int) {
	switch {
	case t.f == bf16Dot || t.f == fp8Dot:
		vdpbf16ps(acc, weights, input)
	case t.f == vnni && t.isa == avx2:
		vexVPDPBUSD(acc, weights, input)
	case t.f == vnni:
		VPDPBUSD(t.v(input), t.v(weights), t.v(acc))
	default:
		VFMADD231PS(t.v(input), t.v(weights), t.v(acc))
	}
}

// vexVPDPBUSD emits AVX-VNNI's form of that instruction. Go's assembler has only AVX-512's.
func vexVPDPBUSD(acc, unsigned, signed int) {
	p0 := (^acc>>3&1)<<7 | 1<<6 | (^signed>>3&1)<<5 | 0b10
	p1 := (^unsigned&15)<<3 | 0b101
	Instruction(&ir.Instruction{Opcode: "LONG", Operands: []Op{U32(0xc4 | p0<<8 | p1<<16 | 0x50<<24)}})
	Instruction(&ir.Instruction{Opcode: "BYTE", Operands: []Op{U8(0b11<<6 | acc&7<<3 | signed&7)}})
}

// bySign reports whether the weights' signs must move to the inputs. Otherwise a pair
// of products with a weight plus 128 could pass 2^15, where VPMADDUBSW saturates.
func (t scaledTile) bySign() bool { return t.f == pairSum && t.code == int8Code }

// addPairSums is VPDPBUSD in several instructions, for word k of the inputs.
func (t scaledTile) addPairSums(k int) {
	weights, products := t.v(t.weight(0)), t.v(t.input())
	for j := range t.vecs {
		t.unpack(k, j, t.weight(0))
		giveSigns := func() {}
		if t.bySign() {
			giveSigns = t.takeSigns(weights, products)
		}
		for r := range t.rows {
			VPBROADCASTD(t.in.row(r).Offset(4*k), products)
			giveSigns()
			VPMADDUBSW(products, weights, products)
			VPMADDWD(bits(0x00010001), products, products)
			VPADDD(products, t.v(r*t.vecs+j), t.v(r*t.vecs+j))
		}
	}
}

// takeSigns turns weights plus 128 into magnitudes. What it returns gives their signs to the inputs.
func (t scaledTile) takeSigns(weights, inputs Op) func() {
	signed := t.v(t.weight(1))
	VXORPS(bits(0x80808080), weights, signed)
	VPABSB(signed, weights)
	if t.isa == avx2 {
		return func() { VPSIGNB(signed, inputs, inputs) }
	}
	// AVX-512 has no VPSIGNB.
	VPMOVB2M(signed, reg.K1)
	t.zero(t.weight(1))
	return func() { VPSUBB(inputs, t.v(t.weight(1)), reg.K1, inputs) }
}

// unpack fills register to with the levels of vector j that meet word k of the inputs. It may overwrite the input's register.
func (t scaledTile) unpack(k, j, to int) {
	step := Mem{Base: t.w}
	words, points, levels := t.column(step, j, 4), t.points(j), t.v(to)
	singles, pairs := t.column(step.Offset(k*panelCols), j, 1), t.column(step.Offset(2*k*panelCols), j, 2)
	switch {
	case t.code == nibbleCode && t.f == f32: // in each word's top byte
		t.nibbles(words, 4*k-24, to)
		VPSHUFB(levels, t.v(t.table()), levels)
		VPSUBB(points, levels, levels)
		VCVTDQ2PS(levels, levels)
	case t.code == nibbleCode && t.f == bf16Dot:
		t.nibbles(words, 4*k, to)
		VPSUBW(points, levels, levels)
		VPERMW(t.v(t.table()), levels, levels)
	case t.code == nibbleCode:
		t.nibbles(words, 4*k, to)
		VPSHUFB(levels, t.v(t.table()), levels)
		VPSUBB(points, levels, levels)
	case t.f.integer():
		VMOVUPS(words.Offset(k*scaledStepBytes), levels)
	case t.code == int8Code && t.f == f32:
		t.int8ToF32(singles, to)
	case t.code == int8Code:
		int8ToBF16(pairs, to, t.input())
	case t.f == f32:
		t.e4m3ToF32(singles, to)
	default:
		e4m3ToBF16(pairs, to, t.input(), t.table(), false)
	}
}

// loadScales fills the weights' registers with the group's scales.
func (t scaledTile) loadScales() {
	scales := Mem{Base: GP64()}
	MOVQ(t.scales, scales.Base)
	widen := map[int]func(j, to int){
		scaleF32: func(j, to int) { VMOVUPS(t.column(scales, j, 4), t.v(to)) },
		scaleF16: func(j, to int) { VCVTPH2PS(t.column(scales, j, 2), t.v(to)) },
		scaleBF16: func(j, to int) {
			VPMOVZXWD(t.column(scales, j, 2), t.v(to))
			VPSLLD(U8(16), t.v(to), t.v(to))
		},
		scaleE4M3: func(j, to int) { t.e4m3ToF32(t.column(scales, j, 1), to) },
		scaleE8M0: func(j, to int) {
			VPMOVZXBD(t.column(scales, j, 1), t.v(to))
			VPSLLD(U8(23), t.v(to), t.v(to))
		},
	}
	last := scaleBF16
	if t.code == nibbleCode {
		last = scaleE8M0 // only beside nibbles do scales of one byte save much
	}
	for scaleType := scaleF32; scaleType <= last; scaleType++ {
		other := t.label(fmt.Sprint("notType", scaleType, "_"))
		if scaleType < last {
			CMPQ(slot("scaleType"), U8(scaleType))
			JNE(LabelRef(other))
		}
		for j := range t.vecs {
			widen[scaleType](j, t.weight(j))
		}
		if scaleType < last {
			JMP(LabelRef(t.label("scale")))
			Label(other)
		}
	}
	Label(t.label("scale"))
	ADDQ(slot("scalePitch"), scales.Base)
	MOVQ(scales.Base, t.scales)
}

// endGroup adds the group's sums to the totals, times the inputs' step if they are integers, and times the weights' scales if they have any.
func (t scaledTile) endGroup(scaled bool) {
	t.eachTotal(func(r, j int, total Op) {
		sum, by := t.v(r*t.vecs+j), t.v(t.weight(j))
		if t.f.integer() {
			step := t.v(t.input())
			if j == 0 {
				VBROADCASTSS(t.in.row(r), step)
			}
			VCVTDQ2PS(sum, sum)
			if scaled {
				VMULPS(step, sum, sum)
			} else {
				by = step
			}
		}
		_, inMemory := total.(Mem)
		switch {
		case !scaled && !t.f.integer(): // such a slice is one group
			VMOVUPS(sum, total)
		case inMemory:
			VFMADD213PS(total, by, sum)
			VMOVUPS(sum, total)
		default:
			VFMADD231PS(sum, by, total)
		}
	})
}
