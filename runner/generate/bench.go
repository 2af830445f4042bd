package generate

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/model/roofline"
	"lockstep/runner/schedule"
)

// NewBench is New for a Runner that only Time drives. It needs no tokenizer.
func NewBench(m *Model, d device.Device, g collective.Group, l Limits) (*Runner, error) {
	return newRunner(m, d, g, l, func(*Runner) error { return nil })
}

// Timing is how a Runner did on a load.
type Timing struct {
	Seconds float64 `json:"seconds"`
	// Rate is the output tokens a second, and MiddleRate that of the middle half of them, which leaves out the start and the end.
	Rate        float64 `json:"output_tokens_per_second"`
	MiddleRate  float64 `json:"middle_output_tokens_per_second"`
	MostRunning int     `json:"most_running"`
	Preemptions int     `json:"preemptions"`
}

// Time keeps the queue full of a load's requests, whose prompts are random, and picks greedily to their lengths.
// Every rank calls it with the same arguments. Another seed gives prompts that the prefix cache does not have.
func (r *Runner) Time(l roofline.Load, seed uint64) (t Timing, err error) {
	rng := rand.New(rand.NewPCG(seed, 0))
	random := func(tokens []int32, count int) []int32 {
		for range count {
			tokens = append(tokens, rng.Int32N(int32(r.model.config.Vocab)))
		}
		return tokens
	}
	shared, digests := random(nil, l.Shared), make([]uint64, r.Group.Size())
	before, start, total := r.scheduler.Counts, time.Now(), l.Requests*l.Output
	type mark struct {
		at     time.Duration
		tokens int
	}
	var quarter, threeQuarters mark
	for added := 0; added < l.Requests || r.Busy(); {
		stats := r.scheduler.Stats()
		for held := stats.Running + stats.Waiting; added < l.Requests && held < r.Capacity(); added, held = added+1, held+1 {
			r.scheduler.Add(uint64(added), schedule.Request{
				Prompts: []schedule.Prompt{{Tokens: random(slices.Clone(shared), l.Input-l.Shared), MaxTokens: l.Output, Shared: l.Shared}},
				Samples: 1, Sampling: device.Sampling{TopP: 1, Logprobs: device.NoLogprobs},
			})
		}
		digest, err := r.Step(func(uint64, []byte) {})
		if err == nil {
			err = r.Group.Exchange(digest, digests)
		}
		if err != nil {
			return t, err
		}
		if slices.Min(digests) != slices.Max(digests) {
			return t, errors.New("the ranks picked different tokens")
		}
		now := mark{time.Since(start), r.scheduler.OutputTokens - before.OutputTokens}
		if 4*now.tokens <= total {
			quarter = now
		}
		if 4*threeQuarters.tokens < 3*total {
			threeQuarters = now
		}
		t.MostRunning, t.Seconds = max(t.MostRunning, stats.Running), now.at.Seconds()
	}
	if made := r.scheduler.OutputTokens - before.OutputTokens; made != total {
		return t, fmt.Errorf("the requests made %d of their %d tokens; one did not fit in the KV cache, or its logits were not numbers", made, total)
	}
	t.Rate, t.Preemptions = float64(total)/t.Seconds, r.scheduler.Preemptions-before.Preemptions
	t.MiddleRate = float64(threeQuarters.tokens-quarter.tokens) / (threeQuarters.at - quarter.at).Seconds()
	return t, nil
}

// AtOnce is the most of a load's requests that the cache has room for, on average over their lives.
func (r *Runner) AtOnce(l roofline.Load) int {
	most := r.limits.Sequences
	for _, g := range r.limits.Groups {
		each := g.Need(l.Input-l.Shared+l.Output/2, r.limits.PageSize)
		most = min(most, (g.Pages-g.Need(l.Shared, r.limits.PageSize))/max(each, 1))
	}
	return max(most, 1)
}
