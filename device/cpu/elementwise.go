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
		scratch := w.floats(len(x) + 2*group)
		out, tail := scratch[2*group:][:len(x)], scratch[:2*group]
		if o.dst.Type == device.F32 {
			out = floats(o.dst, r)[lo:hi]
		}
		body, kernel := len(x)&^(group-1), w.formulas[o.formula]
		if body > 0 {
			kernel(&out[0], &x[0], &y[0], body, o.by)
		}
		if body < len(x) {
			// The tail goes through the same kernel, so that a shard may end anywhere.
			clear(tail)
			copy(tail, x[body:])
			copy(tail[group:], y[body:])
			kernel(&tail[0], &tail[0], &tail[group], group, o.by)
			copy(out[body:], tail)
		}
		if t := o.dst.Type; t != device.F32 {
			w.store(o.dst.Row(r)[lo*t.Size():], out, t)
		}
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
