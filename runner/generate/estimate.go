package generate

import (
	"cmp"

	"lockstep/device"
	"lockstep/model/roofline"
)

// usefulKVTokens is a KV cache that keeps a device busy with requests of ordinary length.
const usefulKVTokens = 64 << 10

// Widened says what a device keeps in float32.
type Widened struct{ Weights, Cache bool }

func (m *Model) cacheWidth(w Widened) int {
	switch {
	case m.config.Precision.FP8Cache:
		return 1
	case w.Cache:
		return 4
	}
	return 2
}

// kvBytes is what each of that many ranks keeps of so many positions in each cache group.
func (m *Model) kvBytes(ranks int, l Limits, w Widened, positions func(window int) int) (bytes int) {
	for _, g := range m.config.CacheGroups() {
		bytes += m.config.PositionBytes(g, ranks, m.cacheWidth(w), l.OwnMemory) * positions(g.Window)
	}
	return bytes
}

func (m *Model) shardBytes(ranks int, l Limits, w Widened) int {
	return m.Folder.Stored.Shard(ranks, l.loadOptions(), w.Weights).Bytes(l.OwnMemory)
}

// Footprint estimates, before any device is open, the memory in which each of that many
// ranks holds its weights and a useful KV cache: one for the longest request, and for many ordinary ones,
// with their recurrent state.
func (m *Model) Footprint(ranks int, l Limits, w Widened) int {
	kv := min(mostSlots(l.MaxSeqs), usefulSlots)*m.Folder.Stored.StateBytes()/ranks + m.kvBytes(ranks, l, w, func(window int) int {
		longest := m.MaxModelLen()
		if window > 0 {
			longest = min(longest, window+l.MaxBatchedTokens)
		}
		return min(l.MaxSeqs*longest, max(longest, usefulKVTokens))
	})
	return m.shardBytes(ranks, l, w) + int(float64(cmp.Or(l.KVBytes, kv)+l.Headroom)/l.KVShare)
}

// Shapes is what a rank will ask of its device.
func (m *Model) Shapes(rank, ranks int, l Limits) device.Shapes {
	return m.Folder.Stored.Shapes(rank, ranks, l.loadOptions())
}

// Shard describes the first of that many ranks, which has the most work where shares are uneven.
func (m *Model) Shard(ranks int, l Limits, w Widened) roofline.Shard {
	return roofline.Shard{
		Shapes: m.Shapes(0, ranks, l), Ranks: ranks, Hidden: m.config.Hidden, Layers: m.config.Layers,
		CacheWidth: m.cacheWidth(w), StateBytes: m.Folder.Stored.StateBytes() / ranks,
	}
}

// Throughput estimates the ordinary requests that a replica answers in a second, if each of its ranks has so much memory.
func (m *Model) Throughput(ranks, memory int, l Limits, w Widened, on roofline.Machine) float64 {
	half := max(min(ordinaryTokens, m.MaxModelLen())/2, 1)
	held := half + half/2 // on average over a request's life
	request := m.Folder.Stored.StateBytes()/ranks + m.kvBytes(ranks, l, w, func(window int) int { return min(held, cmp.Or(window, held)) })
	cache := cmp.Or(l.KVBytes, int(l.KVShare*float64(memory-m.shardBytes(ranks, l, w)))-l.Headroom)
	atOnce := max(min(cache/request, l.MaxSeqs), 1)
	load := roofline.Load{Requests: atOnce, Input: half, Output: half}
	return float64(atOnce) / m.Shard(ranks, l, w).Seconds(on, load, atOnce)
}
