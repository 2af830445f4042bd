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

const tileRows = kernels.TileRows

// batch is a device.Batch as the kernels read it. Its lists reach the GPU in one copy, of image.
//
// In a batch that only decodes, every list before the page table is padded to a length that
// follows from its bucket, and from whether rows share a prefix. The addresses and grids of a pass are then the same for
// all such batches, which lets one recording serve them.
type batch struct {
	rows  []kernels.Row
	draws []kernels.Draw
	tiles [kernels.Shared + 1]staged[kernels.Tile] // by role
	decodePlan
	tables      [device.MaxCacheGroups]pageTable
	tableLength int // of each table whose group all spans have
	spans       []kernels.Span

	sampling sampling

	// at is where the lists are on the GPU.
	at struct {
		rows  kernels.Pointer[kernels.Row]
		draws kernels.Pointer[kernels.Draw]
		spans kernels.Pointer[kernels.Span]
	}
	image []byte
	onGPU device.Tensor

	bucket   int // the rows of a batch that only decodes, with its padding; else 0
	selected int // the draws that Select copies

	// What the batch asks of the ops' arguments.
	spanCount, spanRows, picksNeeded, positionsNeeded, slotsNeeded int
}

// staged is a list, and where it is on the GPU.
type staged[T any] struct {
	list []T
	at   kernels.Pointer[T]
}

// reserve makes room for so many records, and returns their bytes.
func (s *staged[T]) reserve(records int) int {
	s.list = make([]T, 0, records)
	return room(s.list)
}

// pad appends zero records, which ask for no work, up to a length.
func (s *staged[T]) pad(length int) {
	var zero T
	for len(s.list) < length {
		s.list = append(s.list, zero)
	}
}

func (s *staged[T]) place(b *batch) { s.at = place(b, s.list) }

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
	b.tables[0].pages = make([]int32, 0, d.longestTable())
	b.spans = make([]kernels.Span, 0, spans)

	bytes := room(b.rows) + room(b.draws) + room(b.tables[0].pages) + room(b.spans) + b.reserve(spans, d.facts.Multiprocessors)
	for role := range b.tiles {
		bytes += b.tiles[role].reserve(rows/tileRows + spans + 2*d.facts.Multiprocessors)
	}
	b.image = make([]byte, 0, bytes)
	b.onGPU, err = d.reserve(device.Dense(device.F32, 1, bytes/4))
	return err
}

func room[T any](list []T) int { return cap(list) * sizeOf[T]() }

// Stage implements device.Device.
func (d *Device) Stage(from *device.Batch) {
	b := &d.batch
	b.translate(from)
	rows, most := len(from.Tokens), min(d.options.MaxRows, d.options.MaxDraws)
	onlyDecodes := rows == len(from.Spans) && rows == len(from.Draws)
	if onlyDecodes && rows > 0 && rows <= most {
		b.pad(min(bucketOf(rows), most))
	}
	d.planDecoding()

	b.image = b.image[:0]
	b.at.rows = place(b, b.rows)
	b.at.draws = place(b, b.draws)
	for role := range b.tiles {
		b.tiles[role].place(b)
	}
	b.place(b)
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
	for role := range b.tiles {
		b.tiles[role].list = b.tiles[role].list[:0]
	}
	b.decodePlan.reset()
	b.spans = b.spans[:0]
	for group := range b.tables {
		t := &b.tables[group]
		*t = pageTable{pages: t.pages[:0], own: t.own}
	}
	b.sampling.reset()
	b.tableLength, b.bucket = 0, 0
	b.spanRows, b.picksNeeded, b.positionsNeeded, b.slotsNeeded = 0, 0, 0, 0
}

// translate fills the lists, apart from those that planDecoding does.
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
	slices.SortFunc(b.tiles[kernels.Causal].list, func(x, y kernels.Tile) int { return cmp.Compare(y.Position, x.Position) })
	slices.SortFunc(b.tiles[kernels.Bidirectional].list, func(x, y kernels.Tile) int { return cmp.Compare(y.SpanEnd, x.SpanEnd) })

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
		b.uncut = append(b.uncut, kernels.Piece{Row: row, Pages: pages, End: end, Length: end})
		return
	}
	tiles := &b.tiles[kernels.Causal]
	if s.Bidirectional {
		tiles = &b.tiles[kernels.Bidirectional]
	}
	for i := int32(0); i < count; i += tileRows {
		tiles.list = append(tiles.list, kernels.Tile{
			Row: row + i, Count: min(count-i, tileRows), Position: position + i, SpanEnd: end, Pages: pages, Index: i / tileRows,
		})
	}
}

// pad adds rows that store and attend to nothing, with empty spans, and draws that cost the least.
func (b *batch) pad(bucket int) {
	b.bucket = bucket
	for len(b.rows) < bucket {
		b.draws = append(b.draws, kernels.Draw{Row: int32(len(b.rows)), TopP: 1, Logprobs: device.NoLogprobs})
		b.rows = append(b.rows, kernels.Row{Position: -1})
		b.spans = append(b.spans, kernels.Span{})
	}
}
