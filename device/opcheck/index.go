package opcheck

import (
	"math"
	"slices"

	"lockstep/device"
)

const indexFeature = "Index"

// indexing is the sizes of an index. Its budget counts blocks.
type indexing struct{ heads, dim, budget int }

func indexCases() []Case {
	wide := device.Heads{First: 1, Count: 2, Group: 4, Dim: 256}
	return []Case{
		quickFor(indexFeature, "256", sparse(style{heads: wide, index: &indexing{2, 40, 5}}, 201, 19)),
		quickFor(indexFeature, "24", sparse(style{heads: quickHeads(24), index: &indexing{1, 12, 7}}, 30, 6)),
		quickFor(headFeature(wide.Dim, true, false), "index", sparse(style{heads: wide, index: &indexing{3, 8, 4}, fp8: true, scales: layerScales}, 40, 3)),
		thorough("Index/long", sparse(style{heads: quickHeads(32), index: &indexing{4, 64, 275}}, 1130, 70)),
		thorough("Index/many heads", sparse(style{heads: quickHeads(32), index: &indexing{device.MaxIndexHeads, 16, 1}}, 150, 40)),
		thorough("Index/narrow", func(b *bench) {
			sparse(style{heads: quickHeads(64), index: &indexing{3, 32, 9}, input: b.d.InputType(device.BF16)}, 290, 9)(b)
		}),
	}
}

// sparse decodes in a long sequence, across the end of a block, and adds so many rows to another.
func sparse(s style, long, rows int) func(*bench) {
	s.pairs, s.rotaryScale, s.quick = 4, 1.1, true
	return func(b *bench) {
		a := b.attender(s, long+4, 30+rows, 9)
		a.prefill([]int{long, 26, 0})
		a.attend([]int{1, rows, 1}, []int{1, 1, 2}, []int{1, 0, 1})
	}
}

func isChosen(words []uint32, block int) bool { return words[block/32]>>(block%32)&1 == 1 }

// choose runs Index for the rows that store has just added, and checks its choices. Attention is then held to those,
// since a near tie may fall either way.
func (a *attender) choose(counts []int, rows int) {
	n, longest := a.index, 0
	for _, h := range a.seqs {
		longest = max(longest, len(h.heads))
	}
	gains := newMatrix(device.F32, 2, n.dim, func(i int) float32 { return 0.3 + float32(i%7)/5 })
	onDevice := a.upload(gains)
	indexer := device.Indexer{
		Heads: n.heads, Budget: n.budget, Rotary: a.rotary,
		Norm: device.HeadNorm{Query: onDevice.RowRange(0, 1), Key: onDevice.RowRange(1, 2), Eps: 0.05},
	}
	qk := a.random(device.F32, rows, (n.heads+1)*n.dim)
	a.scoring.Chosen = a.alloc(device.Padded(device.F32, rows, device.ChoiceCols(longest)))
	a.d.Index(a.scoring.Chosen, a.upload(qk), a.cache, 1, indexer)
	other := a.alloc(a.scoring.Chosen.Shape)
	a.d.Index(other, a.upload(a.random(device.F32, rows, qk.Cols)), a.cache, 0, indexer) // must not reach layer 1

	prepared := func(v []float64, gain, position int) []float64 {
		v = normalized(v, gains.row(gain), indexer.Norm.Eps)
		rotate([][]float64{v}, a.rotary.Spec(), position)
		return v
	}
	got, row := a.download(a.scoring.Chosen), 0
	a.eachRow(counts, func(h *history, position int) {
		all, _ := wide(qk.row(row))
		var queries [][]float64
		for query := range slices.Chunk(all[:n.heads*n.dim], n.dim) {
			queries = append(queries, prepared(query, 0, position))
		}
		block, earlier := position/device.IndexBlock, position%device.IndexBlock
		if earlier == 0 {
			h.indexKeys = append(h.indexKeys, make([]float64, n.dim))
		}
		for i, v := range all[n.heads*n.dim:] {
			h.indexKeys[block][i] += v / device.IndexBlock
		}
		if earlier == device.IndexBlock-1 {
			h.indexKeys[block] = prepared(h.indexKeys[block], 1, position-earlier)
		}

		words := device.View[uint32](got.Row(row))
		h.chosen = append(h.chosen, words)
		a.checkChoices(words, position, queries, h.indexKeys[:(position+1)/device.IndexBlock])
		row++
	})
}

// checkChoices holds a row's choices to the keys of its complete blocks.
func (a *attender) checkChoices(words []uint32, position int, queries, keys [][]float64) {
	slack := 1e-4 * float64(len(queries)*a.index.dim)
	count, worstChosen, bestDropped, droppedZero := 0, math.Inf(1), math.Inf(-1), false
	for block, key := range keys {
		score, surelyZero := 0.0, true
		for _, query := range queries {
			var sum float64
			for i, v := range key {
				sum += query[i] * v
			}
			score, surelyZero = score+max(sum, 0), surelyZero && sum < -slack
		}
		if !isChosen(words, block) {
			bestDropped, droppedZero = max(bestDropped, score), droppedZero || surelyZero
			continue
		}
		if count, worstChosen = count+1, min(worstChosen, score); surelyZero && droppedZero {
			a.failf("%+v: position %d chooses block %d before an earlier one with the same score", *a.index, position, block)
		}
	}
	if own := position / device.IndexBlock; own == len(keys) && !isChosen(words, own) {
		a.failf("%+v: position %d drops its own incomplete block", *a.index, position)
	}
	if count != min(len(keys), a.index.budget) || bestDropped > worstChosen+slack {
		a.failf("%+v: position %d chooses %d of %d blocks, with a score of %v and without one of %v", *a.index, position, count, len(keys), worstChosen, bestDropped)
	}
}
