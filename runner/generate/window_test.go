package generate_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"lockstep/device"
	"lockstep/device/cpu"
	"lockstep/runner/generate"
	"lockstep/test/fixture"
)

// gemmaWith copies a Gemma 3 of one full layer and three with a window, and lends it a tokenizer.
func gemmaWith(t *testing.T, window, context int) string {
	dir := fixture.Copy(t, "families/gemma3-text", "config.json", map[string]any{"sliding_window": window, "max_position_embeddings": context})
	fixture.Must(t, os.Symlink(filepath.Join(fixture.Dir(tiny), "tokenizer.json"), filepath.Join(dir, "tokenizer.json")))
	return dir
}

// positionCounter lets KVBytes count the positions that all layers store together.
type positionCounter struct{ device.Device }

func (d positionCounter) PageBytes(spec device.CacheSpec) int { return spec.Layers * d.PageSize() }

func countPositions(d device.Device) device.Device { return positionCounter{d} }

func randomPrompt(seed uint64, length int) []int32 {
	rng := rand.New(rand.NewPCG(seed, 0))
	prompt := make([]int32, length)
	for i := range prompt {
		prompt[i] = rng.Int32N(60)
	}
	return prompt
}

func TestALongSequenceRunsInLittleMoreThanItsWindowsNeed(t *testing.T) {
	const window, context, picks = 256, 4096, 300
	const need = context + 3*window
	requests := bodies{"long": {"prompt": randomPrompt(0, context-picks), "max_tokens": picks, "ignore_eos": true, "logprobs": 1}}
	ample := job{dir: gemmaWith(t, window, context), cpu: cpu.Options{Float32: true}}
	tight := ample
	tight.wrap = countPositions
	tight.limits = generate.Limits{KVBytes: need * 12 / 10, MaxBatchedTokens: 64}
	want, got := ample.run(t, requests)["long"], tight.run(t, requests)["long"]
	if stats := tight.runners[0].Stats(); stats.OutputTokens != picks || stats.Preemptions > 0 || got.Choices != want.Choices {
		t.Fatalf("got %+v and %v, with %s\nwant %s", stats, tight.results["long"].Failure, got.Choices, want.Choices)
	}
}

func TestWindowsGiveTheSameAnswerAtAnySplit(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	const window, context = 37, 320
	dir, stem := gemmaWith(t, window, context), randomPrompt(0, 150)
	requests := bodies{}
	for i := range 8 {
		prompt := slices.Concat(stem[:150-i%2*40], randomPrompt(uint64(i+1), 1+9*i))
		requests[fmt.Sprint(i)] = map[string]any{"prompt": prompt, "max_tokens": 90, "n": 2, "ignore_eos": true, "logprobs": 1}
	}
	// Each request alone in a job shares nothing with another.
	want := map[string]fixture.Answer{}
	for id, body := range requests {
		alone := job{dir: dir}
		want[id] = alone.run(t, bodies{id: body})[id]
	}
	for variant, j := range map[string]*job{
		"together":           {},
		"3 ranks, 7 tokens":  {ranks: 3, limits: generate.Limits{MaxBatchedTokens: 7}},
		"2 ranks, preempted": {ranks: 2, wrap: countPositions, limits: generate.Limits{KVBytes: 4 * context}},
	} {
		t.Run(variant, func(t *testing.T) {
			j.dir = dir
			got := j.run(t, requests)
			for id := range requests {
				if j.results[id].Failure != nil || got[id].Choices != want[id].Choices {
					t.Fatalf("%s: got %s (%v)\nwant %s", id, got[id].Choices, j.results[id].Failure, want[id].Choices)
				}
			}
			if stats := j.runners[0].Stats(); stats.CachedTokens == 0 || j.wrap != nil && stats.Preemptions == 0 {
				t.Fatalf("the case missed a path: %+v", stats)
			}
		})
	}
}
