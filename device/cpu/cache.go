package cpu

import (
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
	dtype   device.DType
	data    []byte
	kvHeads int
	pieces  int // in a head's keys in a page, and in its values
	// Sizes in bytes: of a piece of panelCols dimensions and positions, and of a whole page.
	piece, page int
}

func (c *cache) Spec() device.CacheSpec { return c.spec }

func (d *Device) layout(spec device.CacheSpec) *cache {
	c := &cache{spec: spec, dtype: d.cacheType, pieces: intmath.CeilDiv(spec.Heads.Dim, panelCols)}
	if d.InputType(spec.Input) == device.BF16 && spec.Heads.Dim%group == 0 {
		c.dtype = device.BF16
	}
	_, c.kvHeads = spec.Heads.KV()
	c.piece = panelCols * pageSize * c.dtype.Size()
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

// layerBytes is the size of all heads of a layer in a page, which follow each other.
func (c *cache) layerBytes() int { return c.kvHeads * 2 * c.pieces * c.piece }

// input is the type of the queries and weights that meet the keys and values.
func (c *cache) input() device.DType {
	if c.dtype == device.BF16 {
		return device.BF16
	}
	return device.F32
}

// PageSize implements device.Device.
func (d *Device) PageSize() int { return pageSize }

// PageBytes implements device.Device.
func (d *Device) PageBytes(spec device.CacheSpec) int { return d.layout(spec).page }

// NewCache implements device.Device.
func (d *Device) NewCache(spec device.CacheSpec, pages int) (device.Cache, error) {
	c := d.layout(spec)
	var err error
	c.data, err = d.arena.alloc(pages * c.page)
	return c, err
}
