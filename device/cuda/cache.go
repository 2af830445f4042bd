//go:build cuda

package cuda

import (
	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/internal/intmath"
	"lockstep/device/opcheck"
)

// cache holds one layer in each row of data, laid out as kernels/batch.cuh and cache.cuh say.
type cache struct {
	spec     device.CacheSpec
	kvHeads  int
	data     device.Tensor
	partials device.Tensor // the results of the pieces of split rows; only tensor-core kernels need it
	index    index         // zero unless attention is sparse
}

func (c *cache) Spec() device.CacheSpec { return c.spec }

func (c *cache) kind() headKind { return headKind{c.spec.Heads.Dim, c.data.Type} }

func (c *cache) layer(i int) kernels.Address { return address(c.data.RowRange(i, i+1)) }

// blocksPerRow is the number of blocks that share a row's heads, if each takes so many queries of one KV head.
func (c *cache) blocksPerRow(queries int) int {
	return c.kvHeads * intmath.CeilDiv(min(c.spec.Heads.Group, c.spec.Heads.Count), queries)
}

func (d *Device) cacheType(spec device.CacheSpec) device.DType {
	if spec.FP8 {
		return device.E4M3
	}
	if d.options.Float32 {
		return device.F32
	}
	if spec.WideRange && spec.Input == device.BF16 {
		return device.BF16
	}
	return device.F16
}

// PageSize implements device.Device.
func (d *Device) PageSize() int { return kernels.Page }

// PageBytes implements device.Device.
func (d *Device) PageBytes(spec device.CacheSpec) int {
	return d.cacheShape(spec, 1).Bytes() + indexShape(spec, 1).Bytes()
}

func (d *Device) cacheShape(spec device.CacheSpec, pages int) device.Shape {
	_, kvHeads := spec.Heads.KV()
	return device.Dense(d.cacheType(spec), spec.Layers, pages*kvHeads*spec.Heads.Vectors()*kernels.Page*spec.Heads.Dim)
}

// NewCache implements device.Device. Batches staged from now on are cut into pieces to suit
// the cache of group 0, which keeps all positions if any group does. They work with any.
func (d *Device) NewCache(spec device.CacheSpec, pages int) (device.Cache, error) {
	heads := spec.Heads
	must(heads.Count > 0 && spec.Group >= 0 && spec.Group < device.MaxCacheGroups, "NewCache")
	must(len(spec.Scales) == 0 || spec.FP8 && len(spec.Scales) == spec.Layers, "NewCache")
	for _, feature := range opcheck.CacheFeatures(spec) {
		if err := d.checkFeature(feature); err != nil {
			return nil, err
		}
	}
	c := &cache{spec: spec}
	_, c.kvHeads = heads.KV()
	var err error
	if c.data, err = d.reserve(d.cacheShape(spec, pages)); err != nil {
		return nil, err
	}
	if _, ok := d.tensorCoreAttention(spec); ok {
		slots := device.Dense(device.F32, d.partialSlots(heads), heads.Count*(heads.Dim+kernels.PartialExtra))
		if c.partials, err = d.reserve(slots); err != nil {
			return nil, err
		}
	}
	if spec.IndexDim > 0 {
		if c.index, err = d.newIndex(spec, pages); err != nil {
			return nil, err
		}
	}
	if err := d.openPageTable(spec.Group); err != nil {
		return nil, err
	}

	// Recorded passes hold the old layout of a batch.
	d.ReleaseGraphs()
	if spec.Group == 0 {
		d.batch.fill = fill{
			pieces: intmath.CeilDiv(d.residentBlocks(c.kind()), c.blocksPerRow(kernels.Queries)),
			tiles:  d.fillingTiles(heads), tileReads: min(heads.Group, kernels.Queries),
		}
	}
	d.batch.bucket = 0
	return c, d.err
}

// fillingTiles is how many tiles of the prefill kernel fill the GPU.
func (d *Device) fillingTiles(h device.Heads) int {
	return intmath.CeilDiv(2*d.facts.Multiprocessors, h.Count)
}

// partialSlots is the most partial results of a head that a batch can need.
func (d *Device) partialSlots(h device.Heads) int {
	ofCuts := 2 * mostResident * d.facts.Multiprocessors
	if d.options.Choices == nil {
		return ofCuts
	}
	return 2*ofCuts + 2*d.mostSpans() + tileRows*d.fillingTiles(h)
}

// mostResident is how many blocks of a decode kernel a multiprocessor has registers for.
const mostResident = 3

// residentBlocks is how many blocks of a decode kernel fill the GPU.
func (d *Device) residentBlocks(h headKind) int {
	const reserved = 1 << 10 // of shared memory, by the driver for each block
	fit := d.sharedBytes / (h.decodeGrid(1, 1).sharedBytes + reserved)
	if h.dim >= 512 {
		fit = min(fit, 2) // these take more registers
	}
	return min(max(fit, 1), mostResident) * d.facts.Multiprocessors
}

// fits reports whether the staged batch stays within qkv and c.
func (d *Device) fits(qkv device.Tensor, c *cache) bool {
	heads := c.spec.Heads
	return isSum(qkv) && (qkv.Cols == heads.QKVCols() || qkv.Cols == heads.Count*heads.Dim) && d.fitsPages(qkv.Rows, c)
}

// fitsPages reports whether it stays within so many rows and c.
func (d *Device) fitsPages(rows int, c *cache) bool {
	b := &d.batch
	table := &b.tables[c.spec.Group]
	return b.spanRows <= rows && rows <= len(b.rows) &&
		table.at != 0 && len(table.pages) == b.tableLength && d.cacheShape(c.spec, table.pagesNeeded).Cols <= c.data.Cols
}
