package opcheck

import (
	"math"
	"slices"

	"lockstep/device"
)

// stateSpan is a span of a case for an op with recurrent state.
type stateSpan struct {
	device.Slots
	position, rows int
}

// slotsFor is how many slots stateBatches uses.
func slotsFor(lengths []int) int { return len(lengths) + 2 }

// stateBatches starts a sequence of each length, in slots that hold NaN. Then it continues them in place, but for
// the last, whose slot is a snapshot for two more. At the end a batch that only decodes continues every slot.
// Each batch has another type for its result.
func (b *bench) stateBatches(op string, width int, lengths []int, check func(t device.DType, states device.Tensor, spans []stateSpan)) {
	positions, last := make([]int, slotsFor(lengths)), int32(len(lengths)-1)
	span := func(from, to int32, rows int) stateSpan {
		s := stateSpan{device.Slots{From: from, To: to}, positions[from], rows}
		positions[to] = s.position + rows
		return s
	}
	var starts, continues, decodes []stateSpan
	for slot := range last + 1 {
		starts = append(starts, span(slot, slot, lengths[slot]))
	}
	for slot := range last {
		continues = append(continues, span(slot, slot, 2*int(slot)+1))
	}
	continues = append(continues, span(last, last+1, 1), span(last, last+2, 2))
	for slot := range last + 3 {
		decodes = append(decodes, span(slot, slot, 1))
	}

	const margin = 16
	slots := b.upload(newMatrix(device.F32, len(positions), width+2*margin, func(int) float32 { return float32(math.NaN()) }))
	types := []device.DType{device.F32, b.d.InputType(device.BF16), b.d.InputType(device.F16)}
	for i, spans := range [][]stateSpan{starts, continues, decodes} {
		check(types[i], slots.ColRange(margin, margin+width), spans)
	}
	for _, edge := range []int{0, margin + width} {
		if slices.ContainsFunc(b.download(slots.ColRange(edge, edge+margin)).values, func(v float32) bool { return !math.IsNaN(float64(v)) }) {
			b.failf("%s wrote outside its columns of the state", op)
		}
	}
}

// stateBatch lays spans out, with tokens of 0.
func (b *bench) stateBatch(spans []stateSpan) *device.Batch {
	batch := &device.Batch{}
	for _, s := range spans {
		span := device.Span{Row: len(batch.Tokens), Count: s.rows, Position: s.position, State: s.Slots}
		span.Pages[0] = make([]int32, (span.Position+span.Count)/b.d.PageSize()+1)
		batch.Spans, batch.Tokens = append(batch.Spans, span), append(batch.Tokens, make([]int32, s.rows)...)
	}
	return batch
}

// continueAll appends each row of a batch to the past of its span, which pasts has for each slot, and visits the result.
func continueAll[T any](pasts [][]T, batch *device.Batch, row func(r int) T, visit func(sequence []T)) {
	for _, span := range batch.Spans {
		sequence := slices.Clone(pasts[span.State.From])
		for r := span.Row; r < span.Row+span.Count; r++ {
			sequence = append(sequence, row(r))
			visit(sequence)
		}
		pasts[span.State.To] = sequence
	}
}
