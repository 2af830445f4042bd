//go:build cuda

package cuda

import (
	"cmp"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/opcheck"
)

// index is the part of a cache that Index needs.
type index struct {
	keys   device.Tensor // a row for each layer, laid out as kernels/index.cuh says
	scores device.Tensor // a row for each block of the kernel that chooses
}

func indexShape(spec device.CacheSpec, pages int) device.Shape {
	return device.Dense(device.F32, spec.Layers, pages*kernels.Page/device.IndexBlock*spec.IndexDim)
}

func (d *Device) newIndex(spec device.CacheSpec, pages int) (index, error) {
	longest := min(max(d.options.MaxContext, opcheck.QuickRows), pages*kernels.Page)
	keys, keysErr := d.reserve(indexShape(spec, pages))
	scores, scoresErr := d.reserve(device.Dense(device.F32, d.facts.Multiprocessors, longest/device.IndexBlock))
	return index{keys, scores}, cmp.Or(keysErr, scoresErr)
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
	must(n.Budget > 0 && b.positionsNeeded/device.IndexBlock <= c.index.scores.Cols, "Index")

	keys, pageTable := address(c.index.keys.RowRange(layer, layer+1)), b.tables[c.spec.Group].at
	launch(d, kernels.IndexRows, across(qk.Rows, (n.Heads+1)*kernels.Warp), kernels.IndexRowsArgs{
		QK: address(qk), QKStride: int64(qk.Stride), Keys: keys, Rows: b.at.rows, PageTable: pageTable,
		Heads: int32(n.Heads), Dim: int32(dim), QueryGain: address(n.Norm.Query), KeyGain: address(n.Norm.Key), Eps: n.Norm.Eps,
		InvFreq: address(r.invFreq), RotaryPairs: int32(len(r.spec.InvFreq)), RotaryScale: cmp.Or(r.spec.Scale, 1),
	})
	scores := c.index.scores
	launch(d, kernels.IndexChoose, grid{x: min(qk.Rows, scores.Rows), y: 1, threads: kernels.ChooseThreads}, kernels.IndexChooseArgs{
		Chosen: address(chosen), ChosenStride: int64(chosen.Stride), QK: address(qk), QKStride: int64(qk.Stride), Keys: keys,
		Rows: b.at.rows, RowCount: int32(qk.Rows), PageTable: pageTable, Heads: int32(n.Heads), Dim: int32(dim), Budget: int32(n.Budget),
		Scratch: address(scores), ScratchStride: int64(scores.Stride),
	})
}
