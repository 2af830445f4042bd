//go:build cuda

package cuda

import (
	"cmp"
	"slices"
	"unsafe"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/internal/intmath"
	"lockstep/device/opcheck"
)

const (
	tileRows = kernels.TileRows
	// pieceStep is the positions that a block of the decode kernel takes at once,
	// and leastPiece those that it fetches before its first wait.
	pieceStep  = kernels.AttentionWarps * kernels.Page
	leastPiece = kernels.AttentionStages * pieceStep
)

// batch is a device.Batch as the kernels read it. Its lists reach the GPU in one copy, of image.
//
// In a batch that only decodes, every list before the page table is padded to a length that
// follows from its bucket. The addresses and grids of a pass are then the same for
// all batches of a bucket, which lets one recording serve them.
type batch struct {
	rows                  []kernels.Row
	draws                 []kernels.Draw
	causal, bidirectional tileList
	pieces                []kernels.Piece
	merges                []kernels.Merge
	tables                [device.MaxCacheGroups]pageTable
	tableLength           int // of each table whose group all spans have
	spans                 []kernels.Span

	sampling sampling

	// at is where the lists are on the GPU.
	at struct {
		rows   kernels.Pointer[kernels.Row]
		draws  kernels.Pointer[kernels.Draw]
		pieces kernels.Pointer[kernels.Piece]
		merges kernels.Pointer[kernels.Merge]
		spans  kernels.Pointer[kernels.Span]
	}
	image []byte
	onGPU device.Tensor

	spare    int // how many more pieces than decoding rows there may be
	bucket   int // the rows of a batch that only decodes, with its padding; else 0
	selected int // the draws that Select copies

	// What the batch asks of the ops' arguments.
	spanCount, spanRows, picksNeeded, positionsNeeded, slotsNeeded int
}

// tileList is the work of one launch of the prefill kernel.
type tileList struct {
	tiles []kernels.Tile
	at    kernels.Pointer[kernels.Tile]
}

func sizeOf[T any]() int {
	var record T
	return int(unsafe.Sizeof(record))
}

// mostSpans, like the other limits of a batch, leaves room for the start-up check.
func (d *Device) mostSpans() int { return max(d.options.MaxDraws, opcheck.QuickDraws) }

func (d *Device) openBatch() (err error) {
	rows, spans := max(d.options.MaxRows, opcheck.QuickRows), d.mostSpans()
	b := &d.batch
	b.rows = make([]kernels.Row, 0, rows)
	b.draws = make([]kernels.Draw, 0, spans)
	b.causal.tiles = make([]kernels.Tile, 0, rows/tileRows+spans)
	b.bidirectional.tiles = make([]kernels.Tile, 0, rows/tileRows+spans)
	b.pieces = make([]kernels.Piece, 0, spans+mostResident*d.facts.Multiprocessors)
	b.merges = make([]kernels.Merge, 0, spans)
	b.tables[0].pages = make([]int32, 0, d.longestTable())
	b.spans = make([]kernels.Span, 0, spans)
	b.spare = 1

	bytes := room(b.rows) + room(b.draws) + room(b.causal.tiles) + room(b.bidirectional.tiles) +
		room(b.pieces) + room(b.merges) + room(b.tables[0].pages) + room(b.spans)
	b.image = make([]byte, 0, bytes)
	b.onGPU, err = d.reserve(device.Dense(device.F32, 1, bytes/4))
	return err
}

func room[T any](list []T) int { return cap(list) * sizeOf[T]() }

// Stage implements device.Device.
func (d *Device) Stage(from *device.Batch) {
	b := &d.batch
	b.translate(from)
	b.cutPieces()
	rows, most := len(from.Tokens), min(d.options.MaxRows, d.options.MaxDraws)
	onlyDecodes := rows == len(from.Spans) && rows == len(from.Draws)
	if onlyDecodes && rows > 0 && rows <= most {
		b.pad(min(bucketOf(rows), most))
	}

	b.image = b.image[:0]
	b.at.rows = place(b, b.rows)
	b.at.draws = place(b, b.draws)
	b.causal.at = place(b, b.causal.tiles)
	b.bidirectional.at = place(b, b.bidirectional.tiles)
	b.at.pieces = place(b, b.pieces)
	b.at.merges = place(b, b.merges)
	b.at.spans = place(b, b.spans)
	b.tables[0].at = kernels.Address(place(b, b.tables[0].pages))
	must(len(b.image) <= b.onGPU.Bytes(), "Stage")
	// The copy runs after the pass before, so one image on the GPU is enough.
	d.Write(b.onGPU.ColRange(0, len(b.image)/4), b.image)
	d.sendPageTables()
	d.sendSampling()
}

// place appends a list to the image, and returns the address that it will have.
func place[T any](b *batch, list []T) kernels.Pointer[T] {
	at := pointer[T](b.onGPU) + kernels.Pointer[T](len(b.image))
	b.image = append(b.image, raw(list)...)
	return at
}

func raw[T any](list []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(list))), len(list)*sizeOf[T]())
}

func (b *batch) reset() {
	b.rows = b.rows[:0]
	b.draws = b.draws[:0]
	b.causal.tiles = b.causal.tiles[:0]
	b.bidirectional.tiles = b.bidirectional.tiles[:0]
	b.pieces = b.pieces[:0]
	b.merges = b.merges[:0]
	b.spans = b.spans[:0]
	for group := range b.tables {
		t := &b.tables[group]
		*t = pageTable{pages: t.pages[:0], own: t.own}
	}
	b.sampling.reset()
	b.tableLength, b.bucket = 0, 0
	b.spanRows, b.picksNeeded, b.positionsNeeded, b.slotsNeeded = 0, 0, 0, 0
}

// translate fills the lists, with one piece for each decoding row.
func (b *batch) translate(from *device.Batch) {
	b.reset()
	for _, token := range from.Tokens {
		b.rows = append(b.rows, kernels.Row{Token: token, Picked: -1, Position: -1})
		b.picksNeeded = max(b.picksNeeded, -int(token))
	}
	for i := range from.Spans {
		b.addSpan(&from.Spans[i])
	}
	// Blocks start in order, so the longest go first and the shortest fill the gaps.
	slices.SortFunc(b.causal.tiles, func(x, y kernels.Tile) int { return cmp.Compare(y.Position, x.Position) })
	slices.SortFunc(b.bidirectional.tiles, func(x, y kernels.Tile) int { return cmp.Compare(y.SpanEnd, x.SpanEnd) })

	for i := range from.Draws {
		b.draws = append(b.draws, b.sampling.add(&from.Draws[i], from.Tokens))
	}
	b.selected = len(from.Draws)
	b.spanCount = len(from.Spans)
}

func (b *batch) addSpan(s *device.Span) {
	row, count, position := int32(s.Row), int32(s.Count), int32(s.Position)
	end := position + count
	pages := b.addPages(&s.Pages, intmath.CeilDiv(int(end), kernels.Page))
	b.spans = append(b.spans, kernels.Span{Row: row, Count: count, Position: position, From: s.State.From, To: s.State.To})
	b.spanRows = s.Row + s.Count
	b.positionsNeeded = max(b.positionsNeeded, int(end))
	b.slotsNeeded = max(b.slotsNeeded, int(s.State.From)+1, int(s.State.To)+1)

	for i := range count {
		r := &b.rows[row+i]
		r.Position = position + i
		r.Pages = pages
		r.End = r.Position + 1
		if s.Bidirectional {
			r.End = end
		}
	}

	if count == 1 {
		b.pieces = append(b.pieces, kernels.Piece{Row: row, Pages: pages, End: end, Length: end, Slot: -1})
		return
	}
	list := &b.causal
	if s.Bidirectional {
		list = &b.bidirectional
	}
	for i := int32(0); i < count; i += tileRows {
		list.tiles = append(list.tiles, kernels.Tile{
			Row: row + i, Count: min(count-i, tileRows), Position: position + i, SpanEnd: end, Pages: pages,
		})
	}
}

// cutPieces cuts every row that is longer than 1/spare of all the positions to be
// read. That adds at most spare pieces, and takes at most 2*spare slots.
func (b *batch) cutPieces() {
	total := 0
	for _, p := range b.pieces {
		total += int(p.End)
	}
	longest := max(intmath.CeilDiv(total, b.spare), leastPiece)

	slot := int32(0)
	for i, whole := range b.pieces {
		parts := intmath.CeilDiv(int(whole.End), longest)
		size := int32(intmath.RoundUp(intmath.CeilDiv(int(whole.End), parts), pieceStep))
		if size >= whole.End {
			continue
		}
		first := slot
		for begin := int32(0); begin < whole.End; begin += size {
			p := whole
			p.Begin = begin
			p.End = min(begin+size, whole.End)
			p.Slot = slot
			slot++
			if begin == 0 {
				b.pieces[i] = p
			} else {
				b.pieces = append(b.pieces, p)
			}
		}
		b.merges = append(b.merges, kernels.Merge{Row: whole.Row, Slot: first, Count: slot - first})
	}
	slices.SortFunc(b.pieces, func(x, y kernels.Piece) int { return cmp.Compare(y.End-y.Begin, x.End-x.Begin) })
}

// pad adds rows that store and attend to nothing, with empty spans, and draws that cost the least.
func (b *batch) pad(bucket int) {
	b.bucket = bucket
	for len(b.rows) < bucket {
		b.draws = append(b.draws, kernels.Draw{Row: int32(len(b.rows)), TopP: 1, Logprobs: device.NoLogprobs})
		b.rows = append(b.rows, kernels.Row{Position: -1})
		b.spans = append(b.spans, kernels.Span{})
	}
	for len(b.pieces) < bucket+b.spare {
		b.pieces = append(b.pieces, kernels.Piece{})
	}
	for len(b.merges) < min(bucket, b.spare) {
		b.merges = append(b.merges, kernels.Merge{})
	}
}
