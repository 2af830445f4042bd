package opcheck

import (
	"math"
	"slices"

	"lockstep/device"
)

// adjusted is the logits that a draw picks from, with -Inf for a dropped token. pending is the token that its Adjustments lack, or -1.
func adjusted(logits []float32, d *device.Draw, pending int32) []float32 {
	bias, count, seen := map[int32]float32{}, map[int32]int32{pending: 1}, map[int32]bool{pending: true}
	for _, e := range d.Adjustments {
		bias[e.Token], seen[e.Token] = e.Bias, seen[e.Token] || e.Count != device.Unseen
		count[e.Token] += max(e.Count, 0)
	}
	out := make([]float32, len(logits))
	for i, logit := range logits {
		t := int32(i)
		x := float64(logit) + float64(bias[t])
		if seen[t] && d.Repetition != 0 {
			x *= math.Pow(float64(d.Repetition), -math.Copysign(1, x))
		}
		x -= float64(count[t])*float64(d.Frequency) + float64(min(count[t], 1))*float64(d.Presence)
		if bias[t] == device.Banned || len(d.Mask) > 0 && (i/64 >= len(d.Mask) || d.Mask[i/64]>>(i%64)&1 == 0) {
			x = math.Inf(-1)
		}
		out[i] = float32(x)
	}
	return out
}

// expectPick holds a pick to the token that the draw leads to, and to logprobs of the logits as they were.
func (b *bench) expectPick(pick *device.Pick, d *device.Draw, logits []float32, pending int32) {
	left := adjusted(logits, d, pending)
	order := ranked(left)
	want := []int32{order[0]}
	switch {
	case d.Given:
		want[0] = d.Target
	case math.IsInf(float64(left[order[0]]), -1):
		if pick.Token != device.NoneAllowed {
			b.failf("row %d: picked %d with no token allowed", d.Row, pick.Token)
		}
		return
	case d.Temperature > 0:
		want[0] = b.follow(d, left, order)
	}
	var total float64
	for _, logit := range logits {
		total += math.Exp(float64(logit))
	}
	want = append(want, ranked(logits)[:max(d.Logprobs, 0)]...)
	for i, got := range append([]device.Scored{pick.Scored}, pick.Top[:len(want)-1]...) {
		logprob := float64(logits[want[i]]) - math.Log(total)
		if got.Token != want[i] || d.Logprobs != device.NoLogprobs && !(math.Abs(float64(got.Logprob)-logprob) < 1e-5) {
			b.failf("row %d, %+v, %d adjustments, %d mask words, entry %d: got %v, want token %d at %v",
				d.Row, d.Sampling, len(d.Adjustments), len(d.Mask), i, got, want[i], logprob)
		}
	}
}

// randomAdjustments favours the likeliest tokens, whose adjustments decide the pick.
func (b *bench) randomAdjustments(order []int32) (adjustments []device.LogitAdjustment) {
	for i, token := range order {
		if b.rng.IntN(2+i/300) == 0 {
			bias := []float32{0, 0, 0, device.Banned, float32(b.rng.NormFloat64())}[b.rng.IntN(5)]
			adjustments = append(adjustments, device.LogitAdjustment{Token: token, Count: b.rng.Int32N(5) - 1, Bias: bias})
		}
	}
	b.rng.Shuffle(len(adjustments), func(i, j int) { adjustments[i], adjustments[j] = adjustments[j], adjustments[i] })
	return adjustments
}

// randomMask mixes empty, sparse, dense and full words. It may end before the vocabulary, or after it.
func (b *bench) randomMask(vocab int) []uint64 {
	mask := make([]uint64, max(vocab/64+b.rng.IntN(5)-2, 1))
	for i := range mask {
		x, y := b.rng.Uint64(), b.rng.Uint64()
		mask[i] = []uint64{0, x & y, x | y, math.MaxUint64}[b.rng.IntN(4)]
	}
	return mask
}

func adjustments(b *bench) {
	for _, vocab := range []int{70, 1000, 2501} {
		logits := b.random(device.F32, 1, vocab).values
		for i := range logits {
			logits[i] = 2*logits[i] - float32(vocab%7) // so that the likeliest have either sign
		}
		order := ranked(logits)
		shared, lone := b.randomMask(vocab), []uint64{0, 1 << 5}
		var draws []device.Draw
		for _, s := range []device.Sampling{
			{TopP: 1, Logprobs: 3}, {Temperature: 1, TopP: 1, Logprobs: device.NoLogprobs}, {Temperature: 0.8, TopP: 0.7},
			{Temperature: 2, TopP: 0.9, TopK: 30, Logprobs: device.MaxLogprobs}, {Temperature: 1.5, TopP: 0.9, MinP: 0.05},
			{Temperature: 2, TopP: 0.9, TopK: int32(vocab - 1), MinP: 0.01},
		} {
			for _, d := range []device.Draw{
				{}, {Adjustments: b.randomAdjustments(order)}, {Mask: b.randomMask(vocab)}, {Mask: shared}, {Mask: lone}, {Mask: []uint64{0}},
				{Adjustments: b.randomAdjustments(order), Sampling: device.Sampling{Repetition: 1.7}},
				{Adjustments: b.randomAdjustments(order), Sampling: device.Sampling{Frequency: -0.6}},
				{Adjustments: b.randomAdjustments(order), Sampling: device.Sampling{Presence: 1.9}},
				{Adjustments: b.randomAdjustments(order), Mask: shared, Sampling: device.Sampling{Repetition: 0.8, Frequency: 0.3, Presence: -0.4}},
				{Adjustments: []device.LogitAdjustment{{Token: 69, Bias: device.Banned}, {Token: 3, Bias: 100}}, Mask: lone},
				{Adjustments: []device.LogitAdjustment{{Token: 5, Bias: device.Banned}}, Mask: lone, Given: true, Target: 5},
				{Given: true, Target: order[vocab-1]},
			} {
				s.Seed, s.Repetition, s.Frequency, s.Presence = b.rng.Uint64(), d.Repetition, d.Frequency, d.Presence
				d.Sampling = s
				draws = append(draws, d)
			}
		}
		for i, pick := range b.sample(logits, draws) {
			b.expectPick(&pick, &draws[i], logits, -1)
		}
	}
}

// eachKindOfDraw has one draw for each path through a sampler.
func eachKindOfDraw(b *bench) {
	logits := b.random(device.F32, 1, 2200).values
	order := ranked(logits)
	adjusted := []device.LogitAdjustment{
		{Token: order[0], Count: device.Unseen, Bias: device.Banned}, {Token: order[1], Count: 2, Bias: 0.1}, {Token: 2150, Bias: 2},
	}
	draws := []device.Draw{
		{Sampling: device.Sampling{TopP: 1}},
		{Sampling: device.Sampling{Temperature: 0.9, TopP: 1, MinP: 0.2}},
		{Sampling: device.Sampling{Temperature: 0.6, TopP: 0.3}},
		{Sampling: device.Sampling{Temperature: 1, TopP: 0.8, TopK: 40}},
		{Sampling: device.Sampling{Temperature: 0.4, TopP: 0.9, TopK: 2100}},
		{Sampling: device.Sampling{TopP: 1, Repetition: 1.2, Frequency: 0.1, Presence: 0.2}, Adjustments: adjusted},
		{Sampling: device.Sampling{Temperature: 1, TopP: 1, TopK: 20}, Adjustments: adjusted, Mask: []uint64{1 << 5, 0, 0xf << 40}},
		{Given: true, Target: 1234},
	}
	for i := range draws {
		draws[i].Position, draws[i].Seed, draws[i].Logprobs = 7*i, 1<<40+uint64(i), 3
	}
	for i, pick := range b.sample(logits, draws) {
		b.expectPick(&pick, &draws[i], logits, -1)
	}
}

// pendingToken checks, in passes that a device may replay, that penalties count the token that only the device knows.
func pendingToken(b *bench) {
	const rows = 6
	m := newToy(b)
	logits := b.random(device.F32, 1, toyVocab).values
	order := ranked(logits)
	fresh := newMatrix(device.F32, rows, toyVocab, func(i int) float32 { return logits[i%toyVocab] })
	ops := func(rows, draws int) {
		b.d.Embed(m.x.RowRange(0, rows), device.Embedding{Weight: m.embedding}, m.picks)
		b.d.Sample(m.picks.RowRange(0, draws), m.logits.RowRange(0, draws), 0)
	}
	var before []device.Pick
	for step := range 8 {
		var batch device.Batch
		pending := slices.Repeat([]int32{-1}, rows)
		for i := range rows {
			d := device.Draw{Row: i, Sampling: device.Sampling{TopP: 1, Repetition: 1.2, Frequency: 0.3, Presence: 0.4}}
			for _, token := range order[:4] {
				if count := b.rng.Int32N(6) - 3; count >= device.Unseen {
					d.Adjustments = append(d.Adjustments, device.LogitAdjustment{Token: token, Count: count, Bias: 0.5})
				}
			}
			if (step+i)%9 == 0 {
				d.Mask = []uint64{0} // so that the next step finds a negative token
			}
			// The first row's token is known to the host. The others follow another row, whose pick is about to be overwritten.
			token := order[0]
			if step > 0 && i > 0 {
				token, pending[i] = ^int32(i-1), before[i-1].Token
			}
			batch.Tokens, batch.Draws = append(batch.Tokens, token), append(batch.Draws, d)
			batch.Spans = append(batch.Spans, device.Span{Row: i, Count: 1, Position: step, Pages: device.PageTable{m.seqs[i].pages}})
		}
		b.d.Write(m.logits.RowRange(0, rows), fresh.Mem.(device.HostMemory))
		b.d.Stage(&batch)
		b.d.Pass(ops)
		before = device.Picks(b.download(m.picks.RowRange(0, rows)).Mem.(device.HostMemory))
		for i := range before {
			b.expectPick(&before[i], &batch.Draws[i], logits, pending[i])
		}
	}
}
