package cpu

import (
	"slices"
	"sync/atomic"

	"lockstep/device"
	"lockstep/device/internal/intmath"
)

const (
	// tileQueries is the most queries that share a pass over a KV head's pages, unless one row has more.
	tileQueries = 96
	// tilesPerThread is enough for threads to finish at nearly the same time.
	tilesPerThread = 4
)

// tile is the queries that read one KV head, in some rows of one span. Its query q
// is that of the span's row first + q/heads and of head firstHead + q%heads.
type tile struct {
	span             *device.Span
	kvHead           int
	firstHead, heads int // among this rank's
	first, rows      int

	// If parts is more than 1, as many tiles have the same queries, and each takes some of the blocks.
	part, parts int
	split       *split
}

// split is where the parts of a tile leave what each block gives. The last to finish merges that.
type split struct {
	blocks []float32 // a partial for each
	done   atomic.Int32
}

// plan cuts a batch into tiles, which serve all layers of a cache.
func (o *attentionOp) plan(b *device.Batch, c *cache, workers []*worker) {
	o.cache, o.tiles = c, o.tiles[:0]
	h, wanted := c.spec.Heads, tilesPerThread*len(workers)
	if o.splits == nil {
		o.splits = make([]split, wanted)
	}
	for _, w := range workers {
		w.pieces = slices.Grow(w.pieces, (2*blockPositions/pageSize+1)*c.pieces+c.lookAhead)
	}

	queries := min(max(len(b.Tokens)*h.Count/wanted, tileQueries/8), tileQueries)
	firstKV, _ := h.KV()
	for i := range b.Spans {
		for kv := range c.kvHeads {
			lo := max((firstKV+kv)*h.Group-h.First, 0)
			hi := min((firstKV+kv+1)*h.Group-h.First, h.Count)
			t := tile{span: &b.Spans[i], kvHead: kv, firstHead: lo, heads: hi - lo, parts: 1}
			// A few sequences that decode would leave threads without work, so their positions are split.
			if t.span.Count == 1 && len(workers) > 1 && len(b.Spans)*c.kvHeads < wanted {
				blocks := t.span.Position/blockPositions + 1
				size := blocks * o.partialSize(t.heads)
				t.parts = min(blocks, 2*wanted/(len(b.Spans)*c.kvHeads))
				t.split = &o.splits[i*c.kvHeads+kv]
				t.split.blocks = slices.Grow(t.split.blocks[:0], size)[:size]
			}
			// The cheapest tiles come last, where they even out the threads.
			for end, rows := t.span.Count, max(queries/t.heads, 1); end > 0; end -= rows {
				for part := range t.parts {
					t.first, t.rows, t.part = max(end-rows, 0), min(rows, end), part
					o.tiles = append(o.tiles, t)
				}
			}
		}
	}
}

// visible is the range of positions that a row of a span attends to.
func (o *attentionOp) visible(span *device.Span, row int) (first, end int) {
	end = span.Position + row + 1
	if o.scoring.Window > 0 {
		first = max(end-o.scoring.Window, 0)
	}
	if span.Bidirectional {
		ahead := span.Count - 1 - row
		if o.scoring.Window > 0 {
			ahead = min(ahead, o.scoring.Window-1)
		}
		end += ahead
	}
	return first, end
}

// reach is the range of positions that a tile reads, from the start of a page.
func (o *attentionOp) reach(t *tile) (base, end int) {
	first, _ := o.visible(t.span, t.first)
	_, end = o.visible(t.span, t.first+t.rows-1)
	return first &^ (pageSize - 1), end
}

// share is the part of its reach that a tile takes. It may be empty.
func (o *attentionOp) share(t *tile) (from, to int) {
	base, end := o.reach(t)
	if t.parts == 1 {
		return base, end
	}
	first := base / blockPositions
	blocks := intmath.CeilDiv(end, blockPositions) - first
	edge := func(part int) int { return min(max((first+part*blocks/t.parts)*blockPositions, base), end) }
	return edge(t.part), edge(t.part + 1)
}
