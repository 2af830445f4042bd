package cpu

import (
	"lockstep/device"
	"lockstep/device/internal/intmath"
)

// convolveCols is the columns of a task of Convolve.
const convolveCols = 512

// HashNGrams implements device.Device.
func (d *Device) HashNGrams(ids, states device.Tensor, g device.NGrams) {
	multipliers, past := device.View[uint64](g.Multipliers.Row(0)), g.Past()
	heads := device.View[int32](g.Heads.Row(0))
	for i := range d.batch.Spans {
		span := &d.batch.Spans[i]
		var memory [device.MaxNGram]int32
		tokens := memory[:past+1] // the latest last
		for j, token := range device.View[int32](states.Row(int(span.State.From))) {
			if tokens[1+j] = token; span.Position == 0 {
				tokens[1+j] = g.EOS
			}
		}
		for row := span.Row; row < span.Row+span.Count; row++ {
			copy(tokens, tokens[1:])
			tokens[past] = d.embed.token(row)
			hashes, out := hashNGrams(tokens, multipliers, g.EOS), device.View[int32](ids.Row(row))
			for h := range out {
				head := device.NGramHead{Length: heads[3*h], First: heads[3*h+1], Rows: heads[3*h+2]}
				out[h] = head.First + int32(hashes[head.Length-1]%uint64(head.Rows))
			}
		}
		copy(device.View[int32](states.Row(int(span.State.To))), tokens[1:])
	}
}

// hashNGrams gives the hash of the last token, of the last two, and so on.
func hashNGrams(tokens []int32, multipliers []uint64, eos int32) (hashes [device.MaxNGram]uint64) {
	hash, ended := uint64(0), false
	for back, multiplier := range multipliers {
		token := tokens[len(tokens)-1-back]
		if ended = ended || back > 0 && token == eos; ended {
			token = eos
		}
		hash ^= uint64(uint32(token)) * multiplier
		hashes[back] = hash
	}
	return hashes
}

// Gather implements device.Device.
func (d *Device) Gather(dst, ids device.Tensor, w device.Weight, scale float32) {
	d.gather = gatherOp{dst, ids, w.(*table), scale}
	d.pool.run(&d.gather, intmath.CeilDiv(dst.Rows, rowsPerTask))
}

type gatherOp struct {
	dst, ids device.Tensor
	table    *table
	scale    float32
}

func (o *gatherOp) run(w *worker, task int) {
	all := w.floats(o.dst.Cols)
	for r, end := rowsOf(task, o.dst.Rows); r < end; r++ {
		for h, id := range device.View[int32](o.ids.Row(r)) {
			device.Widen(all[h*o.table.Cols:], o.table.Row(int(id)), o.table.Type)
		}
		w.formula(device.Scaled, all, all, all, o.scale)
		w.store(o.dst.Row(r), all, o.dst.Type)
	}
}

// Convolve implements device.Device.
func (d *Device) Convolve(dst, x, states device.Tensor, c device.Convolution) {
	d.convolution = convolveOp{dst, x, states, c, d.batch.Spans, intmath.CeilDiv(x.Cols, convolveCols)}
	d.pool.run(&d.convolution, len(d.batch.Spans)*d.convolution.parts)
}

// convolveOp takes some columns through one span in each task. A slot has the rows before the span, the latest last.
type convolveOp struct {
	dst, x, states device.Tensor
	device.Convolution
	spans []device.Span
	parts int // of a row
}

func (o *convolveOp) run(w *worker, task int) {
	span, lo, past := &o.spans[task/o.parts], task%o.parts*convolveCols, o.Past()
	hi := min(lo+convolveCols, o.x.Cols)
	scratch := w.floats(3 * convolveCols)
	sum, product, zero := scratch[:hi-lo], scratch[convolveCols:][:hi-lo], scratch[2*convolveCols:][:hi-lo]
	clear(zero)
	// input counts from the span's first row.
	input := func(i int) []float32 {
		if i >= 0 {
			return floats(o.x, span.Row+i)[lo:hi]
		} else if span.Position == 0 {
			return zero
		}
		return floats(o.states, int(span.State.From))[(past+i)*o.x.Cols:][lo:hi]
	}

	for i := range span.Count {
		clear(sum)
		for tap := range o.Taps.Rows {
			w.formula(device.Product, product, input(i-past+tap*o.Dilation), floats(o.Taps, tap)[lo:hi], 0)
			w.addTo(sum, product, 1)
		}
		w.formula(device.SigmoidGate, sum, sum, sum, 0)
		w.addTo(floats(o.dst, span.Row+i)[lo:hi], sum, 1)
	}
	// In this order, a slot that moves on in place is read before it is written.
	for i := range past {
		copy(floats(o.states, int(span.State.To))[i*o.x.Cols:][lo:hi], input(span.Count-past+i))
	}
}
