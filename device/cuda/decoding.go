//go:build cuda

package cuda

import (
	"cmp"
	"slices"

	"lockstep/device/cuda/kernels"
	"lockstep/device/cuda/tuning"
	"lockstep/device/internal/intmath"
)

const (
	// pieceStep is the positions that a block of attention takes at once,
	// and leastPiece those that the decode kernel fetches before its first wait.
	pieceStep  = kernels.AttentionWarps * kernels.Page
	leastPiece = kernels.AttentionStages * pieceStep
)

// decodePlan is how the spans of one row attend.
type decodePlan struct {
	uncut []kernels.Piece // one for each such span, in order
	fill  fill

	whole cutRows

	// If rows share prefixes, a layer that sees all positions reads those in tiles, and then what is unshared.
	sharers  staged[kernels.Sharer]
	unshared cutRows
	sorted   []kernels.Piece

	// Unless middle is 0, the pass runs in halves that meet at that row: see lanes.
	middle                 int
	halves                 [2]cutRows
	productMultiprocessors int
}

// fill is what plans need to know of the GPU and the heads.
type fill struct {
	pieces, tiles int // that keep the GPU busy
	tileReads     int // how many rows' pieces read as much as a tile does, which reads again for each query head
}

// cutRows is the work of one launch of the decode kernel, and of the merge after it.
type cutRows struct {
	pieces staged[kernels.Piece]
	merges staged[kernels.Merge]
}

func (e *decodePlan) cuts() [4]*cutRows {
	return [...]*cutRows{&e.whole, &e.unshared, &e.halves[0], &e.halves[1]}
}

// reserve returns the bytes that the lists may take on the GPU.
func (e *decodePlan) reserve(spans, multiprocessors int) (bytes int) {
	e.fill = fill{1, 1, 1}
	e.uncut, e.sorted = make([]kernels.Piece, 0, spans), make([]kernels.Piece, 0, spans)
	for _, c := range e.cuts() {
		bytes += c.pieces.reserve(spans+mostResident*multiprocessors) + c.merges.reserve(spans)
	}
	return bytes + e.sharers.reserve(spans)
}

func (e *decodePlan) reset() {
	e.uncut, e.sharers.list, e.middle = e.uncut[:0], e.sharers.list[:0], 0
	for _, c := range e.cuts() {
		c.pieces.list, c.merges.list = c.pieces.list[:0], c.merges.list[:0]
	}
}

func (e *decodePlan) place(b *batch) {
	e.sharers.place(b)
	for _, c := range e.cuts() {
		c.pieces.place(b)
		c.merges.place(b)
	}
}

func (e *decodePlan) shares() bool { return len(e.sharers.list) > 0 }

// planDecoding fills the lists for the spans of one row, and pads them if the batch has a bucket.
func (d *Device) planDecoding() {
	b := &d.batch
	if d.options.Deterministic {
		tiles := &b.tiles[kernels.Grouped]
		for _, p := range b.uncut {
			tiles.list = append(tiles.list, kernels.Tile{Row: p.Row, Count: 1, Position: p.End - 1, SpanEnd: p.End, Pages: p.Pages})
		}
		slices.SortFunc(tiles.list, func(x, y kernels.Tile) int { return cmp.Compare(y.SpanEnd, x.SpanEnd) })
		tiles.pad(b.bucket)
		return
	}

	b.whole.cut(b.uncut, b.fill.pieces, 0)
	b.whole.pad(b.bucket, b.fill.pieces)
	if d.choose(tuning.Shape{Op: tuning.Decode}).Candidate == tuning.SharedPrefix {
		b.sharePrefixes()
	}
	if b.shares() || b.bucket < 2*rowAlign {
		return
	}
	if choice := d.choose(tuning.Shape{Op: tuning.Pass, Size: b.bucket}); choice.Candidate == tuning.HalfBatches && d.lanes.opened() {
		b.middle = intmath.RoundUp(b.bucket/2, rowAlign)
		b.productMultiprocessors = d.facts.Multiprocessors * (4 - choice.Variant) / 4
		first := min(b.middle, len(b.uncut))
		slot := b.halves[0].cut(b.uncut[:first], b.fill.pieces, 0)
		b.halves[1].cut(b.uncut[first:], b.fill.pieces, slot)
		b.halves[0].pad(b.middle, b.fill.pieces)
		b.halves[1].pad(b.bucket-b.middle, b.fill.pieces)
	}
}

// cut cuts every row that is longer than 1/spare of all the positions to be read. That adds at most spare pieces.
// The Slot of an uncut row counts the partial results that it has from elsewhere, which come first in its merge.
// Apart from those of such rows, it takes at most 2*spare slots, from slot on. It returns the next.
func (c *cutRows) cut(rows []kernels.Piece, spare int, slot int32) int32 {
	total := 0
	for _, p := range rows {
		total += int(p.End - p.Begin)
	}
	longest := max(intmath.CeilDiv(total, spare), leastPiece)

	for _, row := range rows {
		length := int(row.End - row.Begin)
		size := intmath.RoundUp(intmath.CeilDiv(length, intmath.CeilDiv(length, longest)), pieceStep)
		if size >= length && row.Slot == 0 {
			row.Slot = -1
			c.pieces.list = append(c.pieces.list, row)
			continue
		}
		first := slot
		slot += row.Slot
		for p := row; p.Begin < row.End; p.Begin = p.End {
			p.End, p.Slot = min(p.Begin+int32(size), row.End), slot
			c.pieces.list = append(c.pieces.list, p)
			slot++
		}
		c.merges.list = append(c.merges.list, kernels.Merge{Row: row.Row, Slot: first, Count: slot - first})
	}
	// Blocks start in order, so the longest go first and the shortest fill the gaps.
	slices.SortFunc(c.pieces.list, func(x, y kernels.Piece) int { return cmp.Compare(y.End-y.Begin, x.End-x.Begin) })
	return slot
}

// pad gives the lists the most that so many rows can need, unless that is 0.
func (c *cutRows) pad(rows, spare int) {
	if rows > 0 {
		c.pieces.pad(rows + spare)
		c.merges.pad(min(rows, spare))
	}
}
