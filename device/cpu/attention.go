package cpu

import (
	"fmt"
	"math"
	"math/bits"

	"lockstep/device"
	"lockstep/device/internal/intmath"
)

const (
	// blockPositions is how many positions a tile attends to at a time. Their keys and values stay
	// in the second-level cache while the queries take turns, and their scores in the first.
	blockPositions = 256
	// lookAhead is how many pieces of the cache lie between the one being read and the one being
	// fetched. In an FP8 cache, twice as many make the same distance.
	lookAhead = 3
)

// Attention implements device.Device.
func (d *Device) Attention(dst, qkv device.Tensor, kv device.Cache, layer int, s device.Scoring) {
	o, c := &d.attention, kv.(*cache)
	if kept := c.spec.Window; kept > 0 && (s.Window == 0 || s.Window > kept) {
		panic(fmt.Sprintf("cpu: Attention with a window of %d over a cache that keeps %d positions", s.Window, kept))
	}
	if s.Scale == 0 {
		s.Scale = float32(1 / math.Sqrt(float64(c.spec.Heads.Dim)))
	}
	o.dst, o.dstType, o.qkv = operandOf(dst), dst.Type, operandOf(qkv)
	keyFactor, valueFactor := c.factors(layer)
	s.Scale *= keyFactor
	o.layer, o.scoring, o.valueFactor = layer, s, valueFactor
	if o.cache != c {
		o.plan(d.batch, c, d.pool.workers)
		o.planWarming(d.pool, d.warmBytes)
	}
	d.pool.run(o, len(o.tiles))
	for _, w := range d.pool.workers {
		w.warmer.aim(c, (layer+1)%c.spec.Layers)
	}
}

// attentionOp attends for one tile in each task.
//
// A query's result does not depend on its tile. Its blocks, and its lanes within them, are fixed by
// absolute positions. Each block has a softmax of its own, and these are merged in order.
// The positions that only other queries need get a weight of exactly zero.
type attentionOp struct {
	dst, qkv operand
	dstType  device.DType
	layer    int
	// The Scale of scoring is never 0, and includes the factor of the cache's keys.
	scoring     device.Scoring
	valueFactor float32

	// What consecutive layers of one cache share in a batch.
	cache  *cache
	tiles  []tile
	splits []split
}

// partial is the attention of some queries over some positions.
type partial struct {
	// For each query: its largest score, the sum of its weights relative to that, and the sum of the weighted values.
	tops, totals []float32
	results      operand
}

// partialSize is the memory for that many queries, in whole cache lines.
func (o *attentionOp) partialSize(queries int) int {
	return intmath.RoundUp(queries*(o.cache.pieces*panelCols+2), group)
}

func (o *attentionOp) partial(memory []float32, queries int) partial {
	cols := o.cache.pieces * panelCols
	return partial{memory[queries*cols:][:queries], memory[queries*(cols+1):][:queries], operand{device.Raw(memory), 4 * cols}}
}

// some is n of the queries from the first on.
func (p partial) some(first, n int) partial {
	return partial{p.tops[first:][:n], p.totals[first:][:n], p.results.at(first, 0)}
}

// attender is a thread at work on a tile.
type attender struct {
	*attentionOp
	*tile
	w       *worker
	queries operand
	scores  []float32 // of the queries in one call of the kernels
	product pagedFunc
}

// scoreCols leaves room to hide whole groups from any position on.
const scoreCols = blockPositions + group

func (o *attentionOp) run(w *worker, task int) {
	t, c := &o.tiles[task], o.cache
	dim, count := c.spec.Heads.Dim, t.rows*t.heads
	size := o.partialSize(count)
	used, wideBytes := 3*size+w.rows*scoreCols, 0
	if c.widens(w.kernels, count) {
		wideBytes = c.wideBlockBytes()
	}
	scratch := w.floats(used + wideBytes/4)
	whole, later := o.partial(scratch, count), scratch[size:]
	a := attender{o, t, w, o.partial(scratch[2*size:], count).results, scratch[3*size : used], c.product(w.kernels, count)}
	for h := range t.heads {
		w.storeRows(t.ofHead(a.queries, h), c.input, o.qkv.at(t.span.Row+t.first, 4*(t.firstHead+h)*dim), dim, ones[:t.rows])
	}

	base, end := o.share(t)
	for from := base; from < end; from = nextBlock(from) {
		to := min(nextBlock(from), end)
		pieces := a.pieces(task, from, to, end)
		if wideBytes > 0 {
			c.widen(w.kernels, device.Raw(scratch[used:]), pieces, 2*intmath.CeilDiv(to-from, pageSize)*c.pieces)
		}
		for first, calls := 0, intmath.CeilDiv(count, w.rows); first < count; calls-- {
			n := (count - first) / calls
			switch {
			case t.parts > 1:
				a.attend(a.savedBlock(from).some(first, n), pieces, first, from, to)
			case from == base:
				a.attend(whole.some(first, n), pieces, first, from, to)
			case a.attend(o.partial(later, n), pieces, first, from, to):
				a.merge(whole.some(first, n), o.partial(later, n))
			}
			first += n
		}
	}

	if t.parts > 1 {
		if int(t.split.done.Add(1)) < t.parts {
			return
		}
		t.split.done.Store(0)
		base, end = o.reach(t)
		whole = a.savedBlock(base)
		for from := nextBlock(base); from < end; from += blockPositions {
			a.merge(whole, a.savedBlock(from))
		}
	}
	if o.scoring.Sinks.Mem != nil {
		a.addSinks(whole)
	}
	for h := range t.heads {
		inverses := whole.tops[:t.rows]
		for r := range inverses {
			inverses[r] = o.valueFactor / whole.totals[r*t.heads+h]
		}
		w.storeRows(o.dst.at(t.span.Row+t.first, (t.firstHead+h)*dim*o.dstType.Size()), o.dstType, t.ofHead(whole.results, h), dim, inverses)
	}
}

// nextBlock is where the block that holds a position ends.
func nextBlock(position int) int { return intmath.RoundUp(position+1, blockPositions) }

// ofHead is one head's rows in a matrix that has one for each query.
func (t *tile) ofHead(m operand, h int) operand { return operand{m.at(h, 0).data, t.heads * m.stride} }

// savedBlock is where the parts of a tile leave the block that holds a position.
func (a *attender) savedBlock(position int) partial {
	return a.partial(a.split.blocks[position/blockPositions*a.partialSize(a.heads):], a.heads)
}

// pieces lists the keys of a block page by page, its values dimension by dimension, and then what this thread is likely to read next.
func (a *attender) pieces(task, from, to, end int) []*byte {
	t, c, list := a.tile, a.cache, a.w.pieces
	pages := c.pagesOf(t.span)[from/pageSize : intmath.CeilDiv(to, pageSize)]
	list = list[:2*len(pages)*c.pieces]
	for p, page := range pages {
		head := c.head(page, a.layer, t.kvHead)
		for i := range c.pieces {
			list[p*c.pieces+i], list[(c.pieces+i)*len(pages)+p] = &head[i*c.piece], &head[(c.pieces+i)*c.piece]
		}
	}
	if to == end && task+1 < len(a.tiles) {
		t = &a.tiles[task+1]
		to, end = a.share(t)
	}
	// An empty share may end at the tile's base, and the pages before that may be absent.
	base, _ := a.reach(t)
	for full := len(list) + c.lookAhead; len(list) < full; to += pageSize {
		head := c.head(c.pagesOf(t.span)[max(min(to, end-1), base)/pageSize], a.layer, t.kvHead)
		for i := range c.pieces {
			list = append(list, &head[i*c.piece])
		}
	}
	return list
}

// attend sets dst to the attention over one block of its queries, which are the tile's from
// the first on. If the block lies after all of them, it does nothing and returns false.
func (a *attender) attend(dst partial, pieces []*byte, first, from, to int) bool {
	w, c, n := a.w, a.cache, len(dst.tops)
	_, end := a.visible(a.span, a.first+(first+n-1)/a.heads)
	length := min(to, end) - from
	if length <= 0 {
		return false
	}
	scores, depth := &a.scores[0], stepDepth(c.input)
	a.product(scores, 4*scoreCols, &a.queries.at(first, 0).data[0], a.queries.stride,
		&pieces[0], &pieces[c.lookAhead], c.pieces, n, intmath.CeilDiv(length, pageSize), c.spec.Heads.Dim/depth)

	padded := intmath.RoundUp(length, group)
	if a.scoring.SoftCap != 0 {
		a.capScores(n, padded)
	}
	if a.scoring.Bias.Mem != nil {
		a.addBias(first, n, from, padded)
	}
	a.hideOthers(first, n, from, padded)
	w.maxRows(&dst.tops[0], scores, 4*scoreCols, n, padded)
	w.expRows[c.input](&dst.totals[0], scores, 4*scoreCols, n, padded, &dst.tops[0], a.scoring.Scale)

	pages := intmath.CeilDiv(to-from, pageSize)
	values := pieces[pages*c.pieces:]
	a.product(&dst.results.row(0, 1)[0], dst.results.stride, &device.Raw(a.scores)[0], 4*scoreCols,
		&values[0], &values[c.lookAhead], pages, n, c.pieces, intmath.CeilDiv(length, depth))
	return true
}

// capScores applies the soft cap to count scores of each of n queries. They stay unscaled.
func (a *attender) capScores(n, count int) {
	for q := range n {
		scores := &a.scores[q*scoreCols]
		a.w.formulas[device.SoftCap](scores, scores, scores, count, a.scoring.SoftCap/a.scoring.Scale)
	}
}

// addBias adds the bias to the scores of count positions, for each of n queries. They stay unscaled.
func (a *attender) addBias(first, n, from, count int) {
	by := 1 / a.scoring.Scale
	for q := range n {
		scores, bias := a.scores[q*scoreCols:][:count], floats(a.scoring.Bias, a.firstHead+(first+q)%a.heads)
		// The first entry of bias belongs to the score at start, which may lie outside the block.
		start := a.span.Position + a.first + (first+q)/a.heads - len(bias)/2 - from
		lo, hi := min(max(start, 0), count), min(max(start+len(bias), 0), count)
		a.w.addToAll(scores[:lo], float32(bias[0]*by))
		if lo < hi {
			a.w.addTo(scores[lo:hi], bias[lo-start:], by)
		}
		a.w.addToAll(scores[hi:], float32(bias[len(bias)-1]*by))
	}
}

// addSinks adds the weight of each query's sink to its total.
func (a *attender) addSinks(whole partial) {
	sinks := floats(a.scoring.Sinks, 0)[a.firstHead:]
	for q, top := range whole.tops {
		lead := float64(sinks[q%a.heads]) - float64(top)*float64(a.scoring.Scale)
		whole.totals[q] += float32(math.Exp(lead))
	}
}

// merge adds to sum the positions of more.
func (a *attender) merge(sum, more partial) {
	for first := 0; first < len(sum.tops); first += group {
		n, factors := min(group, len(sum.tops)-first), a.scores[:2*group]
		x, y := sum.some(first, n), more.some(first, n)
		clear(factors)
		for q, earlier := range x.tops {
			top := max(earlier, y.tops[q])
			x.tops[q], factors[q], factors[group+q] = top, earlier-top, y.tops[q]-top
		}
		a.w.expSum(&factors[0], &factors[0], len(factors), 0, a.scoring.Scale)
		for q := range x.totals {
			x.totals[q] = x.totals[q]*factors[q] + y.totals[q]*factors[group+q]
		}
		a.w.blendRows(&x.results.row(0, 1)[0], &y.results.row(0, 1)[0], x.results.stride, n, x.results.stride/4, &factors[0], &factors[group])
	}
}

// hideOthers hides from each of n queries what it may not see of count positions.
func (a *attender) hideOthers(first, n, from, count int) {
	row, head := a.first+first/a.heads, first%a.heads
	for q := range n {
		lo, hi := a.visible(a.span, row)
		own := a.scores[q*scoreCols:][:scoreCols]
		hide(own[:min(max(lo-from, 0), count)])
		for at := max(hi-from, 0); at < count; at += group {
			*(*[group]float32)(own[at:]) = hiddenGroup
		}
		if a.scoring.Chosen.Mem != nil {
			hideDropped(own[:min(max(hi-from, 0), count)], from, device.View[uint32](a.scoring.Chosen.Row(a.span.Row+row)))
		}
		if head++; head == a.heads {
			row, head = row+1, 0
		}
	}
}

// hideDropped hides the blocks that a row has not chosen, among scores that start at a block.
func hideDropped(scores []float32, from int, chosen []uint32) {
	const size = device.IndexBlock
	first, end := from/size, (from+len(scores))/size
	for word := first / 32; word*32 < end; word++ {
		for dropped := ^chosen[word]; dropped != 0; dropped &= dropped - 1 {
			if block := word*32 + bits.TrailingZeros32(dropped); block >= first && block < end {
				*(*[size]float32)(scores[(block-first)*size:]) = [size]float32(hiddenGroup[:])
			}
		}
	}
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
