package cpu

import (
	"bytes"
	"testing"
	"unsafe"

	"lockstep/device"
)

func TestWarmerFetchesItsPagesOnceAndLate(t *testing.T) {
	const layer, products, limit = 1, 100, 5000
	c := (&Device{cacheType: device.F16}).layout(device.CacheSpec{Layers: 2, Heads: device.Heads{Count: 3, Group: 1, Dim: 32}})
	c.data = make([]byte, 4*c.page)
	w, want := warmer{pages: []int32{3, 1}}, make([]byte, len(c.data))
	for _, page := range w.pages {
		for h := range c.kvHeads {
			for i := range c.head(page, layer, h) {
				c.head(page, layer, h)[i] = 1
			}
		}
	}
	want, c.data = c.data, want

	for gap := range 3 {
		clear(c.data)
		w.aim(c, layer)
		for product := range products {
			address, n := w.take(limit)
			if n > limit || n > 0 && gap == 2 && product < products*3/4 {
				t.Fatalf("gap %d: product %d is to fetch %d bytes", gap, product, n)
			}
			for i := range n {
				c.data[int(address-uintptr(unsafe.Pointer(&c.data[0])))+i]++
			}
		}
		if !bytes.Equal(c.data, want) {
			t.Fatalf("gap %d: the fetches do not cover the layer's part of the pages once", gap)
		}
	}
}
