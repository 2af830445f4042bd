//go:build cuda

package cuda

import (
	"cmp"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/internal/intmath"
	"lockstep/device/opcheck"
)

// mostScores bounds those that wait to be chosen from. A larger batch takes turns.
const mostScores = 32 << 20

// index is the part of a cache that Index needs.
type index struct {
	keys   device.Tensor // a row for each layer, laid out as kernels/index.cuh says
	scores device.Tensor
	blocks int // of the longest sequence
}

func indexShape(spec device.CacheSpec, pages int) device.Shape {
	return device.Dense(device.F32, spec.Layers, pages*kernels.Page/device.IndexBlock*spec.IndexDim)
}

func (d *Device) newIndex(spec device.CacheSpec, pages int) (index, error) {
	must(spec.IndexDim%device.IndexDimStep == 0 && spec.IndexDim <= device.MaxIndexDim, "NewCache")
	blocks := min(max(d.options.MaxContext, opcheck.QuickRows), pages*kernels.Page) / device.IndexBlock
	keys, keysErr := d.reserve(indexShape(spec, pages))
	scores, scoresErr := d.reserve(device.Dense(device.F32, 1, min(max(d.options.MaxRows, 1)*blocks, mostScores)))
	return index{keys, scores, blocks}, cmp.Or(keysErr, scoresErr)
}

// fitsChoices reports whether chosen has room for those of the staged batch.
func (d *Device) fitsChoices(chosen device.Tensor, rows int) bool {
	return chosen.Type == device.F32 && chosen.Rows == rows && chosen.Cols >= device.ChoiceCols(d.batch.positionsNeeded)
}

// Index implements device.Device.
func (d *Device) Index(chosen, qk device.Tensor, kv device.Cache, layer int, n device.Indexer) {
	b, c, r := &d.batch, kv.(*cache), n.Rotary.(*rotary)
	dim := c.spec.IndexDim
	must(d.fitsPages(qk.Rows, c) && isFloats(qk, qk.Rows, (n.Heads+1)*dim) && d.fitsChoices(chosen, qk.Rows), "Index")
	must(n.Norm.Query.Cols == dim && n.Norm.Key.Cols == dim && r.spec.Width() <= dim && !r.spec.Interleaved, "Index")
	must(n.Budget > 0 && b.positionsNeeded/device.IndexBlock <= c.index.blocks && n.Heads <= kernels.IndexQueries, "Index")

	keys, pageTable := address(c.index.keys.RowRange(layer, layer+1)), b.tables[c.spec.Group].at
	launch(d, kernels.IndexRows, across(qk.Rows, (n.Heads+1)*kernels.Warp), kernels.IndexRowsArgs{
		QK: address(qk), QKStride: int64(qk.Stride), Keys: keys, Rows: b.at.rows, PageTable: pageTable,
		Heads: int32(n.Heads), Dim: int32(dim), QueryGain: address(n.Norm.Query), KeyGain: address(n.Norm.Key), Eps: n.Norm.Eps,
		InvFreq: address(r.invFreq), RotaryPairs: int32(len(r.spec.InvFreq)), RotaryScale: cmp.Or(r.spec.Scale, 1),
	})

	blocks := c.index.blocks // which a recorded pass must allow for
	if b.bucket == 0 {
		blocks = max(b.positionsNeeded/device.IndexBlock, 1)
	}
	scores, each := address(c.index.scores), c.index.scores.Cols/blocks
	for first := 0; first < qk.Rows; first += each {
		count, rows := min(each, qk.Rows-first), b.at.rows.Plus(first)
		// A few rows must share their keys among many blocks to fill the GPU.
		shares := min(intmath.CeilDiv(16*d.facts.Multiprocessors, count), intmath.CeilDiv(blocks, kernels.ScoreThreads))
		launch(d, kernels.IndexScore, grid{count, shares, kernels.ScoreThreads, kernels.IndexQueries * dim * 4}, kernels.IndexScoreArgs{
			Scores: scores, ScoreStride: int64(blocks), QK: address(qk.RowRange(first, qk.Rows)), QKStride: int64(qk.Stride), Keys: keys,
			Rows: rows, PageTable: pageTable, Heads: int32(n.Heads), Dim: int32(dim), Budget: int32(n.Budget),
		})
		launch(d, kernels.IndexChoose, grid{x: count, y: 1, threads: kernels.ChooseThreads}, kernels.IndexChooseArgs{
			Chosen: address(chosen.RowRange(first, qk.Rows)), ChosenStride: int64(chosen.Stride),
			Scores: scores, ScoreStride: int64(blocks), Rows: rows, Budget: int32(n.Budget),
		})
	}
}
