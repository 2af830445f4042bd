//go:build cuda

package cuda

import (
	"math/rand/v2"
	"slices"
	"testing"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/cuda/tuning"
)

// planned is a device with no GPU, which can only plan a batch of decoding rows.
func planned(f fill, choice tuning.Candidate, from *device.Batch) *batch {
	d := &Device{options: Options{Choices: tuning.Choice{Candidate: choice}}}
	d.batch.fill = f
	d.batch.translate(from)
	d.batch.pad(bucketOf(len(from.Spans)))
	d.planDecoding()
	return &d.batch
}

// family has rows that decode. Each starts with some of the pages of an earlier one.
func family(rng *rand.Rand) *device.Batch {
	from, longest, next := &device.Batch{Tokens: make([]int32, 1+rng.IntN(1<<rng.IntN(9)))}, 1+rng.IntN(14), int32(0)
	for i := range from.Tokens {
		var pages []int32
		if i > 0 {
			elder := from.Spans[rng.IntN(min(i, 3))].Pages[0]
			pages = slices.Clone(elder[:(len(elder)-1)*rng.IntN(3)/2])
		}
		position := len(pages)*kernels.Page + rng.IntN(2<<rng.IntN(longest+1))
		for ; len(pages) <= position/kernels.Page; next++ {
			pages = append(pages, next)
		}
		from.Spans = append(from.Spans, device.Span{Row: i, Count: 1, Position: position, Pages: device.PageTable{pages}})
	}
	return from
}

// The buffer of partial results and the grids of recorded passes rely on these bounds.
func TestPiecesCoverEachRowWithinTheirBounds(t *testing.T) {
	rng, sharing := rand.New(rand.NewPCG(1, 2)), 0
	for range 2000 {
		from, f := family(rng), fill{1 + rng.IntN(400), 1 + rng.IntN(40), 1 + rng.IntN(4)}
		b := planned(f, tuning.SharedPrefix, from)
		checkCover(t, from, b.whole, nil, 2*f.pieces)
		if len(b.whole.pieces.list) != b.bucket+f.pieces || len(b.whole.merges.list) != min(b.bucket, f.pieces) {
			t.Fatalf("a bucket of %d and %+v gave %d pieces and %d merges", b.bucket, f, len(b.whole.pieces.list), len(b.whole.merges.list))
		}
		if !b.shares() {
			continue
		}
		sharing++
		tiles := b.tiles[kernels.Shared].list
		if len(tiles) != max(b.bucket/leastSharers, f.tiles) || len(b.unshared.pieces.list) != b.bucket+f.pieces || len(b.unshared.merges.list) != b.bucket {
			t.Fatalf("a bucket of %d and %+v gave %d tiles and %d pieces", b.bucket, f, len(tiles), len(b.unshared.pieces.list))
		}
		var shared []kernels.Piece
		for _, tile := range tiles {
			pages := b.tables[0].pages[tile.Pages:][:tile.SpanEnd/kernels.Page]
			for _, s := range b.sharers.list[tile.Row:][:tile.Count] {
				if !slices.Equal(pages, from.Spans[s.Row].Pages[0][:len(pages)]) {
					t.Fatalf("row %d does not have the pages of %+v", s.Row, tile)
				}
				shared = append(shared, kernels.Piece{Row: s.Row, Begin: tile.Position, End: tile.SpanEnd, Slot: s.Slot + tile.Index})
			}
		}
		checkCover(t, from, b.unshared, shared, 2*f.pieces+2*len(from.Spans)+tileRows*f.tiles)
	}
	if sharing < 100 {
		t.Errorf("only %d batches shared a prefix", sharing)
	}
}

// checkCover checks that each row is read once, and that each slot of its merge is written once.
func checkCover(t *testing.T, from *device.Batch, cut cutRows, shared []kernels.Piece, slots int) {
	t.Helper()
	pieces := slices.DeleteFunc(slices.Concat(cut.pieces.list, shared), func(p kernels.Piece) bool { return p == kernels.Piece{} })
	slices.SortFunc(pieces, func(x, y kernels.Piece) int { return int(x.Begin - y.Begin) })
	reached, owners := make([]int32, len(from.Spans)), map[int32]int32{}
	for _, m := range cut.merges.list {
		for slot := m.Slot; slot < m.Slot+m.Count; slot++ {
			owners[slot] = m.Row
		}
	}
	for _, p := range pieces {
		whole := p.Begin == 0 && int(p.End) == from.Spans[p.Row].Position+1
		owner, merged := owners[p.Slot]
		if p.Begin != reached[p.Row] || p.Begin%pieceStep != 0 || p.End <= p.Begin ||
			whole != (p.Slot < 0) || whole == merged || merged && owner != p.Row || int(p.Slot) >= slots {
			t.Fatalf("%+v follows position %d, with %d slots", p, reached[p.Row], slots)
		}
		reached[p.Row] = p.End
		delete(owners, p.Slot)
	}
	for i, s := range from.Spans {
		if int(reached[i]) != s.Position+1 || len(owners) > 0 {
			t.Fatalf("row %d at position %d is covered up to %d, and %d slots are not written", i, s.Position, reached[i], len(owners))
		}
	}
}

func TestOneLongRowIsSpreadOverTheGPU(t *testing.T) {
	b := planned(fill{50, 1, 4}, "", &device.Batch{Tokens: []int32{0}, Spans: []device.Span{{Count: 1, Position: 30_000, Pages: device.PageTable{make([]int32, 2000)}}}})
	if got := b.whole.merges.list[0].Count; got < 45 {
		t.Fatalf("%d pieces, want about 50", got)
	}
}

// These are the requests of the target: 256 that share 2,000 tokens, with 256 of their own.
func TestASharedPrefixIsReadOnceForATile(t *testing.T) {
	b, read := planned(fill{50, 9, 4}, tuning.SharedPrefix, new(trial).batchOf(256, 1, 2256, 2000)), 0
	for _, p := range b.unshared.pieces.list {
		read += int(p.End - p.Begin)
	}
	for _, tile := range b.tiles[kernels.Shared].list {
		read += int(tile.SpanEnd - tile.Position)
	}
	if want := 256*(256+16) + 4*1984; read != want {
		t.Errorf("%d positions are read, want %d", read, want)
	}
}

func TestAShortSharedPrefixIsNotWorthItsTiles(t *testing.T) {
	if planned(fill{50, 9, 4}, tuning.SharedPrefix, new(trial).batchOf(64, 1, 8000, 128)).shares() {
		t.Error("it is read in tiles")
	}
}
