package schedule

import (
	"math/rand/v2"
	"slices"
	"testing"

	"lockstep/device"
)

func scoresOf(prompt []int32, endings ...[]int32) (scores []device.Scored) {
	for _, ending := range endings {
		for i, token := range ending {
			scores = append(scores, toyScore(entryOf(slices.Concat(prompt, ending[:i])), token))
		}
	}
	return scores
}

// Requests that generate, from prompts that go on as the endings do, would be spoilt by a rewrite of a shared page.
func TestEndingsGetTheirScoresAndSpoilNoOther(t *testing.T) {
	preemptions := 0
	for seed := range uint64(400) {
		rng := rand.New(rand.NewPCG(seed, 1))
		groups, stateful := fullCache(12+rng.IntN(12)), seed%4 == 1
		if seed%4 == 2 {
			groups = append(groups, CacheGroup{Window: 1 + rng.IntN(14), Pages: 20})
		}
		r := newRig(t, Limits{
			Sequences: 1 + rng.IntN(8), Rows: 1 + rng.IntN(30), Draws: 1 + rng.IntN(15), Groups: groups, Reserve: rng.IntN(30),
			AvoidPreemption: seed%8 > 5, Stateful: stateful, Snapshots: int(seed % 3),
		})
		stem, requests := randomTokens(rng, 24), make([]Request, 20)
		for key := range requests {
			end := 1 + rng.IntN(14)
			requests[key] = plain(rng.IntN(2), stem[:end+rng.IntN(8)], 1+rng.IntN(9))
			if key%2 == 0 {
				requests[key] = plain(rng.IntN(2), stem[:end], 0)
				requests[key].Endings = [][]int32{stem[end:][:1+rng.IntN(9)], randomTokens(rng, 1+rng.IntN(9)), randomTokens(rng, 1)}
			}
			r.Add(uint64(key), requests[key])
			for range rng.IntN(4) {
				r.tick()
			}
		}
		r.drain()
		for key, request := range requests {
			want, _ := unscheduled(request, 0)
			if request.Endings != nil {
				want = scoresOf(request.Prompts[0].Tokens, request.Endings...)
			}
			got := slices.Concat(r.told[choiceID{uint64(key), 0}], r.told[choiceID{uint64(key), 1}], r.told[choiceID{uint64(key), 2}])
			if !slices.Equal(got, want) {
				t.Fatalf("seed %d, request %d: got %v, want %v", seed, key, got, want)
			}
		}
		preemptions += r.Preemptions
	}
	if preemptions == 0 {
		t.Fatal("no case was preempted")
	}
}

func TestEndingsShareOnePrompt(t *testing.T) {
	r := newRig(t, Limits{Sequences: 4, Rows: 100, Groups: fullCache(100)})
	request := plain(0, make([]int32, 3*pageSize-1), 0)
	request.Endings = [][]int32{{1, 2}, {3}, {4, 5, 6}}
	r.Add(0, request)
	if r.drain(); r.rows != 3*pageSize-2+6 || r.PromptTokens != 3*pageSize-1 {
		t.Errorf("computed %d rows, and counted %d prompt tokens", r.rows, r.PromptTokens)
	}
}
