//go:build cuda

package cuda

import (
	"math/rand/v2"
	"slices"
	"testing"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
)

// The buffer of partial results and the grids of recorded passes rely on these bounds.
func TestPiecesCoverEachRowWithinTheirBounds(t *testing.T) {
	rng, pages := rand.New(rand.NewPCG(1, 2)), make([]int32, 1<<17/kernels.Page)
	for range 2000 {
		from, longest := &device.Batch{Tokens: make([]int32, 1+rng.IntN(1<<rng.IntN(8)))}, 1+rng.IntN(17)
		for i := range from.Tokens {
			from.Spans = append(from.Spans, device.Span{Row: i, Count: 1, Position: rng.IntN(2 << rng.IntN(longest)), Pages: device.PageTable{pages}})
		}
		b := batch{spare: 1 + rng.IntN(400)}
		b.translate(from)
		b.cutPieces()
		if len(b.pieces) > len(b.rows)+b.spare || len(b.merges) > min(len(b.rows), b.spare) {
			t.Fatalf("%d rows and %d spare gave %d pieces and %d merges", len(b.rows), b.spare, len(b.pieces), len(b.merges))
		}

		slices.SortFunc(b.pieces, func(x, y kernels.Piece) int { return int(x.Begin - y.Begin) })
		reached, taken := make([]int32, len(b.rows)), map[int32]bool{}
		for _, p := range b.pieces {
			whole := p.Begin == 0 && p.End == b.rows[p.Row].Position+1
			merged := slices.ContainsFunc(b.merges, func(m kernels.Merge) bool { return m.Row == p.Row && m.Slot <= p.Slot && p.Slot < m.Slot+m.Count })
			if p.Begin != reached[p.Row] || p.Begin%kernels.Page != 0 || p.End <= p.Begin ||
				whole != (p.Slot < 0) || whole == merged || int(p.Slot) >= 2*b.spare || taken[p.Slot] {
				t.Fatalf("%+v follows position %d, with %d spare", p, reached[p.Row], b.spare)
			}
			reached[p.Row], taken[p.Slot] = p.End, !whole
		}
		for i, r := range b.rows {
			if reached[i] != r.Position+1 {
				t.Fatalf("row %d at position %d is covered up to %d", i, r.Position, reached[i])
			}
		}
	}
}

func TestOneLongRowIsSpreadOverTheGPU(t *testing.T) {
	b := batch{spare: 50}
	b.translate(&device.Batch{Tokens: []int32{0}, Spans: []device.Span{{Count: 1, Position: 30_000, Pages: device.PageTable{make([]int32, 2000)}}}})
	if b.cutPieces(); len(b.pieces) < 45 {
		t.Fatalf("%d pieces, want about 50", len(b.pieces))
	}
}
