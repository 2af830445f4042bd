package cpu

import (
	"math"
	"unsafe"

	"lockstep/device"
	"lockstep/device/internal/intmath"
)

// elementsPerTask is about the share of a thread: some short rows, or a part of a long one.
const elementsPerTask = 8192

// formulaFunc sets dst, which may be x, to a device.Formula of x, y and by.
type formulaFunc func(dst, x, y *float32, n int, by float32)

// formulaTable is indexed by a device.Formula.
type formulaTable [device.SoftCap + 1]formulaFunc

// Elementwise implements device.Device.
func (d *Device) Elementwise(dst, x, y device.Tensor, f device.Formula, by float32) {
	if x.Cols == 0 {
		return
	}
	if !f.HasY() {
		y = x
	}
	d.elementwise = elementwiseOp{
		dst: dst, x: x, y: y, formula: f, by: by,
		rowsEach: max(elementsPerTask/x.Cols, 1), parts: intmath.CeilDiv(x.Cols, elementsPerTask),
	}
	d.pool.run(&d.elementwise, intmath.CeilDiv(x.Rows, d.elementwise.rowsEach)*d.elementwise.parts)
}

type elementwiseOp struct {
	dst, x, y device.Tensor
	formula   device.Formula
	by        float32
	rowsEach  int // in a task
	parts     int // of a row
}

func (o *elementwiseOp) run(w *worker, task int) {
	first, lo := task/o.parts*o.rowsEach, task%o.parts*elementsPerTask
	hi := min(lo+elementsPerTask, o.x.Cols)
	for r := first; r < min(first+o.rowsEach, o.x.Rows); r++ {
		x, y := floats(o.x, r)[lo:hi], floats(o.y, r)[lo:hi]
		out := w.floats(len(x))
		if o.dst.Type == device.F32 {
			out = floats(o.dst, r)[lo:hi]
		}
		w.formula(o.formula, out, x, y, o.by)
		if t := o.dst.Type; t != device.F32 {
			w.store(o.dst.Row(r)[lo*t.Size():], out, t)
		}
	}
}

// formula sets dst, which may be x, to a formula of x and y.
func (w *worker) formula(f device.Formula, dst, x, y []float32, by float32) {
	body, kernel := len(dst)&^(group-1), w.formulas[f]
	if body > 0 {
		kernel(&dst[0], &x[:body][0], &y[:body][0], body, by)
	}
	if body < len(dst) {
		// The tail goes through the same kernel, so that a shard may end anywhere.
		clear(w.tail[:])
		copy(w.tail[:], x[body:len(dst)])
		copy(w.tail[group:], y[body:len(dst)])
		kernel(&w.tail[0], &w.tail[0], &w.tail[group], group, by)
		copy(dst[body:], w.tail[:])
	}
}

func referenceFormulas() formulaTable {
	each := func(formula func(x, y, by float32) float32) formulaFunc {
		return func(dst, x, y *float32, n int, by float32) {
			out, ys := unsafe.Slice(dst, n), unsafe.Slice(y, n)
			for i, v := range unsafe.Slice(x, n) {
				out[i] = formula(v, ys[i], by)
			}
		}
	}
	return formulaTable{
		device.Scaled:      each(func(x, _, by float32) float32 { return x * by }),
		device.ScaledSum:   each(func(x, y, by float32) float32 { return (x + y) * by }),
		device.Product:     each(func(x, y, _ float32) float32 { return x * y }),
		device.SigmoidGate: each(func(x, y, _ float32) float32 { return x / float32(1+math.Exp(-float64(y))) }),
		device.SoftCap:     each(func(x, _, by float32) float32 { return by * float32(math.Tanh(float64(x/by))) }),
	}
}
