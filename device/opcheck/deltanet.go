package opcheck

import (
	"fmt"
	"math"
	"slices"

	"lockstep/device"
)

// DeltaNetFeature is the Feature of the cases of Gated DeltaNet.
const DeltaNetFeature = "DeltaNet"

func deltaNetCases() []Case {
	const dim = device.MaxDeltaDim
	return []Case{
		quickFor(DeltaNetFeature, "narrow", deltaNet(device.DeltaHeads{First: 2, Count: 2, Group: 3, KeyDim: 32, ValueDim: 64}, true, 1, 2, 5)),
		quickFor(DeltaNetFeature, "wide", deltaNet(device.DeltaHeads{Count: 2, Group: 1, KeyDim: dim, ValueDim: dim}, false, 1, 83)),
		thorough("DeltaNet/odd heads", deltaNet(device.DeltaHeads{First: 1, Count: 4, Group: 2, KeyDim: 96, ValueDim: 32}, false, 3, 1, 4, 66)),
		thorough("DeltaNet/wide heads", deltaNet(device.DeltaHeads{First: 1, Count: 2, Group: 2, KeyDim: dim, ValueDim: dim}, true, 2, 16, 64)),
	}
}

// deltaLayer is a DeltaNet, with its weights on the host too.
type deltaLayer struct {
	device.DeltaNet
	conv, rate, bias, gain matrix
}

// deltaSequence is what the definition keeps of a sequence.
type deltaSequence struct {
	inputs   [][]float32
	matrices [][]float64 // for each head
	rounded  bool        // a device may have multiplied some of it in 16 bits
}

func (s deltaSequence) clone() deltaSequence {
	s.inputs, s.matrices = slices.Clone(s.inputs), slices.Clone(s.matrices)
	for i, m := range s.matrices {
		s.matrices[i] = slices.Clone(m)
	}
	return s
}

// deltaNet checks sequences that start with spans of these lengths.
func deltaNet(h device.DeltaHeads, sigmoidGate bool, lengths ...int) func(*bench) {
	return func(b *bench) {
		l, sequences := b.deltaLayer(h, sigmoidGate), make([]deltaSequence, slotsFor(lengths))
		b.stateBatches("DeltaNet", h.Count*h.HeadState(), lengths, func(t device.DType, states device.Tensor, spans []stateSpan) {
			b.deltaBatch(l, t, states, sequences, spans)
		})
	}
}

func (b *bench) deltaLayer(h device.DeltaHeads, sigmoidGate bool) *deltaLayer {
	b.must(b.d.PrepareDeltaNet(h))
	l := &deltaLayer{
		conv: b.random(device.F32, device.ConvTaps, h.ConvCols()),
		rate: newMatrix(device.F32, 1, h.Count, func(i int) float32 { return []float32{0.02, 0.4, 16}[i%3] }),
		bias: b.random(device.F32, 1, h.Count),
		gain: b.random(device.F32, 1, h.ValueDim),
	}
	l.DeltaNet = device.DeltaNet{
		Heads: h, Conv: b.upload(l.conv), Rate: b.upload(l.rate), StepBias: b.upload(l.bias), Gain: b.upload(l.gain),
		Eps: 1e-4, SigmoidGate: sigmoidGate,
	}
	return l
}

// deltaBatch checks one batch, and brings sequences, which has an entry for each slot, up to date.
func (b *bench) deltaBatch(l *deltaLayer, t device.DType, states device.Tensor, sequences []deltaSequence, spans []stateSpan) {
	h, batch := l.Heads, b.stateBatch(spans)
	x := b.random(device.F32, len(batch.Tokens), h.InputCols())
	// One step is too large for a plain exp, and has the last head forget everything.
	x.row(min(6, x.Rows-1))[h.Columns(h.Count-1).Step] = 1e4
	device.Narrow(x.Mem.(device.HostMemory), x.values, device.F32)

	var want, slack [][]float64
	for _, span := range batch.Spans {
		s := sequences[span.State.From].clone()
		s.rounded = s.rounded || span.Count > 1 && b.d.InputType(device.BF16) == device.BF16
		for r := span.Row; r < span.Row+span.Count; r++ {
			values, slacks := l.advance(&s, x.row(r))
			want, slack = append(want, values), append(slack, slacks)
		}
		sequences[span.State.To] = s
	}
	b.d.Stage(batch)
	b.expect(fmt.Sprintf("DeltaNet of %+v over %v", h, spans), t, x.Rows, h.Count*h.ValueDim,
		func(dst device.Tensor) { b.d.DeltaNet(dst, b.upload(x), states, l.DeltaNet) },
		func(r, c int) (float64, float64) { return want[r][c], slack[r][c] })
}

func sigmoidOf(x float64) float64 { return 1 / (1 + math.Exp(-x)) }

// advance takes a sequence through one position, and returns the results with their slacks.
func (l *deltaLayer) advance(s *deltaSequence, in []float32) (want, slack []float64) {
	h := l.Heads
	for len(s.matrices) < h.Count {
		s.matrices = append(s.matrices, make([]float64, h.KeyDim*h.ValueDim))
	}
	s.inputs = append(s.inputs, in)
	rounding := 16 * unit[device.F32]
	if s.rounded {
		rounding = unit[device.BF16] / 2
	}
	for head := range h.Count {
		out, size := l.deltaRule(s, head)
		var squares float64
		for _, v := range out {
			squares += v * v
		}
		norm := math.Sqrt(squares/float64(h.ValueDim) + float64(l.Eps))
		for j, v := range out {
			gate := float64(in[h.Columns(head).Gate+j])
			by := float64(l.gain.values[j]) * sigmoidOf(gate) / norm
			if !l.SigmoidGate {
				by *= gate
			}
			// The result's error counts once by itself, and once more through the norm.
			want, slack = append(want, v*by), append(slack, math.Abs(by)*rounding*size*(2+math.Abs(v)/norm))
		}
	}
	return want, slack
}

// deltaRule updates a head's matrix for the sequence's last input, and returns its product with the query.
// size is the largest that an element of the product could be if no term cancelled another.
func (l *deltaLayer) deltaRule(s *deltaSequence, head int) (out []float64, size float64) {
	h, at, in, m := l.Heads, l.Heads.Columns(head), s.inputs[len(s.inputs)-1], s.matrices[head]
	query, key := ofUnitLength(l.convolved(s, at.Query, h.KeyDim)), ofUnitLength(l.convolved(s, at.Key, h.KeyDim))
	softplus := float64(in[at.Step]) + float64(l.bias.values[head])
	if softplus < 100 {
		softplus = math.Log1p(math.Exp(softplus))
	}
	decay, beta := math.Exp(-float64(l.rate.values[head])*softplus), sigmoidOf(float64(in[at.Beta]))
	for j, value := range l.convolved(s, at.Value, h.ValueDim) {
		column := m[j*h.KeyDim:][:h.KeyDim]
		for i := range column {
			column[i] *= decay
			value -= key[i] * column[i]
		}
		var sum, sizes float64
		for i := range column {
			column[i] += key[i] * value * beta
			term := query[i] / math.Sqrt(float64(h.KeyDim)) * column[i]
			sum, sizes = sum+term, sizes+math.Abs(term)
		}
		out, size = append(out, sum), max(size, sizes)
	}
	return out, size
}

// convolved is n columns of the sequence's last position, after the convolution and its activation.
func (l *deltaLayer) convolved(s *deltaSequence, first, n int) []float64 {
	out := make([]float64, n)
	for i := range out {
		for back := range min(device.ConvTaps, len(s.inputs)) {
			out[i] += float64(s.inputs[len(s.inputs)-1-back][first+i]) * float64(l.conv.row(device.ConvTaps - 1 - back)[first+i])
		}
		out[i] *= sigmoidOf(out[i])
	}
	return out
}

func ofUnitLength(v []float64) []float64 {
	squares := device.DeltaEps
	for _, x := range v {
		squares += x * x
	}
	for i := range v {
		v[i] /= math.Sqrt(squares)
	}
	return v
}
