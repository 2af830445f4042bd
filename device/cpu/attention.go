package cpu

import (
	"math"
	"slices"

	"lockstep/device"
	"lockstep/device/internal/intmath"
)

const (
	// tileQueries is the most queries that share a pass over a KV head's pages, unless one row has more.
	tileQueries = 96
	// blockPositions is how many positions a tile attends to at a time. Their keys and values stay
	// in the second-level cache while the queries take turns, and their scores in the first.
	blockPositions = 256
	// lookAhead is how many pieces of the cache lie between the one being read and the one being fetched.
	lookAhead = 4
)

// Attention implements device.Device.
func (d *Device) Attention(dst, qkv device.Tensor, kv device.Cache, layer int, m device.Mask) {
	o, c := &d.attention, kv.(*cache)
	if o.cache != c {
		o.plan(d.batch, c, d.pool.workers)
	}
	o.dst, o.dstType, o.qkv, o.layer, o.mask = operandOf(dst), dst.Type, operandOf(qkv), layer, m
	d.pool.run(o, len(o.tiles))
}

// attentionOp attends for one tile in each task.
type attentionOp struct {
	dst, qkv operand
	dstType  device.DType
	layer    int
	mask     device.Mask

	// What all layers of a batch share.
	cache *cache
	tiles []tile
	by    float32 // scales the scores
}

// tile is the queries that read one KV head, in some rows of one span. Its query q
// is that of the span's row first + q/heads and of head firstHead + q%heads.
type tile struct {
	span             *device.Span
	kvHead           int
	firstHead, heads int // among this rank's
	first, rows      int
}

func (o *attentionOp) plan(b *device.Batch, c *cache, workers []*worker) {
	o.cache, o.tiles = c, o.tiles[:0]
	h := c.spec.Heads
	o.by = float32(1 / math.Sqrt(float64(h.Dim)))
	for _, w := range workers {
		w.pieces = slices.Grow(w.pieces, (2*blockPositions/pageSize+1)*c.pieces+lookAhead)
	}
	// Smaller tiles give each of many threads a few.
	queries := min(max(len(b.Tokens)*h.Count/(4*len(workers)), tileQueries/8), tileQueries)
	firstKV, _ := h.KV()
	for i := range b.Spans {
		for kv := range c.kvHeads {
			lo := max((firstKV+kv)*h.Group-h.First, 0)
			hi := min((firstKV+kv+1)*h.Group-h.First, h.Count)
			// The cheapest tiles come last, where they even out the threads.
			for end, rows := b.Spans[i].Count, max(queries/(hi-lo), 1); end > 0; end -= rows {
				o.tiles = append(o.tiles, tile{&b.Spans[i], kv, lo, hi - lo, max(end-rows, 0), min(rows, end)})
			}
		}
	}
}

// softmax is a tile's attention so far.
type softmax struct {
	*tile
	queries, results operand
	// For each query: its largest score, and the sum of its weights relative to that. Its result is yet to be divided by the sum.
	tops, totals []float32

	// Room for the queries of one call of the kernels.
	scores        operand
	sums, factors []float32
}

// scoreCols leaves room to hide whole groups from any position on.
const scoreCols = blockPositions + group

// A query's result does not depend on its tile. Its blocks, and its lanes
// within them, are fixed by absolute positions, and the positions that
// only other queries need get a weight of exactly zero.
func (o *attentionOp) run(w *worker, task int) {
	t, c := &o.tiles[task], o.cache
	dim, cols, count := c.spec.Heads.Dim, c.pieces*panelCols, t.rows*t.heads
	scratch := w.floats(2*count*(cols+1) + w.rows*scoreCols + 2*group)
	take := func(n int) (part []float32) {
		part, scratch = scratch[:n], scratch[n:]
		return part
	}
	s := softmax{
		tile: t, queries: operand{device.Raw(take(count * cols)), 4 * cols}, results: operand{device.Raw(take(count * cols)), 4 * cols},
		scores: operand{device.Raw(take(w.rows * scoreCols)), 4 * scoreCols}, sums: take(group), factors: take(group), tops: take(count), totals: take(count),
	}
	ofHead := func(m operand, h int) operand { return operand{m.at(h, 0).data, t.heads * m.stride} }
	for h := range t.heads {
		w.storeRows(ofHead(s.queries, h), c.input(), o.qkv.at(t.span.Row+t.first, 4*(t.firstHead+h)*dim), dim, ones[:t.rows])
	}
	for q := range s.tops {
		s.tops[q] = hidden / 2 // so that a block with nothing visible has no weight
	}

	base, end := o.reach(t)
	for from, to := base, 0; from < end; from = to {
		to = min(from-from%blockPositions+blockPositions, end)
		pieces := o.pieces(w, task, from, to, end)
		for first, calls := 0, intmath.CeilDiv(count, w.rows); first < count; calls-- {
			n := (count - first) / calls
			o.attend(w, &s, pieces, first, n, from, to, from == base)
			first += n
		}
	}

	for h := range t.heads {
		inverses := s.tops[:t.rows]
		for r := range inverses {
			inverses[r] = 1 / s.totals[r*t.heads+h]
		}
		w.storeRows(o.dst.at(t.span.Row+t.first, (t.firstHead+h)*dim*o.dstType.Size()), o.dstType, ofHead(s.results, h), dim, inverses)
	}
}

// pieces lists the keys of a block page by page, its values dimension by dimension, and then what this thread is likely to read next.
func (o *attentionOp) pieces(w *worker, task, from, to, end int) []*byte {
	t, c, list := &o.tiles[task], o.cache, w.pieces[:0]
	pages := t.span.Pages[from/pageSize : intmath.CeilDiv(to, pageSize)]
	for _, page := range pages {
		list = o.appendKeys(list, t, page)
	}
	for i := range c.pieces {
		for _, page := range pages {
			list = append(list, &c.head(page, o.layer, t.kvHead)[(c.pieces+i)*c.piece])
		}
	}
	if to == end && task+1 < len(o.tiles) {
		t = &o.tiles[task+1]
		to, end = o.reach(t)
	}
	for full := len(list) + lookAhead; len(list) < full; to += pageSize {
		list = o.appendKeys(list, t, t.span.Pages[min(to, end-1)/pageSize])
	}
	return list
}

func (o *attentionOp) appendKeys(list []*byte, t *tile, page int32) []*byte {
	head := o.cache.head(page, o.layer, t.kvHead)
	for i := range o.cache.pieces {
		list = append(list, &head[i*o.cache.piece])
	}
	return list
}

// attend adds the positions of one block to n queries from the first on. A fresh block is the tile's first.
func (o *attentionOp) attend(w *worker, s *softmax, pieces []*byte, first, n, from, to int, fresh bool) {
	c := o.cache
	pages, depth := intmath.CeilDiv(to-from, pageSize), stepDepth(c.dtype)
	_, end := o.visible(s.span, s.first+(first+n-1)/s.heads)
	length := min(to, end) - from
	if length <= 0 {
		return
	}
	scores, results, tops, totals := &s.scores.row(0, 1)[0], s.results.at(first, 0), s.tops[first:][:n], s.totals[first:][:n]
	w.paged[c.dtype](scores, s.scores.stride, &s.queries.at(first, 0).data[0], s.queries.stride,
		&pieces[0], &pieces[lookAhead], c.pieces, n, intmath.CeilDiv(length, pageSize), c.spec.Heads.Dim/depth, &zeros)

	padded := intmath.RoundUp(length, group)
	o.hideOthers(s, first, n, from, padded)
	copy(s.factors, tops)
	w.maxRows(&tops[0], scores, s.scores.stride, n, padded)
	w.expRows[c.input()](&s.sums[0], scores, s.scores.stride, n, padded, &tops[0], o.by)

	start := &zeros
	if fresh {
		copy(totals, s.sums)
	} else {
		// The earlier weights were relative to the earlier tops.
		for q, top := range tops {
			s.factors[q] -= top
		}
		clear(s.factors[n:])
		w.expSum(&s.factors[0], &s.factors[0], group, 0, o.by)
		for q := range totals {
			totals[q] = totals[q]*s.factors[q] + s.sums[q]
		}
		w.storeRows(results, device.F32, results, c.pieces*panelCols, s.factors[:n])
		start = nil
	}
	values := pieces[pages*c.pieces:]
	w.paged[c.dtype](&results.row(0, 1)[0], results.stride, &s.scores.data[0], s.scores.stride,
		&values[0], &values[lookAhead], pages, n, c.pieces, intmath.CeilDiv(length, depth), start)
}

// hideOthers hides from each of n queries what it may not see of count positions.
func (o *attentionOp) hideOthers(s *softmax, first, n, from, count int) {
	scores := device.View[float32](s.scores.data)
	row, head := s.first+first/s.heads, first%s.heads
	for q := range n {
		lo, hi := o.visible(s.span, row)
		own := scores[q*scoreCols:][:scoreCols]
		hide(own[:min(max(lo-from, 0), count)])
		for at := max(hi-from, 0); at < count; at += group {
			*(*[group]float32)(own[at:]) = hiddenGroup
		}
		if head++; head == s.heads {
			row, head = row+1, 0
		}
	}
}

// visible is the range of positions that a row of a span attends to.
func (o *attentionOp) visible(span *device.Span, row int) (first, end int) {
	switch end = span.Position + row + 1; {
	case o.mask.Bidirectional:
		return 0, span.Position + span.Count
	case o.mask.Window > 0:
		return max(end-o.mask.Window, 0), end
	}
	return 0, end
}

// reach is the range of positions that a tile reads, from the start of a page.
func (o *attentionOp) reach(t *tile) (base, end int) {
	first, _ := o.visible(t.span, t.first)
	_, end = o.visible(t.span, t.first+t.rows-1)
	return first &^ (pageSize - 1), end
}

// hidden is a score that has a weight of exactly zero in a softmax.
const hidden = -math.MaxFloat32

var hiddenGroup = func() (scores [group]float32) {
	hide(scores[:])
	return scores
}()

func hide(scores []float32) {
	for i := range scores {
		scores[i] = hidden
	}
}
