package cpu

import (
	"golang.org/x/sys/cpu"

	"lockstep/device"
)

// available lists the kernel sets that this processor runs, fastest first.
func available() []kernels {
	sets := []kernels{reference}
	// Every processor with AVX2 and FMA has the F16C conversions too.
	if !cpu.X86.HasAVX2 || !cpu.X86.HasFMA {
		return sets
	}
	sets = append([]kernels{{
		name: "avx2",
		rows: 6, streamRows: 2,
		product: [4]productFunc{device.F32: productF32AVX2, device.F16: productF16AVX2, device.BF16: productBF16AVX2},
		add:     addAVX2, total: totalAVX2, shift: shiftAVX2, sumSquares: sumSquaresAVX2, scale: scaleAVX2, rotate: rotateAVX2,
		maximum: maximumAVX2, expSum: expSumAVX2, keepAbove: keepAboveAVX2,
		maxRows: maxRowsAVX2, blendRows: blendRowsAVX2, expRows: [4]expFunc{device.F32: expRowsF32AVX2},
		paged:     [4]pagedFunc{device.F32: pagedF32AVX2, device.F16: pagedF16AVX2},
		scaleRows: [4]scaleFunc{device.F32: scaleRowsF32AVX2, device.F16: scaleRowsF16AVX2},
		columns:   columnsAVX2,
		narrow:    [4]func(*byte, *float32, int){device.F16: narrowF16AVX2},
		activate: activateTable{
			device.GELU:          {device.F32: geluF32AVX2},
			device.GELUTanh:      {device.F32: geluTanhF32AVX2},
			device.GatedSiLU:     {device.F32: gateF32AVX2},
			device.GatedGELUTanh: {device.F32: gatedGELUTanhF32AVX2},
		},
	}}, sets...)

	if !cpu.X86.HasAVX512F || !cpu.X86.HasAVX512DQ || !cpu.X86.HasAVX512VL {
		return sets
	}
	wide := kernels{
		name: "avx512",
		rows: 12, streamRows: 12,
		product: [4]productFunc{device.F32: productF32AVX512, device.F16: productF16AVX512, device.BF16: productBF16AVX512},
		add:     addAVX512, total: totalAVX512, shift: shiftAVX512, sumSquares: sumSquaresAVX512, scale: scaleAVX512, rotate: rotateAVX512,
		maximum: maximumAVX512, expSum: expSumAVX512, keepAbove: keepAboveAVX512,
		maxRows: maxRowsAVX512, blendRows: blendRowsAVX512, expRows: [4]expFunc{device.F32: expRowsF32AVX512},
		paged:     [4]pagedFunc{device.F32: pagedF32AVX512, device.F16: pagedF16AVX512},
		scaleRows: [4]scaleFunc{device.F32: scaleRowsF32AVX512, device.F16: scaleRowsF16AVX512},
		columns:   columnsAVX2,
		narrow:    [4]func(*byte, *float32, int){device.F16: narrowF16AVX512},
		activate: activateTable{
			device.GELU:          {device.F32: geluF32AVX512},
			device.GELUTanh:      {device.F32: geluTanhF32AVX512},
			device.GatedSiLU:     {device.F32: gateF32AVX512},
			device.GatedGELUTanh: {device.F32: gatedGELUTanhF32AVX512},
		},
	}
	sets = append([]kernels{wide}, sets...)

	if !cpu.X86.HasAVX512BF16 {
		return sets
	}
	wide.name = "avx512-bf16"
	wide.dot = productDotAVX512
	wide.paged[device.BF16] = pagedDotAVX512
	wide.expRows[device.BF16] = expRowsBF16AVX512
	wide.scaleRows[device.BF16] = scaleRowsBF16AVX512
	wide.pairRows = [2]scaleFunc{scaleRowsFirstAVX512, scaleRowsSecondAVX512}
	wide.narrow[device.BF16] = narrowBF16AVX512
	wide.activate[device.GELU][device.BF16] = geluBF16AVX512
	wide.activate[device.GELUTanh][device.BF16] = geluTanhBF16AVX512
	wide.activate[device.GatedSiLU][device.BF16] = gateBF16AVX512
	wide.activate[device.GatedGELUTanh][device.BF16] = gatedGELUTanhBF16AVX512
	return append([]kernels{wide}, sets...)
}
