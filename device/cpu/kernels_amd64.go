package cpu

import (
	"golang.org/x/sys/cpu"

	"lockstep/device"
)

// available lists the kernel sets that this processor runs, fastest first. Each set starts
// as a copy of the next, so a kernel that has no assembly runs in plain Go.
func available() []kernels {
	avx2 := withAVX2(reference)
	avx512 := withAVX512(avx2)
	sets := []kernels{withAVX512BF16(avx512), avx512, avx2, reference}
	switch x := &cpu.X86; {
	case !x.HasAVX2 || !x.HasFMA: // every processor with these has the F16C conversions too
		return sets[3:]
	case !x.HasAVX512F || !x.HasAVX512DQ || !x.HasAVX512VL || !x.HasAVX512BW:
		return sets[2:]
	case !x.HasAVX512BF16:
		return sets[1:]
	}
	return sets
}

// integerKernels lists those that this processor runs, fastest first. All give the same bits.
func integerKernels(avx512 bool) (all []scaledKernels) {
	if avx512 && cpu.X86.HasAVX512VNNI {
		all = append(all, scaledKernels{int8: scaledKernel{scaledInt8VNNIAVX512, 6}, nibbles: scaledKernel{scaledNibbleVNNIAVX512, 12}})
	}
	if cpu.X86.HasAVXVNNI {
		all = append(all, ofHeight(6, scaledInt8VNNIAVX2, nil, scaledNibbleVNNIAVX2))
	}
	if avx512 {
		all = append(all, ofHeight(12, scaledInt8PairSumAVX512, nil, scaledNibblePairSumAVX512))
	}
	return append(all, ofHeight(6, scaledInt8PairSumAVX2, nil, scaledNibblePairSumAVX2))
}

func withAVX2(k kernels) kernels {
	k.name = "avx2"
	k.rows, k.streamRows = 6, 2
	k.gemm[device.F32] = gemmF32AVX2
	k.gemm[device.F16] = gemmF16AVX2
	k.gemm[device.BF16] = gemmBF16AVX2
	k.scaled[inFloat32] = ofHeight(k.rows, scaledInt8F32AVX2, scaledFP8F32AVX2, scaledNibbleF32AVX2)
	k.scaled[inInt8] = integerKernels(false)[0]
	k.round[device.F32] = roundF32AVX2
	k.paged[device.F32] = pagedF32AVX2
	k.paged[device.F16] = pagedF16AVX2
	k.pagedFP8[device.F32] = pagedFP8AVX2
	k.fp8Rows = fp8RowsAVX2
	k.widenFP8[device.F16] = widenFP8ToF16AVX2
	k.scaleRows[device.F32] = scaleRowsF32AVX2
	k.scaleRows[device.F16] = scaleRowsF16AVX2
	k.expRows[device.F32] = expRowsF32AVX2
	k.narrow[device.F16] = narrowF16AVX2
	k.add = addAVX2
	k.total = totalAVX2
	k.shift = shiftAVX2
	k.sumSquares = sumSquaresAVX2
	k.scale = scaleAVX2
	k.rotate = rotateAVX2
	k.maximum = maximumAVX2
	k.expSum = expSumAVX2
	k.keepAbove = keepAboveAVX2
	k.maxRows = maxRowsAVX2
	k.blendRows = blendRowsAVX2
	k.formulas = formulaTable{formulaScaledAVX2, formulaScaledSumAVX2, formulaProductAVX2, formulaSigmoidGateAVX2, formulaSoftCapAVX2}
	k.deltaKernels = deltaKernels{convolveAVX2, deltaRuleAVX2}
	k.columns = columnsAVX2
	k.activate[device.GELU][device.F32] = geluF32AVX2
	k.activate[device.GELUTanh][device.F32] = geluTanhF32AVX2
	k.activate[device.GatedSiLU][device.F32] = gateF32AVX2
	k.activate[device.GatedGELUTanh][device.F32] = gatedGELUTanhF32AVX2
	k.activate[device.GatedClampedSiLU][device.F32] = gatedClampedSiLUF32AVX2
	k.activate[device.GatedGELU][device.F32] = gatedGELUF32AVX2
	return k
}

func withAVX512(k kernels) kernels {
	k.name = "avx512"
	k.rows, k.streamRows = 12, 12
	k.gemm[device.F32] = gemmF32AVX512
	k.gemm[device.F16] = gemmF16AVX512
	k.gemm[device.BF16] = gemmBF16AVX512
	k.scaled[inFloat32] = ofHeight(k.rows, scaledInt8F32AVX512, scaledFP8F32AVX512, scaledNibbleF32AVX512)
	k.scaled[inInt8] = integerKernels(true)[0]
	k.round[device.F32] = roundF32AVX512
	k.paged[device.F32] = pagedF32AVX512
	k.paged[device.F16] = pagedF16AVX512
	k.pagedFP8[device.F32] = pagedFP8AVX512
	k.fp8Rows = fp8RowsAVX512
	k.widenFP8[device.F16] = widenFP8ToF16AVX512
	k.scaleRows[device.F32] = scaleRowsF32AVX512
	k.scaleRows[device.F16] = scaleRowsF16AVX512
	k.expRows[device.F32] = expRowsF32AVX512
	k.narrow[device.F16] = narrowF16AVX512
	k.add = addAVX512
	k.total = totalAVX512
	k.shift = shiftAVX512
	k.sumSquares = sumSquaresAVX512
	k.scale = scaleAVX512
	k.rotate = rotateAVX512
	k.maximum = maximumAVX512
	k.expSum = expSumAVX512
	k.keepAbove = keepAboveAVX512
	k.maxRows = maxRowsAVX512
	k.blendRows = blendRowsAVX512
	k.formulas = formulaTable{formulaScaledAVX512, formulaScaledSumAVX512, formulaProductAVX512, formulaSigmoidGateAVX512, formulaSoftCapAVX512}
	k.deltaKernels = deltaKernels{convolveAVX512, deltaRuleAVX512}
	k.activate[device.GELU][device.F32] = geluF32AVX512
	k.activate[device.GELUTanh][device.F32] = geluTanhF32AVX512
	k.activate[device.GatedSiLU][device.F32] = gateF32AVX512
	k.activate[device.GatedGELUTanh][device.F32] = gatedGELUTanhF32AVX512
	k.activate[device.GatedClampedSiLU][device.F32] = gatedClampedSiLUF32AVX512
	k.activate[device.GatedGELU][device.F32] = gatedGELUF32AVX512
	return k
}

func withAVX512BF16(k kernels) kernels {
	k.name = "avx512-bf16"
	k.dot = gemmDotAVX512
	k.scaled[inBF16] = ofHeight(k.rows, scaledInt8DotAVX512, scaledFP8DotAVX512, scaledNibbleDotAVX512)
	k.round[device.BF16] = roundBF16AVX512
	k.paged[device.BF16] = pagedDotAVX512
	k.pagedFP8[device.BF16] = pagedFP8DotAVX512
	k.widenFP8[device.BF16] = widenFP8ToBF16AVX512
	k.fp8Pairs = [2]fp8Func{fp8RowsFirstAVX512, fp8RowsSecondAVX512}
	k.expRows[device.BF16] = expRowsBF16AVX512
	k.scaleRows[device.BF16] = scaleRowsBF16AVX512
	k.pairRows = [2]scaleFunc{scaleRowsFirstAVX512, scaleRowsSecondAVX512}
	k.narrow[device.BF16] = narrowBF16AVX512
	k.activate[device.GELU][device.BF16] = geluBF16AVX512
	k.activate[device.GELUTanh][device.BF16] = geluTanhBF16AVX512
	k.activate[device.GatedSiLU][device.BF16] = gateBF16AVX512
	k.activate[device.GatedGELUTanh][device.BF16] = gatedGELUTanhBF16AVX512
	k.activate[device.GatedClampedSiLU][device.BF16] = gatedClampedSiLUBF16AVX512
	k.activate[device.GatedGELU][device.BF16] = gatedGELUBF16AVX512
	return k
}
