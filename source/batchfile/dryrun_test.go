package batchfile

import (
	"fmt"
	"slices"
	"testing"

	"lockstep/internal/permanent"
	"lockstep/runner"
)

// promptLength counts a token for each byte of a prompt.
type promptLength struct{}

func (promptLength) Check(payload []byte) (prompt, maxOutput int, failure *runner.Failure) {
	r := answer(runner.Subtask{Payload: payload}, jobA)
	return len(r.Output) - len(`{"text":"@0"}`), 2, r.Failure
}

func TestDryRun(t *testing.T) {
	const good, bad = 2*checkedLines + 1, mostListed + 5
	lines := []string{requestLine("a", "12345"), requestLine("b", "bad"), "", requestLine("a", "again")}
	lines = slices.Concat(lines, slices.Repeat([]string{`{"prompt":"12"}`}, good-1), slices.Repeat([]string{"{x"}, bad-2))
	found, err := DryRun(t.Context(), Options{Input: piped(t, jsonl(lines))}, promptLength{})
	must(t, err)
	listed := found.Listed
	equal(t, "first", string(found.First), lines[0])
	found.Listed, found.First = nil, nil
	equal(t, "findings", found, Findings{Good: good, Bad: bad, PromptTokens: 5 + 2*(good-1), LongestPrompt: 5, MaxOutputTokens: 2 * good})
	equal(t, "listed", len(listed), mostListed)
	for i, want := range []string{"2 context_length_exceeded", "4 duplicate_custom_id", fmt.Sprint(good+4, " invalid_json")} {
		equal(t, "a bad line", fmt.Sprint(listed[i].Number, " ", listed[i].Failure.Code), want)
	}

	whole := gzipped(jsonl(lines))
	for content, says := range map[string]string{"": "holds no requests", whole[:len(whole)-1]: "truncated", "a,b\n1,2\n": "CSV"} {
		_, err := DryRun(t.Context(), Options{Input: piped(t, content)}, nil)
		wantError(t, err, permanent.ErrUsage, says)
	}
}

func (promptLength) Prompt([]byte) string { return "" }
func (promptLength) Task() runner.Task    { return runner.Task{} }
