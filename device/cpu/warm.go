package cpu

import (
	"math/bits"
	"os"
	"strconv"
	"strings"
	"unsafe"

	"lockstep/device/internal/intmath"
)

// warmer has a thread's matrix multiplies prefetch the keys and values of its next attention. In
// a batch that decodes, products are bound by arithmetic and attention by memory, so
// together they take less than their sum. It starts as late as it can, since weights
// push what it has fetched out of the processor's caches.
type warmer struct {
	pages          []int32 // that the thread is likely to read first
	layer          []byte  // the cache, from where the layer starts in page 0
	stride, length int     // of a page, and of one layer in it
	fetched        int     // bytes of the pages

	// The bytes that products could have fetched: since the last attention, and in the two gaps before.
	offered int
	earlier [2]int
}

// aim starts on a layer.
func (w *warmer) aim(c *cache, layer int) {
	w.stride, w.length = c.page, c.layerBytes()
	w.layer, w.fetched = c.data[layer*w.length:], 0
	w.offered, w.earlier = 0, [2]int{w.offered, w.earlier[0]}
}

// take returns the next memory to fetch, of at most limit bytes. It has none until that is due.
func (w *warmer) take(limit int) (address uintptr, bytes int) {
	total := len(w.pages) * w.length
	if total == 0 {
		return 0, 0
	}
	bytes = intmath.CeilDiv(w.length, intmath.CeilDiv(w.length, limit))
	w.offered += bytes
	// Fetch just in time for the next attention. The shorter of the last two gaps predicts this one, since
	// the longer may have held the model's output layer. The margin allows for tasks that other threads steal.
	if gap := min(w.earlier[0], w.earlier[1]); w.fetched == total || w.offered+total < gap-gap/16 {
		return 0, 0
	}
	page, within := w.pages[w.fetched/w.length], w.fetched%w.length
	bytes = min(bytes, w.length-within)
	w.fetched += bytes
	return uintptr(unsafe.Pointer(&w.layer[int(page)*w.stride+within])), bytes
}

// planWarming gives each thread's warmer the pages of its first tiles, up to a budget of bytes in one layer.
func (o *attentionOp) planWarming(p *pool, budget int) {
	for i, w := range p.workers {
		w.warmer.pages = w.warmer.pages[:0]
		room := budget / o.cache.layerBytes()
		first, end := p.share(i, len(o.tiles))
		for j := first; j < end; j++ {
			// A span's first tile reads the pages that its others do.
			if t := &o.tiles[j]; j == first || t.span != o.tiles[j-1].span {
				from, to := o.reach(t)
				pages := o.cache.pagesOf(t.span)[from/pageSize : intmath.CeilDiv(to, pageSize)]
				w.warmer.pages = append(w.warmer.pages, pages[:min(len(pages), room-len(w.warmer.pages))]...)
			}
		}
	}
}

// cacheShare is the bytes of last-level cache for each processor that shares it, or 0 if Linux does not say.
func cacheShare() int {
	const dir = "/sys/devices/system/cpu/cpu0/cache/index3/"
	size, _ := os.ReadFile(dir + "size")
	sharing, _ := os.ReadFile(dir + "shared_cpu_map")
	kib, _ := strconv.Atoi(strings.TrimSuffix(string(size), "K\n"))
	processors := 0
	for word := range strings.SplitSeq(strings.TrimSpace(string(sharing)), ",") {
		mask, _ := strconv.ParseUint(word, 16, 32)
		processors += bits.OnesCount64(mask)
	}
	if processors == 0 {
		return 0
	}
	return kib << 10 / processors
}
