package opcheck

import (
	"cmp"
	"math"
	"slices"

	"lockstep/device"
)

// sample draws from the same logits once for each Draw.
func (b *bench) sample(logits []float32, draws []device.Draw) []device.Pick {
	rows := min(50, len(draws))
	m := newMatrix(device.F32, rows, len(logits), func(i int) float32 { return logits[i%len(logits)] })
	t := b.upload(m)
	picks := b.alloc(device.PickShape(len(draws)))
	for i := range draws {
		draws[i].Row = i
	}
	b.d.Stage(&device.Batch{Tokens: make([]int32, len(draws)), Draws: draws})
	for first := 0; first < len(draws); first += rows {
		n := min(rows, len(draws)-first)
		b.d.Sample(picks.RowRange(first, first+n), t.RowRange(0, n), first)
		b.d.Write(t, m.Mem.(device.HostMemory)) // Sample may have overwritten it
	}
	out := make([]byte, picks.Bytes())
	b.d.Read(out, picks)
	b.must(device.Sync(b.d))
	return device.Picks(out)
}

// ranked lists the tokens from likeliest to least, ties by id.
func ranked(logits []float32) []int32 {
	tokens := make([]int32, len(logits))
	for i := range tokens {
		tokens[i] = int32(i)
	}
	slices.SortStableFunc(tokens, func(a, b int32) int { return cmp.Compare(logits[b], logits[a]) })
	return tokens
}

// eligible cuts ranked tokens before the first that is dropped, with a logit of -Inf, or falls below min-p.
func eligible(order []int32, logits []float32, s device.Sampling) []int32 {
	for i, t := range order {
		if behind := float64(logits[t] - logits[order[0]]); math.IsInf(behind, -1) || math.Exp(behind/float64(s.Temperature)) < float64(s.MinP) {
			return order[:i]
		}
	}
	return order
}

// distribution is each token's probability of being picked.
func distribution(logits []float32, s device.Sampling) []float64 {
	tokens := eligible(ranked(logits), logits, s)
	if s.TopK > 0 {
		tokens = tokens[:min(int(s.TopK), len(tokens))]
	}
	weight := func(t int32) float64 { return math.Exp(float64(logits[t]-logits[tokens[0]]) / float64(s.Temperature)) }
	var total, kept float64
	for _, t := range tokens {
		total += weight(t)
	}
	p := make([]float64, len(logits))
	for _, t := range tokens {
		if kept < float64(s.TopP)*total {
			p[t] = weight(t)
			kept += p[t]
		}
	}
	for t := range p {
		p[t] /= kept
	}
	return p
}

func greedy(b *bench) {
	for _, vocab := range []int{1, 21, 256, 257, 1000, 6001} {
		// bf16 values tie often.
		logits := b.random(device.BF16, 1, vocab).values
		logits[vocab/2] = slices.Max(logits)
		order, p := ranked(logits), distribution(logits, device.Sampling{Temperature: 1, TopP: 1})
		top := min(vocab, device.MaxLogprobs)
		for i, pick := range b.sample(logits, []device.Draw{
			{Sampling: device.Sampling{TopP: 1, Logprobs: int32(top)}},
			{Sampling: device.Sampling{Temperature: 2, TopP: 1, TopK: 1, Logprobs: int32(top)}},
			{Sampling: device.Sampling{Temperature: 2, TopP: 1e-30, Logprobs: int32(top)}},
		}) {
			for j, got := range append([]device.Scored{pick.Scored}, pick.Top[:top]...) {
				want := order[max(j-1, 0)]
				if got.Token != want || !(math.Abs(float64(got.Logprob)-math.Log(p[want])) < 1e-5) {
					b.failf("vocabulary %d, draw %d, entry %d: got %v, want token %d at %v", vocab, i, j, got, want, math.Log(p[want]))
				}
			}
		}
	}
}

func frequencies(b *bench) {
	const n = 3000
	logits := make([]float32, 700)
	for i := range logits {
		logits[i] = -6
	}
	// Ties straddle blocks, and both cuts fall among them.
	for token, logit := range map[int]float32{699: 3, 5: 2, 100: 1, 255: 1, 256: 1, 300: 1, 600: 1, 17: 0} {
		logits[token] = logit
	}
	for _, s := range []device.Sampling{
		{Temperature: 1, TopP: 1}, {Temperature: 0.5, TopP: 1}, {Temperature: 1e-40, TopP: 1},
		{Temperature: 1, TopP: 0.77}, {Temperature: 1, TopP: 0.83}, {Temperature: 2, TopP: 0.2},
		{Temperature: 1.5, TopP: 1, TopK: 4}, {Temperature: 1, TopP: 0.85, TopK: 5}, {Temperature: 1, TopP: 1, TopK: 700},
		{Temperature: 1, TopP: 1, MinP: 0.1}, {Temperature: 2, TopP: 0.6, MinP: 0.3}, {Temperature: 1, TopP: 0.7, TopK: 8, MinP: 0.3},
		{Temperature: 1, TopP: 1, MinP: 1},
	} {
		s.Logprobs = device.NoLogprobs
		draws := make([]device.Draw, n)
		for i := range draws {
			s.Seed = uint64(i % 50)
			draws[i] = device.Draw{Position: i / 50, Sampling: s}
		}
		counts := make([]float64, len(logits))
		for _, pick := range b.sample(logits, draws) {
			counts[pick.Token]++
		}
		for token, p := range distribution(logits, s) {
			if p == 0 && counts[token] > 0 || math.Abs(counts[token]-n*p) > 4.5*math.Sqrt(n*p*(1-p))+3 {
				b.failf("%+v: token %d came %v times in %d, want about %.1f", s, token, counts[token], n, n*p)
			}
		}
	}
}

// largeVocabulary holds each draw to the token that its random numbers lead to.
func largeVocabulary(b *bench) {
	// bf16 values tie often.
	logits := b.random(device.BF16, 1, 151_936).values
	for i := range logits {
		logits[i] *= 4
	}
	var draws []device.Draw
	for _, s := range []device.Sampling{
		{Temperature: 1, TopP: 1}, {Temperature: 0.7, TopP: 0.9}, {Temperature: 1.2, TopP: 0.2},
		{Temperature: 3, TopP: 1, TopK: 50}, {Temperature: 4, TopP: 0.8, TopK: 1500}, {Temperature: 4, TopP: 0.9, TopK: 3000},
	} {
		for position := range 3 {
			s.Seed, s.Logprobs = b.rng.Uint64(), device.MaxLogprobs
			draws = append(draws, device.Draw{Position: 1000 * position, Sampling: s})
		}
	}
	order, p := ranked(logits), distribution(logits, device.Sampling{Temperature: 1, TopP: 1})
	for i, pick := range b.sample(logits, draws) {
		want := append([]int32{b.follow(&draws[i], logits, order)}, order[:device.MaxLogprobs]...)
		for j, got := range append([]device.Scored{pick.Scored}, pick.Top[:]...) {
			if got.Token != want[j] || !(math.Abs(float64(got.Logprob)-math.Log(p[want[j]])) < 1e-5) {
				b.failf("%+v, entry %d: got %v, want token %d at %v", draws[i], j, got, want[j], math.Log(p[want[j]]))
			}
		}
	}
}

// follow works out a draw. With top-k, its first number points into the kept tokens in rank
// order. Without, each number points into tokens in id order: first all, and then, while top-p
// excludes the token found, those that rank ahead of it.
func (b *bench) follow(draw *device.Draw, logits []float32, order []int32) int32 {
	weight := func(t int32) float64 {
		return math.Exp(float64(logits[t]-logits[order[0]]) / float64(draw.Temperature))
	}
	mass := func(tokens []int32) (sum float64) {
		for _, t := range tokens {
			sum += weight(t)
		}
		return sum
	}
	at := func(tokens []int32, share float64) int {
		total, i := mass(tokens), 0
		point := share * total
		for ; point >= weight(tokens[i]); i++ {
			point -= weight(tokens[i])
		}
		if min(point, weight(tokens[i])-point) < 1e-6*total {
			b.failf("%+v falls where rounding decides; the case needs other numbers", *draw)
		}
		return i
	}

	order = eligible(order, logits, draw.Sampling)
	if draw.TopK > 0 {
		kept := order[:min(int(draw.TopK), len(order))]
		if draw.TopP < 1 {
			kept = kept[:at(kept, float64(draw.TopP))+1]
		}
		return kept[at(kept, draw.Uniform(0))]
	}
	threshold := float64(draw.TopP) * mass(order)
	for round, left := 0, order; ; round++ {
		byID := slices.Sorted(slices.Values(left))
		token := byID[at(byID, draw.Uniform(round))]
		if left = left[:slices.Index(left, token)]; mass(left) < threshold {
			return token
		}
	}
}

func notFinite(b *bench) {
	for _, bad := range []float64{math.NaN(), math.Inf(1), math.Inf(-1)} {
		for _, at := range []int{0, 9, 300, 520} {
			logits := b.random(device.F32, 1, 521).values
			logits[at] = float32(bad)
			for _, pick := range b.sample(logits, []device.Draw{
				{Sampling: device.Sampling{TopP: 1}}, {Sampling: device.Sampling{Temperature: 1, TopP: 0.5}},
				{Sampling: device.Sampling{TopP: 1}, Given: true, Target: 1}, {Sampling: device.Sampling{TopP: 1}, Mask: []uint64{2}},
			}) {
				if pick.Token != device.NotFinite {
					b.failf("picked %d with %v at %d", pick.Token, bad, at)
				}
			}
		}
	}
}
