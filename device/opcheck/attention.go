package opcheck

import (
	"math"

	"lockstep/device"
)

var (
	awkwardHeads = []device.Heads{
		{First: 0, Count: 2, Group: 1, Dim: 2},
		{First: 5, Count: 4, Group: 3, Dim: 64},
		{First: 1, Count: 5, Group: 2, Dim: 40},
		{First: 0, Count: 14, Group: 14, Dim: 16},
		{First: 3, Count: 1, Group: 4, Dim: 160},
		{First: 2, Count: 3, Group: 4, Dim: 128},
		{First: 1, Count: 2, Group: 1, Dim: 32},
		{First: 1, Count: 2, Group: 2, Dim: 256},
	}
	wideHeads   = []device.Heads{{First: 1, Count: 2, Group: 2, Dim: 80}, {Count: 1, Group: 1, Dim: 96}, {First: 1, Count: 2, Group: 4, Dim: 512}}
	mixedPasses = [][]int{{1, 33, 0}, {1, 1, 70}, {30, 0, 1}, {1, 31, 1}}
)

// attention grows three sequences over scattered pages, in passes that mix prefill and decode.
func attention(b *bench) {
	for _, heads := range awkwardHeads {
		b.attender(style{heads: heads}, 80, 80, 80).attend(mixedPasses...)
	}
}

// longAttention has contexts that a device may split, beside short ones, and groups of many heads.
func longAttention(b *bench) {
	b.long(style{heads: device.Heads{First: 3, Count: 3, Group: 4, Dim: 128}})
	b.long(style{heads: device.Heads{First: 17, Count: 21, Group: 19, Dim: 64}})
}

func (b *bench) long(s style) {
	a := b.attender(s, 1200, 300, 140, 16)
	a.prefill([]int{1100, 255, 127, 0})
	a.attend([]int{1, 1, 1, 1}, []int{1, 0, 0, 0}, []int{3, 1, 1, 2}, []int{1, 18, 1, 1})
}

// narrowAttention is that of a model with bf16 weights.
func narrowAttention(b *bench) {
	input := b.d.InputType(device.BF16)
	for _, heads := range awkwardHeads {
		b.attender(style{heads: heads, input: input}, 80, 80, 80).attend(mixedPasses...)
	}
	b.long(style{heads: device.Heads{Count: 3, Group: 2, Dim: 48}, scoring: device.Scoring{Window: 700}, input: input})
}

func window(b *bench) {
	for i, size := range []int{1, 17, 32, 5, 33, 40, 16, 31} {
		b.attender(style{heads: awkwardHeads[i], scoring: device.Scoring{Window: size}}, 80, 80, 80).attend(mixedPasses...)
	}
	for _, size := range []int{3, 130, 700} {
		b.long(style{heads: device.Heads{Count: 2, Group: 2, Dim: 64}, scoring: device.Scoring{Window: size}})
	}
}

// bidirectional has whole sequences without rotation, as encoders do.
func bidirectional(b *bench) {
	for _, dim := range []int{7, 32, 40, 64, 128} {
		lengths := []int{5, 1, 33, 140, 2, 64}
		s := style{heads: device.Heads{First: 1, Count: 2, Group: 1, Dim: dim}, bidirectional: true, unrotated: true}
		b.attender(s, lengths...).attend(lengths)
	}
}

// windowBothWays has windows that end inside a page, inside a tile, and beyond a block of positions.
func windowBothWays(b *bench) {
	for i, size := range []int{1, 65, 17, 2, 33, 64, 16, 40} {
		s := style{heads: awkwardHeads[i], scoring: device.Scoring{Window: size}, bidirectional: true}
		b.attender(s, 8, 40, 150).attend([]int{1, 33, 140}, []int{5, 1, 3})
	}
	for _, size := range []int{65, 257} {
		s := style{heads: device.Heads{Count: 1, Group: 1, Dim: 64}, scoring: device.Scoring{Window: size}, bidirectional: true}
		s.input = b.d.InputType(device.BF16)
		b.attender(s, 560).attend([]int{560})
	}
}

// positionBias has biases that reach less and further than the sequences, beside the other ways to score.
func positionBias(b *bench) {
	for i, s := range []style{
		{biasReach: 1, bidirectional: true},
		{biasReach: 128, bidirectional: true, input: b.d.InputType(device.BF16)},
		{biasReach: 20, sinks: true, scoring: device.Scoring{Scale: ownScale(40), SoftCap: 2}},
		{biasReach: 7, bidirectional: true, scoring: device.Scoring{Window: 20}},
	} {
		s.heads = awkwardHeads[i]
		b.attender(s, 80, 80, 80).attend(mixedPasses...)
	}
	s := style{heads: device.Heads{First: 1, Count: 2, Group: 2, Dim: 64}, biasReach: 40, bidirectional: true}
	b.attender(s, 300).attend([]int{300})
	b.long(s)
	s.bidirectional, s.sinks, s.scoring = false, true, device.Scoring{Scale: ownScale(64), SoftCap: 2, Window: 70}
	b.attender(s, 110, 30).attend([]int{70, 2}, []int{33, 17}, []int{1, 1})
}

func quickPositionBias(b *bench) {
	s := style{heads: quickHeads(64), biasReach: 5, bidirectional: true, quick: true}
	b.attender(s, 4, 23).attend([]int{3, 19}, []int{1, 4})
}

func headNorm(b *bench) {
	for i, heads := range awkwardHeads {
		b.attender(style{heads: heads, normed: true, rotaryScale: 1 + float32(i%2)/8}, 80, 80, 80).attend(mixedPasses[:2]...)
	}
}

// sharedKV stores normalised values, as Gemma 4 does, and then attends to them for a second layer's queries.
func sharedKV(all ...device.Heads) func(*bench) {
	return func(b *bench) {
		for _, heads := range all {
			a, counts := b.attender(style{heads: heads, normed: true, normedValues: true, quick: true}, 35, 5), []int{1, 3}
			a.prefill([]int{34, 2})
			b.stage(counts, a)
			a.check(a.ask(counts, a.store(counts).Rows), counts, device.F32)
		}
	}
}

// rotation has both pairings, over whole heads and over their first dimensions.
func rotation(b *bench) {
	for i, heads := range awkwardHeads {
		part := max(heads.Dim/4, 1)
		for _, s := range []style{{interleaved: true}, {pairs: part}, {pairs: part, interleaved: true}} {
			s.heads, s.normed = heads, i%2 == 0
			b.attender(s, 40, 40).attend([]int{1, 19}, []int{3, 1})
		}
	}
}

func scoring(b *bench) {
	for i, heads := range awkwardHeads {
		s := []style{
			{scoring: device.Scoring{Scale: ownScale(heads.Dim)}},
			{scoring: device.Scoring{SoftCap: 1.5}},
			{sinks: true},
			{scoring: device.Scoring{Scale: ownScale(heads.Dim), SoftCap: 2, Window: 20}, sinks: true},
		}[i%4]
		s.heads = heads
		b.attender(s, 80, 80, 80).attend(mixedPasses...)
	}
	// A context that is split must count its sink once.
	b.long(style{heads: device.Heads{First: 1, Count: 3, Group: 2, Dim: 64}, scoring: device.Scoring{SoftCap: 2}, sinks: true})
}

// ownScale is a scale that is not the default.
func ownScale(dim int) float32 { return float32(0.7 / math.Sqrt(float64(dim))) }

// cacheGroups alternates, in each batch, between a full cache and one that loses the pages
// that leave its window. Each has a rotary table of its own.
func cacheGroups(b *bench) {
	heads := device.Heads{First: 1, Count: 2, Group: 2, Dim: 64}
	for _, size := range []int{1, 33, 300} {
		full := b.attender(style{heads: heads}, 900, 330, 80)
		local := b.attender(style{heads: heads, pairs: 8, scoring: device.Scoring{Window: size}, group: 1}, 900, 330, 80)
		for pass, counts := range [][]int{{810, 255, 31}, {1, 1, 1}, {1, 0, 0}, {40, 34, 1}, {1, 1, 33}} {
			b.stage(counts, full, local)
			fullQKV, localQKV := full.store(counts), local.store(counts)
			if pass > 0 {
				full.check(fullQKV, counts, device.F32)
				local.check(localQKV, counts, device.F32)
				full.check(fullQKV, counts, b.d.InputType(device.BF16))
			}
		}
	}
}

// quickHeads start and end inside KV groups.
func quickHeads(dim int) device.Heads { return device.Heads{First: 1, Count: 3, Group: 3, Dim: dim} }

// rope checks the queries that RoPE leaves, more closely than attention can.
func rope(b *bench) {
	for _, s := range []style{{normed: true, rotaryScale: 1.05}, {pairs: 10}, {pairs: 10, interleaved: true}} {
		s.heads, s.quick = quickHeads(72), true
		a, counts := b.attender(s, 2, 18, 251), []int{2, 3, 1}
		for i, position := range []int{0, 15, 250} {
			a.seqs[i].heads = make([][][]float64, position) // nothing attends to these
		}
		b.stage(counts, a)
		a.checkQueries(a.store(counts), counts)
	}
}

// quickAttention mixes a row long enough to be split, a short one, and a span of so many rows.
func quickAttention(s style, dim, rows int) func(*bench) {
	s.heads, s.quick = quickHeads(dim), true
	if dim == latentDim {
		s.heads = device.Heads{First: 1, Count: 2, Group: 3, Dim: dim, Latent: true}
	}
	return func(b *bench) {
		s := s
		if s.wideRange {
			s.input = b.d.InputType(device.BF16)
		}
		a, counts := b.attender(s, 221, 5, 12+rows), []int{1, 1, rows}
		a.prefill([]int{220, 4, 12})
		batch := b.stage(counts, a)
		qkv := a.store(counts)

		// A window has both edges, and so stands for the causal mask too.
		a.scoring = device.Scoring{Window: 19, Scale: ownScale(dim)}
		a.check(qkv, counts, device.F32)

		a.scoring, a.bidirectional = device.Scoring{SoftCap: 1.5}, true
		a.addSinks()
		for i := range batch.Spans {
			batch.Spans[i].Bidirectional = true
		}
		b.d.Stage(batch)
		a.check(qkv, counts, device.F32)

		a.scoring.Window = 6 // which now reaches ahead too
		a.check(qkv, counts, device.F32)
	}
}

func quickWindowCache(b *bench) {
	s := style{heads: quickHeads(32), scoring: device.Scoring{Window: 19}, group: 1, quick: true}
	a, counts := b.attender(s, 61, 55), []int{1, 3}
	a.prefill([]int{60, 52})
	b.stage(counts, a)
	a.check(a.store(counts), counts, device.F32)
}

// narrowSums has queries, keys and values in the type that a bfloat16 model hands on, for heads of any kernel.
func narrowSums(s style) func(*bench) {
	s.narrowSums, s.quick, s.normed = true, true, true
	return func(b *bench) {
		for _, dim := range []int{24, 32} {
			s.heads = quickHeads(dim)
			b.attender(s, 8, 8).attend([]int{5, 1})
		}
	}
}
