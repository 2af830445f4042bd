package main

import (
	"fmt"
	"math"

	. "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/ir"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// isa is an instruction set. Vector registers are numbered by hand, because
// the bf16 instructions are emitted as bytes that avo's allocator cannot see.
type isa struct {
	name  string
	lanes int // float32s in a register
	regs  int
	rows  int // the most rows in a gemm tile
}

var (
	avx2   = isa{"AVX2", 8, 16, 6}
	avx512 = isa{"AVX512", 16, 32, 12}
)

// format is a way to store or multiply numbers.
type format string

const (
	f32     format = "F32"
	f16     format = "F16"
	bf16    format = "BF16"
	bf16Dot format = "Dot" // bf16 on both sides, multiplied by VDPBF16PS
	// The keys and values of an FP8 cache, which widen to multiply as f32 and bf16Dot do.
	fp8    format = "FP8"
	fp8Dot format = "FP8Dot"
	// The numbers of two rows share words. The first row clears the second's halves.
	firstOfPair  format = "First"
	secondOfPair format = "Second"
)

func (s isa) bytes() int { return 4 * s.lanes }

// v is the full-width register i.
func (s isa) v(i int) reg.Register {
	if s == avx2 {
		return y(i)
	}
	return reg.Vector.Lookup(reg.Index(i), reg.S512)
}

func y(i int) reg.Register { return reg.Vector.Lookup(reg.Index(i), reg.S256) }
func x(i int) reg.Register { return reg.Vector.Lookup(reg.Index(i), reg.S128) }

func (s isa) zero(i int) { VXORPS(s.v(i), s.v(i), s.v(i)) }

// begin starts a function whose name ends in the instruction set's.
func (s isa) begin(name, signature string) {
	TEXT(name+s.name, NOSPLIT, "func"+signature)
	Pragma("noescape")
	loops = 0
}

func end() {
	VZEROUPPER()
	RET()
}

func arg(name string) reg.Register { return Load(Param(name), GP64()) }

// splat fills register i with a float32 argument.
func (s isa) splat(name string, i int) {
	Load(Param(name), x(i))
	VBROADCASTSS(x(i), s.v(i))
}

var constants = map[uint32]Mem{}

// bits is a vector in memory with b in every lane.
func bits(b uint32) Mem {
	if _, ok := constants[b]; !ok {
		constants[b] = GLOBL(fmt.Sprintf("splat%08x", b), RODATA|NOPTR)
		for off := 0; off < 64; off += 8 {
			DATA(off, U64(uint64(b)<<32|uint64(b)))
		}
	}
	return constants[b]
}

func float(f float32) Mem { return bits(math.Float32bits(f)) }

// lessOrdered is the comparison that is false for a NaN.
const lessOrdered = U8(0x11)

// keepIfLess zeroes the lanes of register val where lo < hi does not hold. It may overwrite register tmp.
func (s isa) keepIfLess(val int, lo, hi reg.Register, tmp int) {
	if s == avx2 {
		VCMPPS(lessOrdered, hi, lo, y(tmp))
		VANDPS(y(tmp), y(val), y(val))
		return
	}
	VCMPPS(lessOrdered, hi, lo, reg.K1)
	VMOVAPS_Z(s.v(val), reg.K1, s.v(val))
}

// evex emits a 512-bit, three-register instruction of the F3 0F38 map, which Go's assembler lacks.
func evex(opcode byte, dst, src1, src2 int) {
	inv := func(r, bit int) int { return ^r >> bit & 1 }
	p0 := inv(dst, 3)<<7 | inv(src2, 4)<<6 | inv(src2, 3)<<5 | inv(dst, 4)<<4 | 0b10
	p1 := (^src1&15)<<3 | 0b110
	p2 := 0b10<<5 | inv(src1, 4)<<3
	modrm := 0b11<<6 | dst&7<<3 | src2&7
	Instruction(&ir.Instruction{Opcode: "LONG", Operands: []Op{U32(0x62 | p0<<8 | p1<<16 | p2<<24)}})
	Instruction(&ir.Instruction{Opcode: "WORD", Operands: []Op{U16(int(opcode) | modrm<<8)}})
}

// vdpbf16ps adds to each lane of acc the dot product of that lane's bf16 pairs in a and b.
func vdpbf16ps(acc, a, b int) { evex(0x52, acc, a, b) }

// vcvtneps2bf16 rounds register i to bf16, in its lower half.
func vcvtneps2bf16(i int) { evex(0x72, i, 0, i) }

// store writes register i to memory in format f. It may overwrite that register and tmp3.
func (s isa) store(f format, i int, to Mem) {
	switch f {
	case f32:
		VMOVUPS(s.v(i), to)
	case f16:
		VCVTPS2PH(U8(0), s.v(i), to)
	case bf16:
		vcvtneps2bf16(i)
		VMOVUPS(y(i), to)
	default:
		vcvtneps2bf16(i)
		VPMOVZXWD(y(i), s.v(i))
		if f == secondOfPair {
			VPSLLD(U8(16), s.v(i), s.v(i))
			VMOVUPS(bits(0xffff), s.v(tmp3))
			VPTERNLOGD(U8(0xf8), to, s.v(tmp3), s.v(i)) // i | tmp3 & to
		}
		VMOVUPS(s.v(i), to)
	}
}

// size is the distance from one element to the next in bytes.
func (f format) size() int {
	if f == f16 || f == bf16 {
		return 2
	}
	return 4
}
