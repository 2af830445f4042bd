package schedule

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"lockstep/device"
)

const pageSize, vocab = 4, 12

func hash(context []int32) uint32 {
	h := uint32(1)
	for _, t := range context {
		h = (h ^ uint32(t)) * 2654435761
		h ^= h >> 15
	}
	return h
}

// toyPick is a toy model: any wrong token in the context, or any wrong part of a draw, changes what it picks.
func toyPick(context []int32, seed uint64, edits [vocab]device.LogitAdjustment, mask []uint64) int32 {
	h := hash(context) + uint32(seed)
	for _, e := range edits {
		h = h*31 + uint32(e.Count) + uint32(max(e.Bias, -7)+7)
	}
	for t := int32(h % vocab); ; t = (t + 1) % vocab {
		if edits[t].Bias != device.Banned && (mask == nil || mask[0]>>t&1 == 1) {
			return t
		}
	}
}

func toyScore(context []int32, target int32) device.Scored {
	return device.Scored{Token: target, Logprob: float32(hash(context) % 1000)}
}

func unedited() (edits [vocab]device.LogitAdjustment) {
	for t := range edits {
		edits[t].Count = device.Unseen
	}
	return edits
}

// toyGuide forbids the same token twice in a row, and is complete at a 0.
type toyGuide struct{ last int32 }

func (g *toyGuide) Mask() []uint64 { return []uint64{^uint64(1 << g.last)} }

func (g *toyGuide) Advance(token int32) bool {
	g.last = token
	return token == 0
}

// unscheduled works out the scores and picks of one choice.
func unscheduled(r Request, choice int) (out []device.Scored, length int) {
	prompt, sample := r.Prompts[choice/r.Samples], choice%r.Samples
	for i := 1; r.Score && sample == 0 && i < len(prompt.Tokens); i++ {
		out = append(out, toyScore(prompt.Tokens[:i], prompt.Tokens[i]))
	}
	var guide toyGuide
	var picks []int32
	for ended := false; !ended && len(picks) < prompt.MaxTokens; {
		edits := unedited()
		for _, e := range r.Bias {
			edits[e.Token].Bias = e.Bias
		}
		for _, t := range r.Early {
			if len(picks) < r.MinTokens {
				edits[t].Bias = device.Banned
			}
		}
		if r.Sampling.Penalizes() {
			for _, t := range prompt.Tokens {
				edits[t].Count = 0
			}
			for _, t := range picks {
				edits[t] = edits[t].Again()
			}
		}
		var mask []uint64
		if r.NewGuide != nil {
			mask = guide.Mask()
		}
		t := toyPick(slices.Concat(prompt.Tokens, picks), prompt.Seed+uint64(sample), edits, mask)
		picks, out = append(picks, t), append(out, device.Scored{Token: t})
		ended = slices.Contains(r.Stops, t) || r.NewGuide != nil && guide.Advance(t)
	}
	if len(out) == 0 {
		return nil, 0
	}
	return out, len(prompt.Tokens) + len(picks) - 1
}

type choiceID struct {
	key    uint64
	choice int
}

// rig runs plans on a cache that holds tokens in place of keys and values.
type rig struct {
	*Scheduler
	t        *testing.T
	cache    [][pageSize]int32
	inFlight *Plan
	picks    []device.Pick
	rows     int
	cached   int
	told     map[choiceID][]device.Scored
	ends     map[choiceID]End
	order    []uint64
}

func newRig(t *testing.T, l Limits) *rig {
	l.PageSize, l.Draws = pageSize, cmp.Or(l.Draws, l.Rows)
	r := &rig{t: t, cache: make([][pageSize]int32, l.Pages), told: map[choiceID][]device.Scored{}, ends: map[choiceID]End{}}
	r.Scheduler = New(l, func(e Event) {
		id := choiceID{e.Key, e.Choice}
		if r.ends[id] != NotEnded {
			t.Fatalf("sequence %v went on after its end", id)
		}
		if r.ends[id] = e.End; e.End != NotEnded {
			r.order, r.cached = append(r.order, e.Key), r.cached+e.Cached
		}
		if e.Pick != nil {
			r.told[id] = append(r.told[id], e.Pick.Scored)
		}
	})
	return r
}

// land commits the plan in flight ahead of the next tick.
func (r *rig) land() {
	if r.inFlight != nil {
		r.Commit(r.inFlight, r.picks)
	}
	r.inFlight = nil
}

func (r *rig) tick() {
	p := r.Next()
	if err := r.check(p); err != nil {
		r.t.Fatal(err)
	}
	r.rows += len(p.Tokens)
	for _, s := range p.Spans {
		for i, token := range p.Tokens[s.Row:][:s.Count] {
			if token < 0 {
				token = r.picks[^token].Token
			}
			r.cache[s.Pages[0][(s.Position+i)/pageSize]][(s.Position+i)%pageSize] = token
		}
	}
	picks := make([]device.Pick, len(p.Draws))
	for i := range p.Draws {
		picks[i].Scored = r.answer(p, &p.Draws[i])
	}
	r.land()
	r.inFlight, r.picks = p, picks
}

func (r *rig) check(p *Plan) error {
	edits, words := 0, 0
	for i, d := range p.Draws {
		if edits, words = edits+len(d.Adjustments), words+len(d.Mask); i > 0 && d.Row <= p.Draws[i-1].Row {
			return fmt.Errorf("draw %d is out of order", i)
		}
	}
	if l := r.limits; len(p.Tokens) > l.Rows || len(p.Spans) > l.Sequences || len(p.Draws) > l.Draws || edits > device.MaxAdjustments || words > device.MaxMaskWords {
		return fmt.Errorf("a plan has %d rows in %d spans, %d draws, %d edits and %d mask words, with %+v", len(p.Tokens), len(p.Spans), len(p.Draws), edits, words, l)
	}
	return nil
}

func (r *rig) answer(p *Plan, d *device.Draw) device.Scored {
	span := p.Spans[slices.IndexFunc(p.Spans, func(s device.Span) bool { return d.Row < s.Row+s.Count })]
	if d.Position != span.Position+d.Row-span.Row+1 {
		r.t.Fatalf("%+v does not fit %+v", d, span)
	}
	var context []int32
	for _, page := range span.Pages[0] {
		context = append(context, r.cache[page][:]...)
	}
	if context = context[:d.Position]; d.Given {
		return toyScore(context, d.Target)
	}
	edits := unedited()
	for _, e := range d.Adjustments {
		edits[e.Token] = e
	}
	if last := context[len(context)-1]; p.Tokens[d.Row] < 0 && d.Penalizes() {
		edits[last] = edits[last].Again()
	}
	return device.Scored{Token: toyPick(context, d.Seed, edits, d.Mask)}
}

func (r *rig) drain() {
	for i := 0; r.Busy(); i++ {
		if i > 100_000 {
			r.t.Fatal("no end")
		}
		r.tick()
	}
	if left := r.Stats(); left.PagesInUse+left.Running+left.Waiting > 0 {
		r.t.Fatalf("an idle scheduler has %+v", left)
	}
}

func randomTokens(rng *rand.Rand, n int) []int32 {
	tokens := make([]int32, n)
	for i := range tokens {
		tokens[i] = rng.Int32N(vocab)
	}
	return tokens
}
