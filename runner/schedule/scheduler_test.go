package schedule

import (
	"math/rand/v2"
	"slices"
	"testing"

	"lockstep/device"
)

func plain(priority int, prompt []int32, maxTokens int) Request {
	return Request{Priority: priority, Samples: 1, Prompts: []Prompt{{Tokens: prompt, MaxTokens: maxTokens}}}
}

func randomRequest(rng *rand.Rand, stem []int32) Request {
	sometimes := func() bool { return rng.IntN(4) == 0 }
	r := Request{Priority: rng.IntN(3), Samples: 1, Stops: randomTokens(rng, rng.IntN(2)), Score: sometimes()}
	for len(r.Prompts) == 0 || sometimes() {
		r.Prompts = append(r.Prompts, Prompt{
			Tokens: slices.Concat(stem[:rng.IntN(len(stem))], randomTokens(rng, 1+rng.IntN(3))), MaxTokens: max(rng.IntN(28)-3, 0), Seed: rng.Uint64(),
		})
	}
	if sometimes() {
		r.Samples = 3
	}
	if sometimes() {
		r.Sampling.Repetition = 2
	}
	if sometimes() {
		r.Bias = []device.LogitAdjustment{{Token: rng.Int32N(vocab), Count: device.Unseen, Bias: 3}}
	}
	if sometimes() {
		r.Early, r.MinTokens = randomTokens(rng, 3), 1+rng.IntN(9)
	}
	if sometimes() {
		r.NewGuide = func() Guide { return new(toyGuide) }
	}
	return r
}

func TestSchedulingNeverChangesAnAnswer(t *testing.T) {
	window := func(rng *rand.Rand, least int) CacheGroup {
		return CacheGroup{Window: least + rng.IntN(14), Pages: 1 + rng.IntN(20)}
	}
	for name, groups := range map[string]func(*rand.Rand) []CacheGroup{
		"full":   func(rng *rand.Rand) []CacheGroup { return fullCache(1 + rng.IntN(30)) },
		"window": func(rng *rand.Rand) []CacheGroup { return []CacheGroup{window(rng, 2)} },
		"full and window": func(rng *rand.Rand) []CacheGroup {
			return append(fullCache(1+rng.IntN(40)), window(rng, 1))
		},
		"two windows": func(rng *rand.Rand) []CacheGroup { return []CacheGroup{window(rng, 2), window(rng, 1)} },
	} {
		t.Run(name, func(t *testing.T) { checkRandomJobs(t, groups, false) })
		t.Run(name+" with state", func(t *testing.T) { checkRandomJobs(t, groups, true) })
	}
}

// checkRandomJobs holds what random requests get, under random limits, to what they would get with no scheduler.
func checkRandomJobs(t *testing.T, groups func(*rand.Rand) []CacheGroup, stateful bool) {
	seeds := uint64(400)
	if testing.Short() {
		seeds = 100
	}
	var total Counts
	for seed := range seeds {
		rng := rand.New(rand.NewPCG(seed, 0))
		r := newRig(t, Limits{
			Sequences: 1 + rng.IntN(8), Rows: 1 + rng.IntN(30), Draws: 1 + rng.IntN(15),
			Groups: groups(rng), Reserve: rng.IntN(30), AvoidPreemption: seed%4 > 1,
			Stateful: stateful, Snapshots: int(seed % 5),
		})
		stem := randomTokens(rng, 20)
		requests, aborted, dropped := map[uint64]Request{}, map[uint64]bool{}, map[choiceID]bool{}
		for key := range uint64(25) {
			requests[key] = randomRequest(rng, stem)
			requests[key].Prompts[0].Shared = int(key % 3 * 5)
			r.Add(key, requests[key])
			for range rng.IntN(8) {
				if r.tick(); rng.IntN(4) == 0 {
					r.land()
				}
			}
			if victim := rng.Uint64N(6 * (key + 1)); victim <= key && rng.IntN(2) == 0 {
				r.Abort(victim)
				aborted[victim] = true
			} else if victim <= key {
				r.Drop(victim, 0)
				dropped[choiceID{victim, 0}] = true
			}
		}
		r.drain()
		for key, request := range requests {
			for choice := range len(request.Prompts) * request.Samples {
				id := choiceID{key, choice}
				got, cut := r.told[id], aborted[key] || dropped[id]
				want, length := unscheduled(request, choice)
				fits := r.fits(length)
				if cut || !fits {
					want = want[:min(len(got), len(want))]
				}
				if !slices.Equal(got, want) || !cut && (r.ends[id] == NotEnded || fits == (r.ends[id] == NoRoom)) {
					t.Fatalf("seed %d, sequence %v: got %v and end %d, want %v (fits: %v)", seed, id, got, r.ends[id], want, fits)
				}
			}
		}
		total.Preemptions += r.Preemptions
		total.CachedTokens += r.CachedTokens
	}
	if total.Preemptions == 0 || total.CachedTokens == 0 {
		t.Fatalf("the cases missed a path: %+v", total)
	}
}

func TestSharedPrefixIsComputedOnce(t *testing.T) {
	const stemLength, requests, samples = 10 * pageSize, 6, 3
	stem := randomTokens(rand.New(rand.NewPCG(1, 1)), stemLength)
	for _, rows := range []int{7, 1000} {
		r := newRig(t, Limits{Sequences: 3, Rows: rows, Groups: fullCache(100), Reserve: 100})
		for key := range uint64(requests) {
			request := plain(0, append(slices.Clone(stem), int32(key)), 1)
			request.Samples = samples
			r.Add(key, request)
		}
		r.drain()
		want := Counts{PromptTokens: requests * (stemLength + 1), CachedTokens: (requests - 1) * stemLength, OutputTokens: requests * samples}
		if r.rows != stemLength+requests*samples || r.Counts != want || r.cached != want.CachedTokens {
			t.Errorf("computed %d rows with %+v, and told of %d cached; want %d with %+v", r.rows, r.Counts, r.cached, stemLength+requests*samples, want)
		}
	}
}

func TestPriorityThenArrival(t *testing.T) {
	r := newRig(t, Limits{Sequences: 1, Rows: 8, Groups: fullCache(8)})
	for key, priority := range []int{0, 2, 1, 2} {
		r.Add(uint64(key), plain(priority, []int32{1}, 2))
	}
	if r.drain(); !slices.Equal(r.order, []uint64{1, 3, 2, 0}) {
		t.Fatalf("ended in the order %v", r.order)
	}
}

func TestUrgentWorkRunsInTheNextPass(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 3))
	for scarce, c := range map[string]struct {
		Limits
		prompt int
	}{
		"places": {Limits{Sequences: 3, Rows: 100, Groups: fullCache(1000)}, 5},
		"pages":  {Limits{Sequences: 50, Rows: 100, Groups: fullCache(20)}, 20},
		"rows":   {Limits{Sequences: 50, Rows: 16, Groups: fullCache(1000)}, 300},
	} {
		r := newRig(t, c.Limits)
		for key := range uint64(8) {
			r.Add(key+1, plain(0, randomTokens(rng, c.prompt), 40))
		}
		for range 4 {
			r.tick()
		}
		before := r.Stats()
		if before.Running == 0 || before.Waiting == 0 || before.Running+before.Waiting != 8 || before.PagesInUse == 0 || before.Pages != c.Groups[0].Pages {
			t.Fatalf("%s: the scheduler is not saturated: %+v", scarce, before)
		}
		const picks = 10
		r.Add(0, plain(1, randomTokens(rng, 12), picks))
		for range picks + 1 { // the last commits the last pick
			r.tick()
		}
		if r.ends[choiceID{}] != Length {
			t.Errorf("%s: the urgent request has only %v", scarce, r.told[choiceID{}])
		}
		r.drain()
	}
}

// wideGuide has a mask that leaves room for only one other.
type wideGuide struct{ mask []uint64 }

func (g wideGuide) Mask() []uint64 { return g.mask }

func (wideGuide) Advance(int32) bool { return false }

func TestDrawsWaitForRoomForTheirMasks(t *testing.T) {
	guide := wideGuide{make([]uint64, device.MaxMaskWords/2)}
	guide.mask[0] = 1 << 7
	r := newRig(t, Limits{Sequences: 8, Rows: 64, Groups: fullCache(64)})
	request := plain(0, []int32{1, 2, 3}, 4)
	request.Samples, request.NewGuide = 7, func() Guide { return guide }
	r.Add(0, request)
	r.drain()
	for choice := range request.Samples {
		if got := r.told[choiceID{0, choice}]; !slices.Equal(got, slices.Repeat([]device.Scored{{Token: 7}}, 4)) {
			t.Errorf("choice %d got %v", choice, got)
		}
	}
}

func TestOnlyGuidedSequencesWaitForTheirPicks(t *testing.T) {
	r := newRig(t, Limits{Sequences: 8, Rows: 64, Groups: fullCache(64)})
	guided := plain(0, []int32{1}, 100)
	guided.NewGuide = func() Guide { return wideGuide{[]uint64{2}} }
	penalized := plain(0, []int32{1}, 100)
	penalized.Sampling.Presence = 1
	r.Add(0, guided)
	r.Add(1, penalized)
	for range 11 {
		r.tick()
	}
	if slow, fast := len(r.told[choiceID{0, 0}]), len(r.told[choiceID{1, 0}]); slow != 5 || fast != 10 || r.Held() != 0.5 {
		t.Fatalf("got %d guided and %d free picks, with %v held", slow, fast, r.Held())
	}
}

func TestFinishedPromptsDoNotFillTheMemory(t *testing.T) {
	rng := rand.New(rand.NewPCG(2, 2))
	r := newRig(t, Limits{Sequences: 2, Rows: 512, Groups: fullCache(20_000), Reserve: 500})
	for key := range uint64(400) {
		r.Add(key, plain(0, randomTokens(rng, 100), 1))
	}
	if r.drain(); len(r.cache.groups[0].all)*pageSize > 500*pageSize+300 {
		t.Fatalf("%d positions were touched", len(r.cache.groups[0].all)*pageSize)
	}
}

func TestEqualPagesAfterDifferentPrefixesAreNotShared(t *testing.T) {
	page := func(token int32) []int32 { return slices.Repeat([]int32{token}, pageSize) }
	// The last prompt's first page is in the cache, and so is its second, but only after another first page.
	prompts := [][]int32{
		slices.Concat(page(1), page(2), page(5)),
		slices.Concat(page(3), page(4), page(6)),
		slices.Concat(page(1), page(4), page(7)),
	}
	r := newRig(t, Limits{Sequences: 1, Rows: 100, Groups: fullCache(100), Reserve: 100})
	for key, prompt := range prompts {
		r.Add(uint64(key), plain(0, prompt, 1))
		r.drain()
	}
	if r.cached != pageSize {
		t.Errorf("%d tokens came from the cache, want only the last prompt's first %d", r.cached, pageSize)
	}
}

func TestSharedWindowPagesDoNotCountAsRoomToGrow(t *testing.T) {
	// The sequences start on the same pages, and each ends with a window of its own.
	const window = 4 * pageSize
	r := newRig(t, Limits{Sequences: 8, Rows: 64, Groups: []CacheGroup{{Window: window, Pages: 22}}, AvoidPreemption: true})
	for key := range 8 {
		r.Add(uint64(key), plain(0, append(make([]int32, window), int32(key)), 2*window))
	}
	r.drain()
	if r.Preemptions > 0 || r.CachedTokens == 0 {
		t.Fatalf("got %+v, want shared pages and no preemption", r.Counts)
	}
}
