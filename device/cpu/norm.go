package cpu

import (
	"math"

	"lockstep/device"
	"lockstep/device/internal/intmath"
)

// rowsPerTask is the share of a thread in ops that do little for each row.
const rowsPerTask = 8

// rowsOf is the range of rows of a task in such an op.
func rowsOf(task, rows int) (first, end int) {
	return task * rowsPerTask, min((task+1)*rowsPerTask, rows)
}

// AddNorm implements device.Device.
func (d *Device) AddNorm(dst, x, delta device.Tensor, n device.Norm) {
	d.norm = normOp{dst, x, delta, n}
	d.pool.run(&d.norm, intmath.CeilDiv(x.Rows, rowsPerTask))
}

type normOp struct {
	dst, x, delta device.Tensor
	device.Norm
}

func (o *normOp) run(w *worker, task int) {
	gain := floats(o.Gain, 0)
	for r, end := rowsOf(task, o.x.Rows); r < end; r++ {
		x := floats(o.x, r)
		if o.delta.Mem != nil {
			w.addTo(x, floats(o.delta, r), 1)
		}

		out, direct := x, !o.Replace && o.dst.Type == device.F32
		if direct {
			out = floats(o.dst, r)
		} else if !o.Replace {
			out = w.floats(len(x))
		}
		if o.Centered {
			w.center(out, x)
			x = out
		}
		w.normalize(out, x, gain, o.Eps)
		if o.Bias.Mem != nil {
			w.addTo(out, floats(o.Bias, 0), 1)
		}
		if !direct {
			w.store(o.dst.Row(r), out, o.dst.Type)
		}
	}
}

// The scalar tails of these three cover the same columns on every rank, so they may round in their own way.

func (k *kernels) sum(x []float32) (sum float32) {
	body := len(x) &^ (group - 1)
	if body > 0 {
		sum = k.total(&x[0], body)
	}
	for _, v := range x[body:] {
		sum += v
	}
	return sum
}

// center sets dst, which may be x, to x less its mean.
func (k *kernels) center(dst, x []float32) {
	body, mean := len(x)&^(group-1), k.sum(x)/float32(len(x))
	if body > 0 {
		k.shift(&dst[0], &x[0], body, -mean)
	}
	for i := body; i < len(x); i++ {
		dst[i] = x[i] - mean
	}
}

// normalize sets dst, which may be x, to x over its root mean square, times gain.
func (k *kernels) normalize(dst, x, gain []float32, eps float32) {
	body := len(x) &^ (group - 1)
	var squares float32
	if body > 0 {
		squares = k.sumSquares(&x[0], body)
	}
	for _, v := range x[body:] {
		squares += v * v
	}
	by := float32(1 / math.Sqrt(float64(squares/float32(len(x))+eps)))
	if body > 0 {
		k.scale(&dst[0], &x[0], &gain[0], body, by)
	}
	for i := body; i < len(x); i++ {
		dst[i] = x[i] * by * gain[i]
	}
}
