package model

import (
	"slices"

	"lockstep/device"
	"lockstep/model/quant"
)

// CacheGroup is the layers whose keys and values share pages, because they keep the same positions.
type CacheGroup struct {
	Window int // how many of a sequence's last positions they keep; 0 is all
	Layers int
}

// CacheGroups lists a Decoder's groups by their windows, so any that keeps all positions is first.
func (c Config) CacheGroups() []CacheGroup {
	var groups []CacheGroup
	for _, window := range slices.Sorted(slices.Values(c.Windows)) {
		if len(groups) == 0 || groups[len(groups)-1].Window != window {
			groups = append(groups, CacheGroup{Window: window})
		}
		groups[len(groups)-1].Layers++
	}
	return groups
}

// cachePlace is where a block keeps its keys and values.
type cachePlace struct{ group, layer int }

// cachePlace gives a block the next layer of the group for its window. keys and values are the modules that give those.
func (b *builder) cachePlace(heads device.Heads, window int, keys, values string) cachePlace {
	if b.embeds {
		// No sequence continues, so each layer may overwrite the keys and values of the one before.
		b.caches = []device.CacheSpec{{Layers: 1, Heads: heads, Input: b.input}}
		return cachePlace{}
	}
	if b.caches == nil {
		for i, group := range b.CacheGroups() {
			b.caches = append(b.caches, device.CacheSpec{Group: i, Window: group.Window, Input: b.input, FP8: b.Precision.FP8Cache})
		}
	}
	group := slices.IndexFunc(b.caches, func(s device.CacheSpec) bool { return s.Window == window })
	spec := &b.caches[group]
	spec.Heads = heads
	spec.Layers++
	if spec.FP8 {
		spec.Scales = append(spec.Scales, b.cacheScale(keys, values))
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
