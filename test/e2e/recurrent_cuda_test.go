//go:build cuda

package e2e

import (
	"math"
	"slices"
	"testing"
)

// Sequences fork from a snapshot, and change slots between the replays of one recorded pass.
func TestCUDARecurrentStateMatchesTheCPU(t *testing.T) {
	dir, lines := withTokenizer(t, "qwen4-moe"), recurrentLines(3, 0)
	cpu, gpu := newJob(t, dir, lines...), newJob(t, dir, lines...)
	cpu.start(1, "--device=cpu", "--dtype=float32").expect(0)
	if p := gpu.onGPUs(1, "--dtype=float32", "--max-num-seqs=3", "--log-level=debug").expect(0); p.logged(t, "cached_tokens") < sharedPrefixTokens {
		t.Errorf("the prompts did not share their prefix\n%s", p.log())
	}
	answers := gpu.answers()
	near := func(a, b float64) bool { return math.Abs(a-b) <= 1e-4 }
	for id, want := range cpu.answers() {
		if got := answers[id]; !slices.Equal(got.TokenIDs, want.TokenIDs) || !slices.EqualFunc(got.Logprobs, want.Logprobs, near) {
			t.Errorf("%s: got %s\nwant %s", id, got.Choices, want.Choices)
		}
	}
}
