package cpu

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"lockstep/device"
)

// outcome is what one call of a kernel left in its outputs, guard elements included.
type outcome struct {
	name   string
	values []float32
	slack  float64
}

var activations = []device.Activation{device.GELU, device.GELUTanh, device.GatedSiLU, device.GatedGELUTanh, device.GatedClampedSiLU, device.GatedGELU}

// exercise calls every kernel of a set on the same seeded inputs. With bf16 it
// calls those that only a processor with bf16 arithmetic has.
func exercise(k kernels, bf16 bool) (all []outcome) {
	rng := rand.New(rand.NewPCG(3, 4))
	random := func(n int, scale float64) []float32 {
		v := make([]float32, n)
		for i := range v {
			v[i] = float32(rng.NormFloat64() * scale)
		}
		return v
	}
	stored := func(v []float32, t device.DType) []byte {
		raw := make([]byte, len(v)*t.Size())
		device.Narrow(raw, v, t)
		return raw
	}
	widened := func(raw []byte, t device.DType) []float32 {
		v := make([]float32, len(raw)/t.Size())
		device.Widen(v, raw, t)
		return v
	}
	note := func(name string, slack float64, values ...float32) { all = append(all, outcome{name, values, slack}) }

	input, panels, narrowed, rounding := device.F32, []device.DType{device.F32, device.F16, device.BF16}, device.F16, 1e-6
	if bf16 {
		input, panels, narrowed, rounding = device.BF16, panels[2:], device.BF16, 0x1p-7
	}
	for _, t := range panels {
		gemm := k.gemm[t]
		if bf16 {
			gemm = k.dot
		}
		for rows := 1; rows <= 25; rows++ {
			for _, steps := range []int{1, 2, 7, 33} {
				const ldc, lda = panelCols + 3, 71
				c, a, w := random((rows+1)*ldc, 1), stored(random(rows*lda, 1), input), stored(random(steps*panelCols*stepDepth(t), 1), t)
				start := (*[panelCols]float32)(random(panelCols, 1))
				if steps%2 == 0 || rows%3 == 0 {
					start = nil
				}
				for r := 0; r < rows; r += k.rows {
					gemm(&c[r*ldc], 4*ldc, &a[r*lda*input.Size()], lda*input.Size(), &w[0], min(k.rows, rows-r), steps, start, 0, 64)
				}
				note("gemm "+t.String(), 1e-5, c...)
			}
		}
	}
	for _, t := range append(panels, device.E4M3) {
		paged, spread := k.pagedFP8[input], 100.0
		if t != device.E4M3 {
			paged, spread = k.paged[t], 1
		}
		for i, steps := range []int{1, 15, 16, 17, 32, 33, 70, 96, 5, 64, 2, 31} {
			if t == device.BF16 && !bf16 {
				continue
			}
			const ldc, lda, pitch, count = 3*panelCols + 1, 200, 7, 3
			pieces := make([]*byte, count*pitch)
			for j := range pieces {
				pieces[j] = &stored(random(panelCols*panelCols, spread), t)[0]
			}
			rows := i + 1
			c, a := random((rows+1)*ldc, 1), stored(random(rows*lda, 1), input)
			for r := 0; r < rows; r += k.rows {
				paged(&c[r*ldc], 4*ldc, &a[r*lda*input.Size()], lda*input.Size(), &pieces[0], &pieces[0], pitch, min(k.rows, rows-r), count, steps)
			}
			note("paged "+t.String(), 2e-5, c...)
		}
	}
	piece, wide := stored(random(pieceNumbers, 100), device.E4M3), stored(random(pieceNumbers+group, 1), narrowed)
	for code := range 127 {
		piece[2*code], piece[2*code+1] = byte(code), byte(128+code)
	}
	k.widenFP8[narrowed](&wide[0], &piece[0], &piece[0])
	note("widenFP8", 0, widened(wide, narrowed)...)
	for _, a := range activations {
		for rows, spread := range []float64{1: 1e4, 2: 0.01, 13: 40, 50: 2} {
			if spread > 0 {
				const ldd = panelCols + 5
				dst := stored(random(rows*ldd, 1), input)
				k.activate[a][input](&dst[0], ldd*input.Size(), &random(rows*panelCols, spread)[0], rows)
				slack := rounding
				if a == device.GatedGELU {
					slack += 2e-7 * spread // the up multiplies GELU's error, which does not shrink with its result
				}
				note(fmt.Sprint("activation ", a), slack, widened(dst, input)...)
			}
		}
	}
	for _, n := range []int{16, 32, 48, 272} {
		x, y := random(n+group, 1), random(n+group, 1)
		copy(y, []float32{1e-39, 1e-7, 65519, 1 + 0x1p-8, 1 + 3*0x1p-8, 1 + 0x1p-11})
		raw := stored(x, narrowed)
		k.store(raw, y[:n+3], narrowed)
		note("narrow", 0, widened(raw, narrowed)...)

		x, y = random(n+group, 1), random(n+group, 1)
		note("sumSquares", 1e-6, k.sumSquares(&x[0], n))
		note("maximum", 0, k.maximum(&x[0], n))
		note("total", 1e-5, k.total(&x[0], n))
		k.shift(&y[0], &y[0], n, 0.1)
		note("shift", 0, slices.Clone(y)...)
		k.add(&x[0], &y[0], n, 0.7)
		note("add", 0, slices.Clone(x)...)
		k.scale(&y[0], &x[0], &random(n, 1)[0], n, 0.3)
		note("scale", 0, slices.Clone(y)...)
		note("keepAbove", 1e-6, append([]float32{k.keepAbove(&x[0], n, x[3])}, x...)...)
		k.rotate(&x[0], &y[0], &random(n, 1)[0], &random(n, 1)[0], n)
		note("rotate", 1e-6, slices.Concat(x, y)...)

		for f, formula := range k.formulas {
			x = random(n+group, 4)
			formula(&x[0], &x[0], &random(n, 4)[0], n, 2.5)
			note(fmt.Sprint("formula ", f), 1e-6, x...)
		}

		const rows = 3
		x, y = random(rows*(n+5), 3), random(rows*(n+1), 1)
		k.blendRows(&x[0], &random(len(x), 1)[0], 4*(n+5), rows, n, &random(rows, 1)[0], &random(rows, 1)[0])
		note("blendRows", 1e-6, slices.Clone(x)...)
		x = random(len(x), 3)
		hide(x[n+5:][:n])
		tops, sums := random(rows+1, 1), random(rows+1, 1)
		k.maxRows(&tops[0], &x[0], 4*(n+5), rows, n)
		note("maxRows", 0, tops...)
		k.expRows[input](&sums[0], &x[0], 4*(n+5), rows, n, &tops[0], 0.7)
		note("expRows", max(rounding/64, 1e-6), sums...)
		for r := range rows {
			row := x[r*(n+5):][:n+5]
			note("expRows", rounding, slices.Concat(widened(device.Raw(row)[:n*input.Size()], input), row[n:])...)
		}
		for _, t := range []device.DType{device.F32, narrowed} {
			raw = stored(random(rows*(n+5), 1), t)
			k.storeRows(operand{raw, (n + 5) * t.Size()}, t, operand{device.Raw(y), 4 * (n + 1)}, n+1, random(rows, 1))
			note("scaleRows", 0, widened(raw, t)...)
		}
		for half := 0; bf16 && half < 2; half++ {
			raw = stored(random(rows*2*(n+5), 1), input)
			k.pairRows[half](&raw[0], 4*(n+5), &y[0], 4*(n+1), rows, n, &random(rows, 1)[0])
			note("pairRows", 0, widened(raw, input)...)
		}

		stores, depth := []fp8Func{k.fp8Rows}, 1
		if bf16 {
			stores, depth = k.fp8Pairs[:], 2
		}
		for _, store := range stores {
			for _, scale := range []float32{0.003, 1, 70} {
				raw = stored(random(rows*depth*(n+5), 1), device.E4M3)
				store(&raw[0], depth*(n+5), &y[0], 4*(n+1), rows, n, scale)
				note("fp8Rows", 0, widened(raw, device.E4M3)...)
			}
		}

		var starts [columnsAtOnce]*byte
		for j := range starts {
			starts[j] = &device.Raw(random(n-4, 1))[0]
		}
		x = random(n*panelCols, 1)
		k.columns(&device.Raw(x)[12], &starts, n-4)
		note("columns", 0, x...)

		x, y = random(n, 30), random(n+group, 1)
		sum := k.expSum(&y[0], &x[0], n, slices.Max(x), 0.7)
		for i := range n {
			y[i] = float32(math.Log(float64(y[i]))) // so that the comparison is relative
		}
		note("expSum", 1e-6, append(y, sum)...)
	}
	return all
}

func compare(t *testing.T, got, want []outcome, exact bool) {
	t.Helper()
	for i, o := range want {
		if exact {
			o.slack = 0
		}
		for j, w := range o.values {
			if g := got[i].values[j]; g != w && !(math.Abs(float64(g-w)) <= o.slack*(1+math.Abs(float64(w)))) {
				t.Fatalf("call %d, %s: element %d is %v, want %v", i, o.name, j, g, w)
			}
		}
	}
}

func referencePairRows(half int) scaleFunc {
	return func(dst *byte, ldd int, x *float32, ldx, rows, n int, by *float32) {
		for r, factor := range unsafe.Slice(by, rows) {
			for i, v := range unsafe.Slice(rowAt(x, ldx, r), n) {
				word := unsafe.Slice(rowAt(dst, ldd, r), 4*n)[4*i+2*half : 4*i+4]
				clear(word)
				device.Narrow(word, []float32{v * factor}, device.BF16)
			}
		}
	}
}

// referenceBF16 is plain Go that multiplies in bf16, as only AVX512-BF16 does outside tests.
func referenceBF16() kernels {
	plain := reference
	plain.dot, plain.paged[device.BF16] = referenceGEMM(device.BF16, device.BF16), referencePaged(device.BF16, device.BF16)
	plain.expRows[device.BF16], plain.scaleRows[device.BF16] = referenceExpRows(device.BF16), referenceScaleRows(device.BF16)
	plain.pairRows = [2]scaleFunc{referencePairRows(0), referencePairRows(1)}
	plain.pagedFP8[device.BF16] = referencePaged(device.BF16, device.E4M3)
	plain.widenFP8[device.BF16] = referenceWidenFP8(device.BF16)
	plain.fp8Pairs = [2]fp8Func{referenceFP8Rows(0, 2), referenceFP8Rows(1, 2)}
	return plain
}

func TestAssemblyMatchesReference(t *testing.T) {
	plain := referenceBF16()
	for _, name := range allKernels[:3] {
		t.Run(name, func(t *testing.T) {
			k := needKernels(t, name)
			compare(t, exercise(k, k.dot != nil), exercise(plain, k.dot != nil), false)
		})
	}
}

func TestAVX2AndAVX512AgreeBitForBit(t *testing.T) {
	compare(t, exercise(needKernels(t, "avx2"), false), exercise(needKernels(t, "avx512"), false), true)
}
