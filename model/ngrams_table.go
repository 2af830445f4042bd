package model

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"lockstep/device"
)

// nGramTable is a rank's heads of one layer's n-grams. It has no table if the rank has none.
type nGramTable struct {
	hash  device.NGrams
	table device.Weight
	scale float32
}

// nGramTable loads heads lo to hi-1 from the modules whose names start with in.
func (b *builder) nGramTable(in string, turn, lo, hi int) (t nGramTable) {
	heads, rows := b.NGrams.layOut(turn)
	parts := b.findTableParts(in+"ngram_embedding.", rows, b.NGrams.Width/len(heads))
	t.scale = 1
	if b.err == nil && parts[0].Type == device.E4M3 {
		if stored := b.readScalar(in + "ngram_embedding.weight_scale"); stored != nil {
			t.scale = *stored
		}
	}
	multipliers := b.readMultipliers(in + "layer_multipliers")
	b.checkHeads(in+"ngram_heads_vocab_sizes", heads, func(h device.NGramHead) int32 { return h.Rows })
	b.checkHeads(in+"ngram_heads_offsets", heads, func(h device.NGramHead) int32 { return h.First })
	if b.err != nil || lo == hi {
		return t
	}

	first, end := heads[lo].First, heads[hi-1].First+heads[hi-1].Rows
	var records []int32
	for _, h := range heads[lo:hi] {
		records = append(records, h.Length, h.First-first, h.Rows)
	}
	t.hash = device.NGrams{
		Multipliers: b.loadFloats(1, device.View[float32](device.Raw(multipliers))),
		Heads:       b.loadFloats(1, device.View[float32](device.Raw(records))), EOS: int32(b.NGrams.EOS),
	}
	t.table = b.loadTableRows(parts, int(first), int(end))
	return t
}

// findTableParts finds a table that is stored whole or in numbered shards, of floats or of E4M3.
func (b *builder) findTableParts(in string, rows, cols int) (parts []device.Tensor) {
	shard := func(i int) string { return fmt.Sprintf("%sshard_%d.weight", in, i) }
	var names []string
	for b.ckpt.Has(shard(len(names))) {
		names = append(names, shard(len(names)))
	}
	if names == nil {
		names = []string{in + "weight"}
	}
	found := 0
	for _, name := range names {
		stored, _ := b.ckpt.Raw(name)
		height := rows - found // which is what the last must have
		if len(stored.Shape) == 2 && name != names[len(names)-1] {
			height = int(min(stored.Shape[0], int64(height)))
		}
		part := device.HostTensor(device.Dense(device.E4M3, height, cols), stored.Data)
		inFP8 := stored.Type == "F8_E4M3" && slices.Equal(stored.Shape, []int64{int64(height), int64(cols)})
		if inFP8 || b.ckpt.Assumed() && b.Quantization.HasFP8Tables() {
			b.used[name] = true
		} else {
			part = b.find(name, height, cols)
		}
		if b.err == nil && parts != nil && part.Type != parts[0].Type {
			b.err = fmt.Errorf("tensor %s has type %s, and the shards before it %s", name, part.Type, parts[0].Type)
		}
		if b.err != nil {
			return nil
		}
		parts, found = append(parts, part), found+height
		b.found.tables += part.Bytes()
	}
	return parts
}

// loadTableRows loads rows lo to hi-1 of stacked parts.
func (b *builder) loadTableRows(parts []device.Tensor, lo, hi int) (table device.Weight) {
	var mine []device.Tensor
	for _, part := range parts {
		if lo < part.Rows && hi > 0 {
			mine = append(mine, part.RowRange(max(lo, 0), min(hi, part.Rows)))
			b.held.tables += mine[len(mine)-1].Bytes()
		}
		lo, hi = lo-part.Rows, hi-part.Rows
	}
	if b.loading() {
		table, b.err = b.d.LoadTable(mine)
		b.loaded(table)
		for _, part := range mine {
			b.ckpt.Release(part)
		}
	}
	return table
}

// readIntegers finds a tensor of so many int64s. Only a real run reads them.
func (b *builder) readIntegers(name string, count int) []uint64 {
	if b.err != nil || b.ckpt.Assumed() {
		return nil
	}
	b.used[name] = true
	stored, _ := b.ckpt.Raw(name)
	if stored.Type != "I64" || !slices.Equal(stored.Shape, []int64{int64(count)}) {
		b.err = fmt.Errorf("the weights have no tensor %s of %d int64s; check that config.json describes them", name, count)
	}
	if !b.loading() {
		return nil
	}
	values := make([]uint64, count)
	b.refuse(binary.Read(bytes.NewReader(stored.Data), binary.LittleEndian, values))
	return values
}

// readMultipliers refuses any whose product with a token would not fit in an int64, where Transformers' hash turns negative.
func (b *builder) readMultipliers(name string) []uint64 {
	values := b.readIntegers(name, b.NGrams.Longest)
	if values != nil && slices.Max(values) > math.MaxInt64/uint64(max(b.Vocab-1, 1)) {
		b.refuse(fmt.Errorf("tensor %s has a multiplier that is negative, or too large for a vocabulary of %d", name, b.Vocab))
	}
	return values
}

// checkHeads refuses a stored list, which Transformers would follow, that differs from what the config gives.
func (b *builder) checkHeads(name string, heads []device.NGramHead, field func(device.NGramHead) int32) {
	if !b.ckpt.Has(name) {
		return
	}
	for i, stored := range b.readIntegers(name, len(heads)) {
		if want := field(heads[i]); stored != uint64(want) {
			b.refuse(fmt.Errorf("tensor %s has %d for head %d, and ngram_vocab_size_base gives %d; check that config.json describes these weights", name, stored, i, want))
		}
	}
}
