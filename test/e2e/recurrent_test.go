package e2e

import (
	"fmt"
	"slices"
	"syscall"
	"testing"

	"github.com/tidwall/gjson"

	"lockstep/test/fixture"
)

// sharedPrefixTokens is the whole pages of what recurrentLines have in common, on any device.
const sharedPrefixTokens = 64

// recurrentLines are requests with one prefix, for a model with recurrent state.
func recurrentLines(n int, temperature float64) (lines [][]byte) {
	prefix := slices.Repeat([]int{5, 9, 33, 17, 2}, 14)
	for i := range n {
		lines = append(lines, fixture.Line(fmt.Sprint("r", i), map[string]any{
			"prompt": slices.Concat(prefix, []int{i % 60, i / 60 % 60}), "n": 2, "max_tokens": 6,
			"temperature": temperature, "ignore_eos": true, "logprobs": 1, "return_token_ids": true,
		}))
	}
	return lines
}

// Qwen4 has Qwen3.5's state, and more.
func TestRecurrentStateKeepsItsBitsThroughAKill(t *testing.T) {
	lines := recurrentLines(20_000, 1)
	j := openEnded{newJob(t, withTokenizer(t, "qwen4-moe"), lines...), lines}
	p := j.start(3, "--max-num-seqs=3", "--max-restarts=0")
	p.expectBlame(1, j.disturb(p, 1, syscall.SIGKILL))
	unbroken := j.shorten()
	j.start(4).expect(0, " kept", "state_slots=")
	j.equals(unbroken)
}

func TestARecurrentModelSharesAPrefixInRunAndServe(t *testing.T) {
	const requests = 12
	// The second request may come after the first has run, and a completion does not say where its shared part ends.
	const least = (requests - 2) * sharedPrefixTokens
	run := newJob(t, withTokenizer(t, "qwen3-5"), recurrentLines(requests, 1)...)
	run.start(2).expect(0)
	s := startServer(t, "--model", run.model)
	served := s.batchOutput(s.createBatch(run.in, "/v1/completions"))
	sameChoices(t, served, run)
	for name, results := range map[string][]result{"run": run.results(), "serve": readResults(t, served)} {
		cached := 0
		for _, r := range results {
			cached += int(gjson.GetBytes(r.Response.Body, "usage.prompt_tokens_details.cached_tokens").Int())
		}
		if cached < least {
			t.Errorf("%s found %d tokens in the prefix cache, want at least %d", name, cached, least)
		}
	}
}
