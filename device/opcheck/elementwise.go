package opcheck

import (
	"fmt"
	"math"

	"lockstep/device"
)

// elementwise checks each formula at each width, into another tensor and in place.
func elementwise(rows int, widths ...int) func(*bench) {
	return func(b *bench) {
		sums := b.d.SumType(b.d.InputType(device.BF16))
		for _, cols := range widths {
			for f := range device.SoftCap + 1 {
				b.formula(f, rows, cols, device.F32, sums)
				b.formula(f, rows, cols, sums, device.F32)
			}
		}
	}
}

func (b *bench) formula(f device.Formula, rows, cols int, xType, yType device.DType) {
	const by = 30
	// The sizes run from those that a cap must leave as they are to those that overflow an exponential.
	spread := func(i int) float32 { return float32(b.rng.NormFloat64() * math.Pow(10, float64(i%7-3))) }
	x, y := newMatrix(xType, rows, cols, spread), newMatrix(yType, rows, cols, func(i int) float32 { return spread(i / 7) })
	var ys device.Tensor
	if f.HasY() {
		ys = b.upload(y)
	}
	want := func(r, c int) (float64, float64) {
		u, v := float64(x.row(r)[c]), float64(y.row(r)[c])
		value := [...]float64{
			device.Scaled: u * by, device.ScaledSum: (u + v) * by, device.Product: u * v,
			device.SigmoidGate: u / (1 + math.Exp(-v)), device.SoftCap: by * math.Tanh(u/by),
		}[f]
		if f == device.SigmoidGate {
			return value, 1e-6 * math.Abs(u)
		}
		return value, 1e-6 * math.Abs(value)
	}
	name := fmt.Sprint("formula ", f)
	b.expect(name, b.d.InputType(device.BF16), rows, cols, func(dst device.Tensor) { b.d.Elementwise(dst, b.upload(x), ys, f, by) }, want)
	b.expect(name+" in place", xType, rows, cols, func(dst device.Tensor) {
		b.d.Write(dst, x.Mem.(device.HostMemory))
		b.d.Elementwise(dst, dst, ys, f, by)
	}, want)
}
