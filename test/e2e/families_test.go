package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"lockstep/model/modeltest"
	"lockstep/test/fixture"
)

// withTokenizer copies a family's checkpoint, and lends it a tokenizer.
func withTokenizer(t *testing.T, family string) string {
	dir := fixture.Copy(t, filepath.Join("families", family), "config.json", nil)
	fixture.Must(t, os.Symlink(filepath.Join(fixture.Dir(tiny), "tokenizer.json"), filepath.Join(dir, "tokenizer.json")))
	return dir
}

// Learned positions end with the context. The prompts share a prefix, which the second run takes from its cache.
func TestFamiliesGenerateToTheEndOfTheirContext(t *testing.T) {
	var lines [][]byte
	prompts := map[string]int{}
	for i, length := range []int{70, 3, 90, modeltest.MaxContext - 1} {
		id := fmt.Sprint("r", i)
		prompts[id] = length
		lines = append(lines, fixture.Line(id, map[string]any{
			"prompt": slices.Repeat([]int{5, 9, 33}, length)[:length], "max_tokens": modeltest.MaxContext - length,
			"ignore_eos": true, "logprobs": 1, "return_token_ids": true,
		}))
	}
	for _, family := range []string{"gpt2", "qwen3-moe-fused", "gemma3", "gemma4-small"} {
		dir := withTokenizer(t, family)
		one, three := newJob(t, dir, lines...), newJob(t, dir, lines...)
		one.start(1).expect(0)
		three.start(3, "--max-num-seqs=1", "--max-num-batched-tokens=19").expect(0)
		three.equals(one)
		for id, a := range one.answers() {
			if prompts[id]+len(a.TokenIDs) != modeltest.MaxContext {
				t.Errorf("%s: a prompt of %d tokens got %d more", family, prompts[id], len(a.TokenIDs))
			}
		}
	}
}
