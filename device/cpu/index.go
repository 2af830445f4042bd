package cpu

import (
	"math"

	"lockstep/device"
)

// pageBlocks is how many blocks of an index a page has.
const pageBlocks = pageSize / device.IndexBlock

// Index implements device.Device.
func (d *Device) Index(chosen, qk device.Tensor, kv device.Cache, layer int, n device.Indexer) {
	starts := d.stretches()
	d.index = indexOp{chosen: chosen, qk: qk, cache: kv.(*cache), layer: layer, Indexer: n, places: d.places, starts: starts}
	d.pool.run(&d.index, len(starts)-1)
	d.index.choosing = true
	d.pool.run(&d.index, len(starts)-1)
}

// indexOp takes a stretch of one span's rows in each task: first to store all keys, and in a second run to choose.
type indexOp struct {
	chosen, qk device.Tensor
	cache      *cache
	layer      int
	device.Indexer
	places   []place
	starts   []int
	choosing bool
}

func (o *indexOp) run(w *worker, task int) {
	first, end := o.starts[task], o.starts[task+1]
	if !o.choosing {
		for r := first; r < end; r++ {
			o.addKey(w, r)
		}
		return
	}
	for each := panelCols / o.Heads; first < end; first += each {
		o.choose(w, first, min(first+each, end))
	}
}

// keys is those of a span's blocks from this one to the end of its page. An incomplete block has the sum of its rows' keys so far.
func (o *indexOp) keys(span *device.Span, block int) []float32 {
	return o.cache.indexKeys(o.cache.pagesOf(span)[block/pageBlocks], o.layer)[block%pageBlocks*o.cache.spec.IndexDim:]
}

func (o *indexOp) addKey(w *worker, r int) {
	at, dim := o.places[r], o.cache.spec.IndexDim
	key, earlier := o.keys(at.span, at.position/device.IndexBlock)[:dim], at.position%device.IndexBlock
	if earlier == 0 {
		clear(key)
	}
	w.addTo(key, floats(o.qk, r)[o.Heads*dim:], 1)
	if earlier == device.IndexBlock-1 {
		w.formula(device.Scaled, key, key, key, 1.0/device.IndexBlock)
		o.normalizeAndRotate(w, key, o.Norm.Key, at.position-earlier)
	}
}

func (o *indexOp) normalizeAndRotate(w *worker, heads []float32, gain device.Tensor, position int) {
	dim, table := gain.Cols, o.Rotary.(*rotary)
	for first := 0; first < len(heads); first += dim {
		w.normalize(heads[first:][:dim], heads[first:][:dim], floats(gain, 0), o.Norm.Eps)
	}
	angles := w.floats(table.spec.Width())
	table.fill(angles, position)
	table.rotate(w, heads, dim, angles)
}

func (o *indexOp) completeBlocks(r int) int { return (o.places[r].position + 1) / device.IndexBlock }

// choose takes rows whose queries fill at most one panel.
func (o *indexOp) choose(w *worker, first, end int) {
	most := o.completeBlocks(end - 1)
	var scores []float32
	if most > o.Budget {
		scores = o.score(w, first, end, most)
	}
	for r := first; r < end; r++ {
		words := device.View[uint32](o.chosen.Row(r))[:device.ChoiceCols(o.places[r].position+1)]
		for i := range words {
			words[i] = math.MaxUint32
		}
		if blocks := o.completeBlocks(r); blocks > o.Budget {
			keepBest(words, device.View[uint32](device.Raw(scores[(r-first)*most:][:blocks])), o.Budget)
		}
	}
}

// score gives so many blocks' scores for each row. The queries are the panel, since a page has few keys.
func (o *indexOp) score(w *worker, first, end, blocks int) []float32 {
	dim := o.cache.spec.IndexDim
	for r := first; r < end; r++ {
		o.normalizeAndRotate(w, floats(o.qk, r)[:o.Heads*dim], o.Norm.Query, o.places[r].position)
	}
	scratch := w.floats((dim+pageBlocks)*panelCols + (end-first)*blocks)
	panel, sums, scores := scratch[:dim*panelCols], scratch[dim*panelCols:][:pageBlocks*panelCols], scratch[(dim+pageBlocks)*panelCols:]
	clear(panel)
	for r := first; r < end; r++ {
		for i, v := range floats(o.qk, r)[:o.Heads*dim] {
			panel[i%dim*panelCols+(r-first)*o.Heads+i/dim] = v
		}
	}

	for block := 0; block < blocks; {
		n := min(w.rows, pageBlocks-block%pageBlocks, blocks-block)
		keys := device.Raw(o.keys(o.places[first].span, block))
		w.gemm[device.F32](&sums[0], 4*panelCols, &keys[0], 4*dim, &device.Raw(panel)[0], n, dim, &zeros, 0, 0)
		for i := range n {
			for row := range end - first {
				var score float32
				for _, sum := range sums[i*panelCols+row*o.Heads:][:o.Heads] {
					score += max(sum, 0)
				}
				scores[row*blocks+block+i] = score
			}
		}
		block += n
	}
	return scores
}

// keepBest clears the bits of all blocks but the budget best. Scores are not negative, so their bits have their order.
func keepBest(words, scores []uint32, budget int) {
	least, ties := leastOfBest(scores, budget)
	for block, score := range scores {
		if score == least && ties > 0 {
			ties--
		} else if score <= least {
			words[block/32] &^= 1 << (block % 32)
		}
	}
}

// leastOfBest finds the least of the count largest numbers, a byte at a time, and how many of them equal it.
func leastOfBest(numbers []uint32, count int) (least uint32, ties int) {
	for shift := 24; shift >= 0; shift -= 8 {
		var counts [256]int
		for _, v := range numbers {
			if (v^least)>>shift>>8 == 0 {
				counts[v>>shift&0xff]++
			}
		}
		digit := len(counts) - 1
		for ; counts[digit] < count; digit-- {
			count -= counts[digit]
		}
		least |= uint32(digit) << shift
	}
	return least, count
}
