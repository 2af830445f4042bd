package schedule

import (
	"math"
	"math/rand/v2"
	"testing"

	"lockstep/device"
)

// saturate keeps a queue of requests full, each with its lengths of prompt and answer and its MaxTokens. It returns the
// share of the rows that were computed again, and the average share of the cache that was in use while requests waited.
func saturate(l Limits, requests int, lengths func() (prompt, answer, most int)) (repeated, inUse float64) {
	const stop = 1
	answers := map[uint64]int{}
	s := New(l, func(Event) {})
	var used, passes, rows float64
	var older *Plan
	for key := 0; key < requests || s.Busy(); {
		for ; key < requests && len(s.byKey) < 4*l.Sequences; key++ {
			prompt, answer, most := lengths()
			tokens := make([]int32, prompt)
			tokens[0], answers[uint64(key)] = int32(key), prompt+min(answer, most)
			r := Request{Prompts: []Prompt{{Tokens: tokens, MaxTokens: most}}, Samples: 1}
			if answer < never {
				r.Stops = []int32{stop}
			}
			s.Add(uint64(key), r)
		}
		newer := s.Next()
		rows += float64(len(newer.Tokens))
		if older != nil {
			picks := make([]device.Pick, len(older.Draws))
			for i, q := range older.owners {
				if older.Draws[i].Position >= answers[q.key] {
					picks[i].Token = stop
				}
			}
			s.Commit(older, picks)
		}
		if older = newer; len(s.waiting) > 0 {
			inUse, pages := s.cache.usage()
			used, passes = used+float64(inUse)/float64(pages), passes+1
		}
	}
	return max(1-float64(s.PromptTokens+s.OutputTokens)/rows, 0), used / passes
}

func TestTheCacheStaysFullWithoutPreemption(t *testing.T) {
	const requests = 2000
	var rng *rand.Rand
	logNormal := func(median float64) int { return 1 + int(min(median*math.Exp(0.7*rng.NormFloat64()), 3000)) }
	for name, c := range map[string]struct {
		lengths                func() (prompt, answer, most int)
		mostRepeated, leastUse float64
	}{
		// Requests that might stop start together. If none does, they grow together from half of their pages to all.
		"all cut at one length": {func() (int, int, int) { return 250, 1000, 250 }, 0, 0.7},
		"one fixed length":      {func() (int, int, int) { return 250, never, 250 }, 0, 0.9},
		"long, fixed lengths":   {func() (int, int, int) { return 100, never, 1500 }, 0, 0.9},
		"known lengths":         {func() (int, int, int) { return logNormal(200), 10000, logNormal(200) }, 0, 0.9},
		"no max_tokens":         {func() (int, int, int) { return logNormal(200), logNormal(200), 100_000 }, 0.005, 0.8},
		"long answers":          {func() (int, int, int) { return logNormal(50), logNormal(900), 100_000 }, 0.04, 0.8},
	} {
		rng = rand.New(rand.NewPCG(1, 2))
		l := Limits{Sequences: 256, Rows: 2048, Draws: 256, PageSize: 16, Groups: fullCache(3000)}
		greedy, _ := saturate(l, requests, c.lengths)
		l.AvoidPreemption = true
		repeated, use := saturate(l, requests, c.lengths)
		t.Logf("%s: %.1f%% of the rows are computed again, against %.1f%%; %.0f%% of the cache is in use", name, 100*repeated, 100*greedy, 100*use)
		if repeated > c.mostRepeated || use < c.leastUse || greedy <= c.mostRepeated {
			t.Errorf("%s: want at most %.1f%%, and %.0f%% in use", name, 100*c.mostRepeated, 100*c.leastUse)
		}
	}
}
