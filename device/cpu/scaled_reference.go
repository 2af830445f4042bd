package cpu

import (
	"math"
	"unsafe"

	"lockstep/device"
)

// referenceScaled is the kernels of an arithmetic in plain Go.
func referenceScaled(in arithmetic) scaledKernels {
	int4, fp4, fp4Table := referenceScaledFunc(packing{device.Int4, in}), referenceScaledFunc(packing{device.FP4, in}), packing{device.FP4, in}.table()
	nibbles := func(c *float32, ldc int, a *byte, lda int, w *byte, rows, steps int, start *[panelCols]float32, ahead uintptr, hop int,
		groupSteps int, factors *[panelCols]float32, scales *byte, scaleType, scalePitch int, zeros *byte, zeroPitch int, table *[64]byte, scratch *float32,
	) {
		kernel := int4
		if *table == *fp4Table {
			kernel = fp4
		}
		kernel(c, ldc, a, lda, w, rows, steps, start, ahead, hop, groupSteps, factors, scales, scaleType, scalePitch, zeros, zeroPitch, table, scratch)
	}
	return ofHeight(group, referenceScaledFunc(packing{device.Int8, in}), referenceScaledFunc(packing{device.FP8, in}), nibbles)
}

func referenceScaledFunc(p packing) scaledFunc {
	depth, gain := p.depth(), p.gain()
	return func(c *float32, ldc int, a *byte, lda int, w *byte, rows, steps int, start *[panelCols]float32, _ uintptr, _ int,
		groupSteps int, factors *[panelCols]float32, scales *byte, scaleType, scalePitch int, zeros *byte, zeroPitch int, _ *[64]byte, _ *float32,
	) {
		sums := func(r int) *[panelCols]float32 { return (*[panelCols]float32)(unsafe.Add(unsafe.Pointer(c), r*ldc)) }
		for r := 0; start != nil && r < rows; r++ {
			*sums(r) = *start
		}
		codes, t := unsafe.Slice(w, steps*scaledStepBytes), device.DType(scaleType)
		var totals [group][panelCols]float32
		for g, first := 0, 0; first < steps; g, first = g+1, first+groupSteps {
			n := min(groupSteps, steps-first) * depth
			points, own := unsafe.Slice(rowAt(zeros, zeroPitch, g), panelCols), rowAt(a, 1, p.inputBytes(first, groupSteps))
			var parts [group][panelCols]float32
			var levels, by [panelCols]float32
			for k := range n {
				for j := range levels {
					levels[j] = gain * p.code.Level(p.codeAt(codes[(first+k/depth)*scaledStepBytes:], j, k%depth), points[j])
				}
				for r := range rows {
					input := p.in.input(rowAt(own, lda, r), k)
					for j, level := range levels {
						parts[r][j] += input * level
					}
				}
			}
			if t == 0 {
				copy(by[:], ones[:])
			} else {
				device.Widen(by[:], unsafe.Slice(rowAt(scales, scalePitch, g), panelCols*t.Size()), t)
			}
			for r := range rows {
				step := float32(1)
				if p.in == inInt8 {
					step = *(*float32)(unsafe.Pointer(rowAt(own, 1, r*lda+4+n)))
				}
				for j, part := range parts[r] {
					totals[r][j] += part * step * (by[j] * scaleGain(t))
				}
			}
		}
		for r := range rows {
			for j, total := range totals[r] {
				sums(r)[j] += total * factors[j]
			}
		}
	}
}

// input is number k of a group of inputs.
func (in arithmetic) input(start *byte, k int) float32 {
	switch in {
	case inFloat32:
		return *(*float32)(unsafe.Pointer(rowAt(start, 4, k)))
	case inBF16:
		return math.Float32frombits(uint32(*(*uint16)(unsafe.Pointer(rowAt(start, 2, k)))) << 16)
	}
	return float32(int8(*rowAt(start, 1, 4+k)))
}
