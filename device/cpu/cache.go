package cpu

import (
	"fmt"

	"lockstep/device"
	"lockstep/device/internal/intmath"
)

// pageSize makes a page of one head's keys a panel, whose outputs are positions.
const pageSize = panelCols

// cache stores keys and values so that attention is two runs of the paged gemm
// kernel. Within a page, each layer and KV head has a panel of keys whose inputs
// are the dimensions, and then panels of values whose inputs are the positions.
type cache struct {
	spec    device.CacheSpec
	dtype   device.DType // of the keys and values
	input   device.DType // of the queries and weights that meet them
	data    []byte
	kvHeads int
	pieces  int // in a head's keys in a page, and in its values
	// Sizes in bytes: of a piece of panelCols dimensions and positions, and of a whole page.
	piece, page int
	lookAhead   int
	index       []byte // for each page and layer, the keys of its blocks
}

func (c *cache) Spec() device.CacheSpec { return c.spec }

func (d *Device) layout(spec device.CacheSpec) *cache {
	c := &cache{spec: spec, dtype: d.cacheType, input: device.F32, pieces: intmath.CeilDiv(spec.Heads.Dim, panelCols), lookAhead: lookAhead}
	if d.InputType(spec.Input) == device.BF16 && spec.Heads.Dim%group == 0 {
		c.dtype, c.input = device.BF16, device.BF16
	}
	if spec.FP8 {
		c.dtype, c.lookAhead = device.E4M3, 2*lookAhead
	}
	_, c.kvHeads = spec.Heads.KV()
	c.piece = pieceNumbers * c.dtype.Size()
	// An odd count spreads one head's pages over the sets of the processor's caches.
	c.page = (spec.Layers*c.kvHeads*2 + 1) * c.pieces * c.piece
	return c
}

// pagesOf is a span's pages in this cache.
func (c *cache) pagesOf(span *device.Span) []int32 { return span.Pages[c.spec.Group] }

// head is the pieces of a head's keys in a page, and then those of its values.
func (c *cache) head(page int32, layer, head int) []byte {
	size := 2 * c.pieces * c.piece
	return c.data[int(page)*c.page+(layer*c.kvHeads+head)*size:][:size]
}

// indexBytes is the size of a page's keys for Index, in one layer.
func (c *cache) indexBytes() int { return 4 * pageBlocks * c.spec.IndexDim }

func (c *cache) indexKeys(page int32, layer int) []float32 {
	return device.View[float32](c.index[(int(page)*c.spec.Layers+layer)*c.indexBytes():][:c.indexBytes()])
}

// layerBytes is the size of all heads of a layer in a page, which follow each other.
func (c *cache) layerBytes() int { return c.kvHeads * 2 * c.pieces * c.piece }

// product is the kernel that multiplies by the keys and by the values, in a tile of so many queries.
func (c *cache) product(k *kernels, queries int) pagedFunc {
	switch {
	case c.widens(k, queries):
		return k.paged[c.wideType()]
	case c.spec.FP8:
		return k.pagedFP8[c.input]
	}
	return k.paged[c.dtype]
}

// factors is what the products with a layer's keys and values must be multiplied by.
func (c *cache) factors(layer int) (key, value float32) {
	if !c.spec.FP8 {
		return 1, 1
	}
	scale := c.spec.Scale(layer)
	return scale.Key * fp8Shrink, scale.Value * fp8Shrink
}

// PageSize implements device.Device.
func (d *Device) PageSize() int { return pageSize }

// PageBytes implements device.Device.
func (d *Device) PageBytes(spec device.CacheSpec) int {
	c := d.layout(spec)
	return c.page + spec.Layers*c.indexBytes()
}

// NewCache implements device.Device.
func (d *Device) NewCache(spec device.CacheSpec, pages int) (device.Cache, error) {
	if n := len(spec.Scales); n > 0 && (!spec.FP8 || n != spec.Layers) {
		panic(fmt.Sprintf("cpu: NewCache with scales that do not fit %+v", spec))
	}
	c := d.layout(spec)
	all, err := d.arena.alloc(pages * d.PageBytes(spec))
	if err != nil {
		return nil, err
	}
	c.data, c.index = all[:pages*c.page], all[pages*c.page:]
	return c, nil
}
