package cpu

import (
	"math"

	"lockstep/device"
	"lockstep/device/internal/intmath"
)

func sigmoid32(x float32) float32 { return float32(1 / (1 + math.Exp(-float64(x)))) }

// NormStreams implements device.Device.
func (d *Device) NormStreams(dst, x device.Tensor, in device.Injection, n device.StreamNorm) {
	d.normStreams = normStreamsOp{dst, x, in, n}
	d.pool.run(&d.normStreams, intmath.CeilDiv(x.Rows, rowsPerTask))
}

type normStreamsOp struct {
	dst, x device.Tensor
	device.Injection
	device.StreamNorm
}

func (o *normStreamsOp) run(w *worker, task int) {
	width := o.Gains.Cols
	normed := w.floats(width)
	for r, end := rowsOf(task, o.x.Rows); r < end; r++ {
		for s := range o.Gains.Rows {
			x := floats(o.x, r)[s*width:][:width]
			if o.Delta.Mem != nil {
				w.addTo(x, floats(o.Delta, r), 2*sigmoid32(floats(o.Logits, r)[s]))
			}
			w.normalize(normed, x, floats(o.Gains, s), o.Eps)
			w.store(o.dst.Row(r)[s*width*o.dst.Type.Size():], normed, o.dst.Type)
		}
	}
}

// MixStreams implements device.Device.
func (d *Device) MixStreams(dst, x, gates device.Tensor) {
	d.mixStreams = mixStreamsOp{dst, x, gates}
	d.pool.run(&d.mixStreams, intmath.CeilDiv(x.Rows, rowsPerTask))
}

type mixStreamsOp struct{ dst, x, gates device.Tensor }

func (o *mixStreamsOp) run(w *worker, task int) {
	width, gated := o.dst.Cols, w.floats(o.x.Cols)
	for r, end := rowsOf(task, o.x.Rows); r < end; r++ {
		device.Widen(gated, o.x.Row(r), o.x.Type)
		w.formula(device.SigmoidGate, gated, gated, floats(o.gates, r), 0)
		mean := floats(o.dst, r)
		clear(mean)
		for first := 0; first < len(gated); first += width {
			w.addTo(mean, gated[first:][:width], float32(width)/float32(len(gated)))
		}
	}
}

// GateStreams implements device.Device.
func (d *Device) GateStreams(dst, queries, keys, value device.Tensor) {
	d.gateStreams = gateStreamsOp{dst, queries, keys, value}
	d.pool.run(&d.gateStreams, intmath.CeilDiv(dst.Rows, rowsPerTask))
}

type gateStreamsOp struct{ dst, queries, keys, value device.Tensor }

func (o *gateStreamsOp) run(w *worker, task int) {
	width, products := o.value.Cols, w.floats(o.dst.Cols)
	for r, end := rowsOf(task, o.dst.Rows); r < end; r++ {
		w.formula(device.Product, products, floats(o.queries, r), floats(o.keys, r), 0)
		for first := 0; first < len(products); first += width {
			score := float64(w.sum(products[first:][:width])) / math.Sqrt(float64(width))
			if score != 0 {
				score = math.Copysign(math.Sqrt(max(math.Abs(score), device.LeastGateScore)), score)
			}
			w.formula(device.Scaled, floats(o.dst, r)[first:][:width], floats(o.value, r), floats(o.value, r), sigmoid32(float32(score)))
		}
	}
}
