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

func fullCache(pages int) []CacheGroup { return []CacheGroup{{Pages: pages}} }

// entry is what the toy model stores for a position. Like a key, it depends on all the tokens up to there.
type entry struct {
	token int32
	hash  uint32
}

// beforeAll stands for the position before the first.
var beforeAll = entry{hash: 1}

func (e entry) next(token int32) entry {
	h := (e.hash ^ uint32(token)) * 2654435761
	return entry{token, h ^ h>>15}
}

func entryOf(context []int32) entry {
	e := beforeAll
	for _, token := range context {
		e = e.next(token)
	}
	return e
}

// toyPick is a toy model: any wrong token in the context, or any wrong part of a draw, changes what it picks.
func toyPick(context entry, seed uint64, adjustments [vocab]device.LogitAdjustment, mask []uint64) int32 {
	h := context.hash + uint32(seed)
	for _, e := range adjustments {
		h = h*31 + uint32(e.Count) + uint32(max(e.Bias, -7)+7)
	}
	for t := int32(h % vocab); ; t = (t + 1) % vocab {
		if adjustments[t].Bias != device.Banned && (mask == nil || mask[0]>>t&1 == 1) {
			return t
		}
	}
}

func toyScore(context entry, target int32) device.Scored {
	return device.Scored{Token: target, Logprob: float32(context.hash % 1000)}
}

func unadjusted() (adjustments [vocab]device.LogitAdjustment) {
	for t := range adjustments {
		adjustments[t].Count = device.Unseen
	}
	return adjustments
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
		out = append(out, toyScore(entryOf(prompt.Tokens[:i]), prompt.Tokens[i]))
	}
	var guide toyGuide
	var picks []int32
	for ended := false; !ended && len(picks) < prompt.MaxTokens; {
		adjustments := unadjusted()
		for _, e := range r.Bias {
			adjustments[e.Token].Bias = e.Bias
		}
		for _, t := range r.Early {
			if len(picks) < r.MinTokens {
				adjustments[t].Bias = device.Banned
			}
		}
		if r.Sampling.Penalizes() {
			for _, t := range prompt.Tokens {
				adjustments[t].Count = 0
			}
			for _, t := range picks {
				adjustments[t] = adjustments[t].Again()
			}
		}
		var mask []uint64
		if r.NewGuide != nil {
			mask = guide.Mask()
		}
		t := toyPick(entryOf(slices.Concat(prompt.Tokens, picks)), prompt.Seed+uint64(sample), adjustments, mask)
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

// rig runs plans on caches that hold entries in place of keys and values.
type rig struct {
	*Scheduler
	t        *testing.T
	stored   [][][pageSize]entry // by group and page
	slots    []entry             // of recurrent state: the entry of the last position that each has taken in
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
	r := &rig{t: t, told: map[choiceID][]device.Scored{}, ends: map[choiceID]End{}}
	for _, g := range l.Groups {
		r.stored = append(r.stored, make([][pageSize]entry, g.Pages))
	}
	r.slots = make([]entry, l.Slots())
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
	// As on a device, every row is stored before any attends.
	for i := range p.Spans {
		r.store(p, &p.Spans[i])
	}
	for i := range p.Spans {
		for group := range r.limits.Groups {
			r.attend(&p.Spans[i], group)
		}
	}
	if r.limits.Stateful {
		r.recur(p)
	}
	picks := make([]device.Pick, len(p.Draws))
	for i := range p.Draws {
		picks[i].Scored = r.answer(p, &p.Draws[i])
	}
	r.land()
	r.inFlight, r.picks = p, picks
}

// at is where a group keeps a position of a span. It fails the test if the page has been given back.
func (r *rig) at(s *device.Span, group, position int) *entry {
	page := s.Pages[group][position/pageSize]
	if page == device.NoPage || r.cache.groups[group].all[page].users < 1 {
		r.t.Fatalf("position %d of %+v is in a page that group %d has taken back", position, *s, group)
	}
	return &r.stored[group][page][position%pageSize]
}

// store writes a span's rows to every group. It goes on from the position before them, which the first group must keep.
func (r *rig) store(p *Plan, s *device.Span) {
	e := beforeAll
	if s.Position > 0 {
		e = *r.at(s, 0, s.Position-1)
	}
	for i, token := range p.Tokens[s.Row:][:s.Count] {
		if token < 0 {
			token = r.picks[^token].Token
		}
		e = e.next(token)
		for group := range r.limits.Groups {
			*r.at(s, group, s.Position+i) = e
		}
	}
}

// attend checks that all that a span's rows see in a group is of their own sequence, and that it holds no earlier page.
func (r *rig) attend(s *device.Span, group int) {
	first, last := 0, s.Position+s.Count-1
	if window := r.limits.Groups[group].Window; window > 0 {
		first = max(s.Position+1-window, 0)
	}
	if slices.ContainsFunc(s.Pages[group][:first/pageSize], func(page int32) bool { return page != device.NoPage }) {
		r.t.Fatalf("%+v keeps a page that the window of group %d has left", *s, group)
	}
	own := *r.at(s, group, last) == *r.at(s, 0, last)
	for position := first; position < last; position++ {
		after := *r.at(s, group, position+1)
		own = own && r.at(s, group, position).next(after.token) == after
	}
	if !own {
		r.t.Fatalf("%+v sees another sequence in group %d", *s, group)
	}
}

// recur checks that each span finds the state of its own sequence, in whatever order a device runs them, and advances it.
func (r *rig) recur(p *Plan) {
	for i := range p.Spans {
		s := &p.Spans[i]
		for j, other := range p.Spans {
			if j != i && (other.State.From == s.State.To || other.State.To == s.State.To) {
				r.t.Fatalf("%+v names the slot that %+v writes", other, *s)
			}
		}
		before := beforeAll
		if s.Position > 0 {
			before = r.slots[s.State.From]
		}
		if first := *r.at(s, 0, s.Position); before.next(first.token) != first {
			r.t.Fatalf("%+v finds the state of another sequence or position", *s)
		}
		r.slots[s.State.To] = *r.at(s, 0, s.Position+s.Count-1)
	}
}

// fits reports whether every group has the pages that each of a sequence's first rows sees.
func (r *rig) fits(rows int) bool {
	for _, g := range r.limits.Groups {
		for position := range rows {
			first := max(position+1-cmp.Or(g.Window, rows), 0)
			if position/pageSize-first/pageSize+1 > g.Pages {
				return false
			}
		}
	}
	return true
}

func (r *rig) check(p *Plan) error {
	adjustments, words := 0, 0
	for i, d := range p.Draws {
		if adjustments, words = adjustments+len(d.Adjustments), words+len(d.Mask); i > 0 && d.Row <= p.Draws[i-1].Row {
			return fmt.Errorf("draw %d is out of order", i)
		}
	}
	if l := r.limits; len(p.Tokens) > l.Rows || len(p.Spans) > l.Sequences || len(p.Draws) > l.Draws || adjustments > device.MaxAdjustments || words > device.MaxMaskWords {
		return fmt.Errorf("a plan has %d rows in %d spans, %d draws, %d adjustments and %d mask words, with %+v", len(p.Tokens), len(p.Spans), len(p.Draws), adjustments, words, l)
	}
	return nil
}

func (r *rig) answer(p *Plan, d *device.Draw) device.Scored {
	span := p.Spans[slices.IndexFunc(p.Spans, func(s device.Span) bool { return d.Row < s.Row+s.Count })]
	if d.Position != span.Position+d.Row-span.Row+1 {
		r.t.Fatalf("%+v does not fit %+v", d, span)
	}
	context := *r.at(&span, 0, d.Position-1)
	if d.Given {
		return toyScore(context, d.Target)
	}
	adjustments := unadjusted()
	for _, e := range d.Adjustments {
		adjustments[e.Token] = e
	}
	if last := context.token; p.Tokens[d.Row] < 0 && d.Penalizes() {
		adjustments[last] = adjustments[last].Again()
	}
	return device.Scored{Token: toyPick(context, d.Seed, adjustments, d.Mask)}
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
	if states := r.cache.states; states != nil {
		states.newPlan()
		if states.available() != len(r.slots) || len(states.asked) > 0 {
			r.t.Fatalf("an idle scheduler has %d of %d slots, and %d prefixes asked for", states.available(), len(r.slots), len(states.asked))
		}
	}
}

func randomTokens(rng *rand.Rand, n int) []int32 {
	tokens := make([]int32, n)
	for i := range tokens {
		tokens[i] = rng.Int32N(vocab)
	}
	return tokens
}
