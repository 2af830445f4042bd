package model

import (
	"cmp"
	"slices"

	"lockstep/device"
	"lockstep/model/quant"
)

// NoAttention in Config.Windows marks a layer that mixes positions in some other way, and has no KV cache.
const NoAttention = -1

// CacheGroup is the layers whose keys and values share pages, because they keep the same positions in the same shape.
type CacheGroup struct {
	Window int // how many of a sequence's last positions they keep; 0 is all
	Layers int
	KV     KVShape
}

// PositionBytes is what a position takes in all of a group's layers, on the busiest of that many ranks, if a number has that width.
func (c Config) PositionBytes(g CacheGroup, ranks, width int, onGPU bool) int {
	vectors := 2
	if c.Latent != (Latent{}) && onGPU { // a CPU stores a latent once as a key, and once as a value
		vectors = 1
	}
	kvHeads, queries := 0, partition{counts: make([]int, ranks)}
	for rank := range ranks {
		queries.deal(c.Heads, 1, rank)
		_, count := device.Heads{First: queries.lo, Count: queries.hi - queries.lo, Group: c.Heads / g.KV.Heads}.KV()
		kvHeads = max(kvHeads, count)
	}
	return g.Layers * (vectors*kvHeads*g.KV.Dim*width + c.Index.Dim*device.F32.Size()/device.IndexBlock)
}

// CacheGroups lists a Decoder's groups by their windows, so any that keeps all positions is first.
func (c Config) CacheGroups() []CacheGroup {
	var groups []CacheGroup
	for layer, window := range c.Windows[:len(c.Windows)-c.SharedKVLayers] {
		if window == NoAttention {
			continue
		}
		i := groupOf(groups, window, c.kvShape(layer))
		if i < 0 {
			i = len(groups)
			groups = append(groups, CacheGroup{Window: window, KV: c.kvShape(layer)})
		}
		groups[i].Layers++
	}
	slices.SortStableFunc(groups, func(a, b CacheGroup) int { return cmp.Compare(a.Window, b.Window) })
	return groups
}

// groupOf is the index of the group for such a layer, or -1.
func groupOf(groups []CacheGroup, window int, kv KVShape) int {
	return slices.IndexFunc(groups, func(g CacheGroup) bool { return g.Window == window && g.KV == kv })
}

// cachePlace is where a block keeps its keys and values.
type cachePlace struct{ group, layer int }

// cachePlace gives a block the next layer of its group. keys and values are the modules that give those.
func (b *builder) cachePlace(heads device.Heads, kv KVShape, window int, keys, values string) cachePlace {
	if b.embeds {
		return b.embedderCachePlace(heads)
	}
	groups := once(b, CacheGroup{}, b.CacheGroups)
	if b.caches == nil {
		for i, group := range groups {
			spec := b.emptyCache(i)
			spec.Window, spec.FP8 = group.Window, b.Precision.FP8Cache
			b.caches = append(b.caches, spec)
		}
	}
	group := groupOf(groups, window, kv)
	spec := &b.caches[group]
	spec.Heads = heads
	spec.Layers++
	if spec.FP8 {
		spec.Scales = append(spec.Scales, b.cacheScale(keys, values))
	}
	return cachePlace{group: group, layer: spec.Layers - 1}
}

// emptyCache has what all of the model's caches share, and no layers yet.
func (b *builder) emptyCache(group int) device.CacheSpec {
	return device.CacheSpec{Group: group, Input: b.input, WideRange: b.family.wideRange, IndexDim: b.Index.Dim}
}

// embedderCachePlace has a cache for each shape of heads. No sequence continues, so each layer
// may overwrite the keys and values of the one before, unless later layers read them.
func (b *builder) embedderCachePlace(heads device.Heads) cachePlace {
	group := slices.IndexFunc(b.caches, func(s device.CacheSpec) bool { return s.Heads == heads })
	if group < 0 {
		group = len(b.caches)
		b.caches = append(b.caches, b.emptyCache(group))
	}
	spec := &b.caches[group]
	spec.Heads = heads
	if spec.Layers == 0 || b.SharedKVLayers > 0 {
		spec.Layers++
	}
	return cachePlace{group: group, layer: spec.Layers - 1}
}

// cacheScale finds a layer's stored scales for an FP8 cache. Only a real run reads them.
func (b *builder) cacheScale(keys, values string) (scale device.CacheScale) {
	var stored quant.CacheScale
	if b.err == nil {
		stored, b.err = b.quants.FindCacheScale(keys, values)
	}
	if b.loading() {
		var err error
		scale, err = stored.Read()
		b.refuse(err)
	}
	return scale
}
