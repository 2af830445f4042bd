// Command gen writes the CPU kernels as Go assembly, for AVX2 and AVX-512 from
// one description. It is a module of its own so that users do not fetch avo.
//
// Both instruction sets do the same arithmetic in the same order, down to the
// 16 lanes of a reduction, so their float32 results are bit-identical.
// ../kernels.go states each kernel's contract.
package main

import (
	"os"
	"slices"

	"github.com/mmcloughlin/avo/build"
)

// main writes the kernels for quantised weights if its last argument says so, and otherwise all others.
func main() {
	if slices.Contains(os.Args, "scaled") {
		scaledKernels()
	} else {
		otherKernels()
	}
	build.Generate()
}

func scaledKernels() {
	for _, c := range []code{int8Code, fp8Code, nibbleCode} {
		avx2.scaled(c, f32)
		avx512.scaled(c, f32)
		avx512.scaled(c, bf16Dot)
		if c != fp8Code {
			avx2.scaled(c, pairSum)
			avx512.scaled(c, pairSum)
			avx2.scaled(c, vnni)
			avx512.scaled(c, vnni)
		}
	}
	avx2.round(f32)
	avx512.round(f32)
	avx512.round(bf16)
}

func otherKernels() {
	for _, s := range []isa{avx2, avx512} {
		for _, f := range []format{f32, f16, bf16} {
			s.gemm(f)
		}
		s.add()
		s.total()
		s.shift()
		s.sumSquares()
		s.scale()
		s.rotate()
		s.maximum()
		s.expSum()
		s.maxRows()
		s.blendRows()
		s.formulas()
		s.convolve()
		s.deltaRule()
		s.expRows(f32)
		for _, f := range []format{f32, f16} {
			s.paged(f)
			s.scaleRows(f)
		}
		s.paged(fp8)
		s.fp8Rows(fp8)
		s.widenFP8(f16)
		s.keepAbove()
		s.narrow(f16)
		for _, a := range activations {
			s.activate(a, f32)
		}
	}
	avx2.columns()
	avx512.gemm(bf16Dot)
	avx512.paged(bf16Dot)
	avx512.paged(fp8Dot)
	avx512.widenFP8(bf16)
	avx512.fp8Rows(firstOfPair)
	avx512.fp8Rows(secondOfPair)
	avx512.expRows(bf16)
	for _, f := range []format{bf16, firstOfPair, secondOfPair} {
		avx512.scaleRows(f)
	}
	avx512.narrow(bf16)
	for _, a := range activations {
		avx512.activate(a, bf16)
	}
}
