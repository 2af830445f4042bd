package cpu

import (
	"math"
	"unsafe"

	"lockstep/device"
)

// reference is the kernels in plain Go. It runs where no assembly does, and
// the assembly is tested against it.
var reference = kernels{
	name: "reference",
	rows: 16, streamRows: 16,
	gemm: [4]gemmFunc{
		device.F32:  referenceGEMM(device.F32, device.F32),
		device.F16:  referenceGEMM(device.F32, device.F16),
		device.BF16: referenceGEMM(device.F32, device.BF16),
	},
	scaled: [...]scaledKernels{referenceScaled(inFloat32), referenceScaled(inBF16), referenceScaled(inInt8)},
	round:  [4]roundFunc{device.F32: referenceRound(device.F32), device.BF16: referenceRound(device.BF16)},
	add: func(x, delta *float32, n int, by float32) {
		xs := unsafe.Slice(x, n)
		for i, d := range unsafe.Slice(delta, n) {
			xs[i] += float32(d * by)
		}
	},
	total: func(x *float32, n int) float32 {
		var sum float64
		for _, v := range unsafe.Slice(x, n) {
			sum += float64(v)
		}
		return float32(sum)
	},
	shift: func(dst, x *float32, n int, by float32) {
		out := unsafe.Slice(dst, n)
		for i, v := range unsafe.Slice(x, n) {
			out[i] = v + by
		}
	},
	sumSquares: func(x *float32, n int) float32 {
		var sum float64
		for _, v := range unsafe.Slice(x, n) {
			sum += float64(v * v)
		}
		return float32(sum)
	},
	scale: func(dst, x, gain *float32, n int, by float32) {
		out, gains := unsafe.Slice(dst, n), unsafe.Slice(gain, n)
		for i, v := range unsafe.Slice(x, n) {
			out[i] = v * by * gains[i]
		}
	},
	rotate: func(re, im, cos, sin *float32, n int) {
		rotateScalar(unsafe.Slice(re, n), unsafe.Slice(im, n), unsafe.Slice(cos, n), unsafe.Slice(sin, n))
	},
	maximum: referenceMaximum,
	expSum:  referenceExpSum,
	maxRows: func(tops, x *float32, ldx, rows, n int) {
		for r := range rows {
			unsafe.Slice(tops, rows)[r] = max(hidden/2, referenceMaximum(rowAt(x, ldx, r), n))
		}
	},
	blendRows: func(x, y *float32, ldx, rows, n int, byX, byY *float32) {
		for r := range rows {
			xs := unsafe.Slice(rowAt(x, ldx, r), n)
			for i, v := range unsafe.Slice(rowAt(y, ldx, r), n) {
				xs[i] = xs[i]**rowAt(byX, 4, r) + v**rowAt(byY, 4, r)
			}
		}
	},
	expRows:   [4]expFunc{device.F32: referenceExpRows(device.F32)},
	scaleRows: [4]scaleFunc{device.F32: referenceScaleRows(device.F32), device.F16: referenceScaleRows(device.F16)},
	paged:     [4]pagedFunc{device.F32: referencePaged(device.F32, device.F32), device.F16: referencePaged(device.F32, device.F16)},
	pagedFP8:  [4]pagedFunc{device.F32: referencePaged(device.F32, device.E4M3)},
	fp8Rows:   referenceFP8Rows(0, 1),
	widenFP8:  [4]widenFunc{device.F16: referenceWidenFP8(device.F16)},
	columns: func(dst *byte, rows *[columnsAtOnce]*byte, n int) {
		panel := unsafe.Slice(dst, 4*((n-1)*panelCols+columnsAtOnce))
		for j, row := range rows {
			setColumn[uint32](panel[4*j:], unsafe.Slice(row, 4*n))
		}
	},
	keepAbove: func(x *float32, n int, pivot float32) float32 {
		xs := unsafe.Slice(x, n)
		var sum float64
		for i, v := range xs {
			if v <= pivot {
				xs[i] = 0
			}
			sum += float64(xs[i])
		}
		return float32(sum)
	},
	activate: referenceActivations(),
	formulas: referenceFormulas(),

	deltaKernels: referenceDelta,
}

func referenceMaximum(x *float32, n int) float32 {
	top := *x
	for _, v := range unsafe.Slice(x, n) {
		top = max(top, v+0*v)
	}
	return top
}

func referenceExpSum(dst, x *float32, n int, top, by float32) float32 {
	out := unsafe.Slice(dst, n)
	var sum float64
	for i, v := range unsafe.Slice(x, n) {
		out[i] = 0
		if e := (v - top) * by; e > expFloor {
			out[i] = float32(math.Exp(float64(e)))
		}
		sum += float64(out[i])
	}
	return float32(sum)
}

func referenceExpRows(t device.DType) expFunc {
	return func(sums, x *float32, ldx, rows, n int, tops *float32, by float32) {
		for r, top := range unsafe.Slice(tops, rows) {
			row := unsafe.Slice(rowAt(x, ldx, r), n)
			unsafe.Slice(sums, rows)[r] = referenceExpSum(&row[0], &row[0], n, top, by) + 0*top
			device.Narrow(device.Raw(row), row, t)
		}
	}
}

func referenceScaleRows(t device.DType) scaleFunc {
	return func(dst *byte, ldd int, x *float32, ldx, rows, n int, by *float32) {
		for r, factor := range unsafe.Slice(by, rows) {
			out := unsafe.Slice(rowAt(dst, ldd, r), n*t.Size())
			for i, v := range unsafe.Slice(rowAt(x, ldx, r), n) {
				device.Narrow(out[i*t.Size():], []float32{v * factor}, t)
			}
		}
	}
}

// rowAt is the start of row r of a matrix.
func rowAt[T any](x *T, stride, r int) *T { return (*T)(unsafe.Add(unsafe.Pointer(x), r*stride)) }

func rotateScalar(re, im, cos, sin []float32) {
	for i := range re {
		re[i], im[i] = re[i]*cos[i]-im[i]*sin[i], im[i]*cos[i]+re[i]*sin[i]
	}
}

func referenceGEMM(input, panel device.DType) gemmFunc {
	depth := max(stepDepth(input), stepDepth(panel))
	size := panelCols * depth * panel.Size()
	return func(c *float32, ldc int, a *byte, lda int, w *byte, rows, steps int, start *[panelCols]float32, _ uintptr, _ int) {
		sums := func(r int) *[panelCols]float32 { return (*[panelCols]float32)(unsafe.Add(unsafe.Pointer(c), r*ldc)) }
		if start != nil {
			for r := range rows {
				*sums(r) = *start
			}
		}
		var weights [2 * panelCols]float32
		var inputs [2]float32
		ws, inputBytes := unsafe.Slice(w, steps*size), depth*input.Size()
		as := unsafe.Slice(a, (rows-1)*lda+steps*inputBytes)
		for s := range steps {
			device.Widen(weights[:], ws[s*size:][:size], panel)
			for i := 0; panel == device.E4M3 && i < size; i++ {
				weights[i] /= fp8Shrink
			}
			for r := range rows {
				device.Widen(inputs[:], as[r*lda+s*inputBytes:][:inputBytes], input)
				sum := sums(r)
				for k, in := range inputs[:depth] {
					for j := range sum {
						sum[j] += in * weights[j*depth+k]
					}
				}
			}
		}
	}
}

func referencePaged(input, panel device.DType) pagedFunc {
	gemm, pieceSteps := referenceGEMM(input, panel), panelCols/stepDepth(input)
	return func(c *float32, ldc int, a *byte, lda int, pieces, _ **byte, pitch, rows, panels, steps int) {
		for p := range panels {
			for i, from := 0, &zeros; i*pieceSteps < steps; i, from = i+1, nil {
				piece := unsafe.Slice(pieces, p*pitch+i+1)[p*pitch+i]
				gemm(rowAt(c, 4*panelCols, p), ldc, rowAt(a, panelCols*input.Size(), i), lda, piece, rows, min(pieceSteps, steps-i*pieceSteps), from, 0, 0)
			}
		}
	}
}

func gelu(x float64) float64 { return x / 2 * math.Erfc(-x/math.Sqrt2) }

func geluTanh(x float64) float64 {
	return x / 2 * (1 + math.Tanh(math.Sqrt2/math.SqrtPi*(x+0.044715*x*x*x)))
}

func referenceActivations() (table activateTable) {
	for a := range table {
		for _, t := range []device.DType{device.F32, device.BF16} {
			table[a][t] = referenceActivate(device.Activation(a), t)
		}
	}
	return table
}

func referenceActivate(a device.Activation, t device.DType) activateFunc {
	width := outputsPerPanel(a)
	return func(dst *byte, ldd int, c *float32, rows int) {
		out, sums := unsafe.Slice(dst, (rows-1)*ldd+width*t.Size()), unsafe.Slice(c, rows*panelCols)
		var row [panelCols]float32
		for r := range rows {
			for j := range width {
				switch x := float64(sums[r*panelCols+j]); a {
				case device.GELU:
					row[j] = float32(gelu(x))
				case device.GatedGELU:
					row[j] = float32(gelu(x) * float64(sums[r*panelCols+group+j]))
				case device.GELUTanh:
					row[j] = float32(geluTanh(x))
				case device.GatedGELUTanh:
					row[j] = float32(geluTanh(x) * float64(sums[r*panelCols+group+j]))
				case device.GatedClampedSiLU:
					gate := min(x, device.ClampedLimit)
					up := min(max(float64(sums[r*panelCols+group+j]), -device.ClampedLimit), device.ClampedLimit)
					row[j] = float32(gate * (up + 1) / (1 + math.Exp(-device.ClampedSlope*gate)))
				case device.GatedSiLU:
					row[j] = float32(x * float64(sums[r*panelCols+group+j]) / (1 + math.Exp(-x)))
				}
			}
			device.Narrow(out[r*ldd:][:width*t.Size()], row[:width], t)
		}
	}
}
