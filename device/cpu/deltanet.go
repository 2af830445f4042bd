package cpu

import (
	"math"

	"lockstep/device"
)

const (
	// deltaRows is how many positions a head prepares at once. Its matrix is read one more time for each such run.
	deltaRows = 64
	// pastRows is how many positions before its own a convolution reads.
	pastRows = device.ConvTaps - 1
)

// PrepareDeltaNet implements device.Device.
func (d *Device) PrepareDeltaNet(device.DeltaHeads) error { return nil }

// DeltaNet implements device.Device. It goes position by position, so how a sequence is cut into spans changes no bit.
func (d *Device) DeltaNet(dst, x, states device.Tensor, n device.DeltaNet) {
	d.deltaNet = deltaNetOp{dst, x, states, n, d.batch.Spans}
	d.pool.run(&d.deltaNet, len(d.batch.Spans)*n.Heads.Count)
}

// deltaNetOp takes one head through one span in each task. A head's matrix is stored as panels.
type deltaNetOp struct {
	dst, x, states device.Tensor
	device.DeltaNet
	spans []device.Span
}

// deltaRun is some consecutive positions of one head, in a thread's scratch memory.
type deltaRun struct {
	head        int
	at          device.DeltaColumns
	first, rows int // in the batch
	// Each row of work is a query, a key, a value, a decay and a beta. The head's result replaces the value.
	work    operand
	factors []float32 // one for each row
}

func (o *deltaNetOp) run(w *worker, task int) {
	h, span := &o.Heads, &o.spans[task/o.Heads.Count]
	r := deltaRun{head: task % h.Count, at: h.Columns(task % h.Count)}
	pitch := h.Channels() + group
	scratch := w.floats(deltaRows + (pastRows+deltaRows)*pitch)
	r.factors, r.work = scratch[:deltaRows], operand{device.Raw(scratch[deltaRows:]), 4 * pitch}

	state := o.startState(span, r.head)
	past, matrix := state[:pastRows*h.Channels()], state[pastRows*h.Channels():]
	for done := 0; done < span.Count; done += deltaRows {
		r.first, r.rows = span.Row+done, min(deltaRows, span.Count-done)
		o.convolve(w, &r, past)
		o.prepare(w, &r)
		row := r.work.row(0, pitch)
		for col := 0; col < h.ValueDim; col += panelCols {
			w.deltaRule(&matrix[col*h.KeyDim], &row[0], &row[2*h.KeyDim+col], &row[h.Channels()], r.work.stride, r.rows, h.KeyDim)
		}
		o.finish(w, &r)
	}
}

// startState returns a head's part of the slot that a span writes, set to what the span starts from.
func (o *deltaNetOp) startState(span *device.Span, head int) []float32 {
	size := o.Heads.HeadState()
	state := floats(o.states, int(span.State.To))[head*size:][:size]
	if span.Position == 0 {
		clear(state)
	} else if span.State.From != span.State.To {
		copy(state, floats(o.states, int(span.State.From))[head*size:])
	}
	return state
}

// convolve fills a run's queries, keys and values, and moves past on to the run's last inputs.
func (o *deltaNetOp) convolve(w *worker, r *deltaRun, past []float32) {
	h, channels, taps := &o.Heads, o.Heads.Channels(), operandOf(o.Conv)
	parts := [...]struct{ from, to, n int }{{r.at.Query, 0, h.KeyDim}, {r.at.Key, h.KeyDim, h.KeyDim}, {r.at.Value, 2 * h.KeyDim, h.ValueDim}}
	for i := range pastRows {
		copy(r.work.row(i, channels), past[i*channels:])
	}
	for i := range r.rows {
		in, out := floats(o.x, r.first+i), r.work.row(pastRows+i, channels)
		for _, p := range parts {
			copy(out[p.to:], in[p.from:][:p.n])
		}
	}
	for i := range pastRows {
		copy(past[i*channels:], r.work.row(r.rows+i, channels))
	}
	for _, p := range parts {
		w.convolve(&r.work.row(0, channels)[p.to], r.work.stride, r.rows, p.n, &floats(o.Conv, 0)[p.from], taps.stride)
	}
}

// prepare normalises a run's queries and keys, and works out its decays and betas.
func (o *deltaNetOp) prepare(w *worker, r *deltaRun) {
	h, channels := &o.Heads, o.Heads.Channels()
	rate, bias := floats(o.Rate, 0)[r.head], floats(o.StepBias, 0)[r.head]
	r.setLengths(w, r.work, h.KeyDim, h.QueryScale())
	r.setLengths(w, r.work.at(0, 4*h.KeyDim), h.KeyDim, 1)
	for i := range r.rows {
		in, row := floats(o.x, r.first+i), r.work.row(i, channels+2)
		row[channels] = decay(rate, in[r.at.Step]+bias)
		row[channels+1] = float32(1 / (1 + math.Exp(-float64(in[r.at.Beta]))))
	}
}

// setLengths scales a run's queries or keys, of n numbers each, to that length or a little less.
func (r *deltaRun) setLengths(w *worker, vectors operand, n int, length float32) {
	for i := range r.rows {
		squares := w.sumSquares(&vectors.row(i, n)[0], n)
		r.factors[i] = length / float32(math.Sqrt(float64(squares+device.DeltaEps)))
	}
	w.storeRows(vectors, device.F32, vectors, n, r.factors[:r.rows])
}

// decay is the share of its matrix that a head keeps. Like expSum, it never gives a subnormal number.
func decay(rate, step float32) float32 {
	softplus := float64(max(step, 0)) + math.Log1p(math.Exp(-math.Abs(float64(step))))
	exponent := -float64(rate) * softplus
	if exponent <= expFloor {
		return 0
	}
	return float32(math.Exp(exponent))
}

// finish normalises and gates a run's results, and stores them.
func (o *deltaNetOp) finish(w *worker, r *deltaRun) {
	h, gain := &o.Heads, floats(o.Gain, 0)
	for i := range r.rows {
		out, gate := r.work.row(i, h.Channels())[2*h.KeyDim:], floats(o.x, r.first+i)[r.at.Gate:][:h.ValueDim]
		w.normalize(out, out, gain, o.Eps)
		if !o.SigmoidGate {
			w.formulas[device.Product](&out[0], &out[0], &gate[0], len(out), 0)
		}
		w.formulas[device.SigmoidGate](&out[0], &out[0], &gate[0], len(out), 0)
		w.store(o.dst.Row(r.first + i)[r.head*h.ValueDim*o.dst.Type.Size():], out, o.dst.Type)
	}
}
