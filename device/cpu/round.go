package cpu

import (
	"math"
	"unsafe"

	"lockstep/device"
	"lockstep/device/internal/intmath"
)

// roundFunc rounds total inputs to signed bytes, in groups of n, of which the last may be short. A group's step is its
// largest size times byLargest, plus least. In dst a group is an int32 from which its integer sums start, then
// its bytes, then its step as a float32. That start is -offset times the sum of the bytes.
type roundFunc func(dst, x *byte, total, n int, byLargest, least float32, offset int)

// roundedExtra is what a group of rounded inputs takes beside its bytes.
const roundedExtra = 8

// roundOp rounds some rows of a product's input in each task. A row's result depends on that row alone.
type roundOp struct {
	dst, x operand
	rows   int
	kernel roundFunc
	w      *weight
}

// round returns x as the integer kernels of w take it. The result is valid until the next call.
func (d *Device) round(x device.Tensor, w *weight) operand {
	o := &d.rounding
	// An odd number of cache lines keeps the rows of a tile in different sets.
	o.dst.stride = 64 * (intmath.CeilDiv(w.quantized.inputBytes(w.steps, w.quantized.groupSteps), 64) | 1)
	if n := x.Rows * o.dst.stride; n > len(o.dst.data) {
		o.dst.data = make([]byte, n+n/2)
	}
	o.x, o.rows, o.kernel, o.w = operandOf(x), x.Rows, d.k.round[x.Type], w
	d.pool.run(o, intmath.CeilDiv(x.Rows, rowsPerTask))
	return o.dst
}

func (o *roundOp) run(_ *worker, task int) {
	q := o.w.quantized
	byLargest, least := float32(1.0/127), float32(0x1p-100)
	if q.inputScale != 0 {
		byLargest, least = 0, q.inputScale
	}
	for r, end := rowsOf(task, o.rows); r < end; r++ {
		o.kernel(&o.dst.at(r, 0).data[0], &o.x.at(r, 0).data[0], o.w.steps*q.depth(), q.groupSteps*q.depth(), byLargest, least, q.offset())
	}
}

func referenceRound(t device.DType) roundFunc {
	return func(dst, x *byte, total, n int, byLargest, least float32, offset int) {
		out, src := unsafe.Slice(dst, total+intmath.CeilDiv(total, n)*roundedExtra), unsafe.Slice(x, total*t.Size())
		var memory [largestRoundedGroup]float32
		for ; total > 0; total -= n {
			n = min(n, total)
			inputs, largest, sum := memory[:n], float32(0), 0
			device.Widen(inputs, src[:n*t.Size()], t)
			for _, v := range inputs {
				largest = max(largest, v, -v)
			}
			step := float32(largest*byLargest) + least
			for i, v := range inputs {
				level := int8(math.RoundToEven(float64(min(max(v*(1/step), -127), 127))))
				out[4+i], sum = byte(level), sum+int(level)
			}
			device.View[int32](out)[0], device.View[float32](out[4+n:])[0] = int32(-offset*sum), step
			out, src = out[n+roundedExtra:], src[n*t.Size():]
		}
	}
}
