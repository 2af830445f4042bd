package opcheck

import (
	"math"
	"runtime"

	"lockstep/device"
)

const (
	toySeqs   = 13
	toyHidden = 64
	toyVocab  = 90
)

// toy is a model of one layer that uses the ops of most models, and the sequences that it continues.
type toy struct {
	*bench
	cache                           device.Cache
	rotary                          device.Rotary
	embedding, qkv, gateUp, experts device.Weight
	router                          device.Router
	positions, slots, mixed         device.Tensor
	gain, x, normed, heads, merged  device.Tensor
	drawn, logits, picks            device.Tensor

	seqs    []history
	lengths [toySeqs]int
	batch   device.Batch
	drew    int // in the batch before
}

// newToy gives every toy the same weights.
func newToy(parent *bench) *toy {
	b := &bench{d: parent.d, rng: seededRNG(1)}
	load := func(rows int) device.Tensor {
		return newMatrix(device.BF16, rows, toyHidden, func(int) float32 { return float32(b.rng.NormFloat64()) / 8 }).Tensor
	}
	heads, input := device.Heads{Count: 1, Group: 1, Dim: toyHidden}, b.d.InputType(device.BF16)
	buffer := func(t device.DType, cols int) device.Tensor { return b.alloc(device.Padded(t, 512, cols)) }
	m := &toy{
		bench: b, gain: b.upload(b.random(device.F32, 1, toyHidden)),
		x: buffer(device.F32, toyHidden), normed: buffer(input, toyHidden), heads: buffer(device.F32, heads.QKVCols()),
		merged: buffer(input, toyHidden), drawn: buffer(input, toyHidden), logits: buffer(device.F32, toyVocab),
		positions: b.upload(b.random(device.F32, 300, toyHidden)), mixed: buffer(device.F32, toyHidden),
		slots: b.alloc(device.Padded(device.F32, 2*512, toyHidden)),
		picks: b.alloc(device.PickShape(512)),
	}
	var err error
	m.embedding, err = b.d.Load(device.DenseLinear(load(toyVocab)))
	b.must(err)
	m.qkv, err = b.d.Load(device.DenseLinear(load(heads.QKVCols())))
	b.must(err)
	m.gateUp, err = b.d.Load(device.Linear{Parts: device.DenseLinear(load(toyVocab), load(toyVocab)).Parts, Activation: device.GatedSiLU})
	b.must(err)
	m.experts, err = b.d.LoadExperts([]device.Linear{device.DenseLinear(load(toyHidden)), device.DenseLinear(load(toyHidden)), device.DenseLinear(load(toyHidden))})
	b.must(err)
	m.router = b.router(device.RouterSpec{Experts: 3, Chosen: 2, MaxRows: 512})
	lengths := make([]int, toySeqs)
	for i := range lengths {
		lengths[i] = 40
	}
	lengths[0] = 300
	a := b.attender(style{heads: heads}, lengths...)
	m.cache, m.rotary, m.seqs = a.cache, a.rotary, a.seqs
	return m
}

func (m *toy) ops(rows, draws int) {
	d := m.d
	x, normed, heads, merged := m.x.RowRange(0, rows), m.normed.RowRange(0, rows), m.heads.RowRange(0, rows), m.merged.RowRange(0, rows)
	d.Embed(x, device.Embedding{Weight: m.embedding, Positions: m.positions}, m.picks)
	d.AddNorm(normed, x, device.Tensor{}, device.Norm{Gain: m.gain, Eps: 1e-5})
	slots, mixed := m.slots.RowRange(0, 2*rows), m.mixed.RowRange(0, rows)
	d.Route(m.router, x.ColRange(0, 3), device.PerExpert{}) // by numbers that no product has rounded
	d.MatMulExperts(slots, normed, m.experts, m.router)
	d.Combine(mixed, slots, m.router)
	d.AddNorm(normed, x, mixed, device.Norm{Gain: m.gain, Eps: 1e-5, Centered: true})
	d.MatMul(heads, normed, m.qkv)
	d.RoPE(heads, m.cache, 1, device.HeadNorm{}, m.rotary)
	d.Attention(merged, heads, m.cache, 1, device.Scoring{})
	d.Select(m.drawn, merged)
	d.MatMul(m.logits.RowRange(0, draws), m.drawn.RowRange(0, draws), m.gateUp)
	d.Sample(m.picks.RowRange(0, draws), m.logits.RowRange(0, draws), 0)
}

// plan stages a token for each of the first n sequences, or a prompt for the very first one.
// If chained, a sequence that drew in the batch before continues with that pick.
func (m *toy) plan(n int, chained bool) {
	b := &m.batch
	b.Tokens, b.Spans, b.Draws = b.Tokens[:0], b.Spans[:0], b.Draws[:0]
	for i := range n {
		span := device.Span{Row: len(b.Tokens), Count: 1, Position: m.lengths[i], Pages: device.PageTable{m.seqs[i].pages}}
		if m.lengths[0] == 0 {
			span.Count = 250 // a few steps short of another page, and of another part of a split context
		}
		for range span.Count {
			b.Tokens = append(b.Tokens, int32(m.rng.IntN(toyVocab)))
		}
		if chained && i < m.drew {
			b.Tokens[span.Row] = ^int32(i)
		}
		m.lengths[i] += span.Count
		b.Spans = append(b.Spans, span)
		b.Draws = append(b.Draws, device.Draw{Row: len(b.Tokens) - 1, Position: m.lengths[i], Sampling: device.Sampling{Seed: uint64(i), Temperature: 1, TopP: 1}})
	}
	m.drew = n
	m.d.Stage(b)
}

// pass compares a model that goes through Pass with one whose ops are called
// directly, on batches whose sizes recur, so that a device may pad and replay them.
func pass(b *bench) {
	sizes := []int{2, 5, 7, 6, 5, 8, 1, 1, 1, 13, 9, 11, 3, 7, 3, 4, 1}
	direct, passed := newToy(b), newToy(b)
	ops := passed.ops
	for step, n := range sizes {
		direct.plan(n, true)
		direct.ops(len(direct.batch.Tokens), n)
		want, picks := b.download(direct.logits.RowRange(0, n)), make([]byte, device.PickShape(n).Bytes())

		passed.plan(n, true)
		b.d.Pass(ops)
		b.d.Read(picks, passed.picks.RowRange(0, n))
		for i, got := range b.download(passed.logits.RowRange(0, n)).values {
			// A padded product may sum in another order, which can move a rounding to bf16.
			if !(math.Abs(float64(got-want.values[i])) <= 0.01*(1+math.Abs(float64(got)))) {
				b.failf("step %d, row %d of %d: logit %d is %v in a Pass, and %v outside", step, i/toyVocab, n, i%toyVocab, got, want.values[i])
			}
		}

		// Given the same logits, the picks are the same.
		b.d.Write(direct.logits.RowRange(0, n), b.download(passed.logits.RowRange(0, n)).Mem.(device.HostMemory))
		b.d.Sample(direct.picks.RowRange(0, n), direct.logits.RowRange(0, n), 0)
		for i, want := range device.Picks(b.download(direct.picks.RowRange(0, n)).Mem.(device.HostMemory)) {
			if got := device.Picks(picks)[i]; got.Scored != want.Scored {
				b.failf("step %d, row %d of %d: picked %v in a Pass, and %v outside", step, i, n, got.Scored, want.Scored)
			}
		}
	}
}

// steadyState checks that a step allocates nothing, with two in flight, whether or not it only decodes.
func steadyState(b *bench) {
	m := newToy(b)
	ops, before := m.ops, b.d.Fence()
	picks := make([]byte, m.picks.Bytes())
	step := func() {
		m.plan(3, m.lengths[0] > 0)
		b.d.Pass(ops)
		b.d.Read(picks, m.picks.RowRange(0, 3))
		fence := b.d.Fence()
		b.must(b.d.Wait(before))
		before = fence
	}
	cycle := func() {
		clear(m.lengths[:])
		for range 4 {
			step()
		}
	}
	cycle()
	if n := allocations(cycle); n > 0 {
		b.failf("a prefill and three decoding steps allocate %v times", n)
	}
}

// allocations is how often a call of f allocates, on average and rounded down, once f has warmed up.
func allocations(f func()) uint64 {
	const calls = 4
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	f()
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for range calls {
		f()
	}
	runtime.ReadMemStats(&after)
	return (after.Mallocs - before.Mallocs) / calls
}
