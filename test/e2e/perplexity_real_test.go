//go:build real

package e2e

import (
	"encoding/json"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"

	"lockstep/test/fixture"
)

func TestRealInt8RaisesPerplexityByUnderOnePercent(t *testing.T) {
	model, path := need(t, "LOCKSTEP_TEST_MODEL"), filepath.Join(t.TempDir(), "passages.json")
	if out, err := exec.Command(need(t, "LOCKSTEP_TEST_PYTHON"), "../../scripts/reference/passages.py", model, path).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	var passages []struct {
		Tokens   []int32
		Logprobs []float64 // of each token but the first, from Transformers in float32
	}
	data, err := os.ReadFile(path)
	fixture.Must(t, err)
	fixture.Must(t, json.Unmarshal(data, &passages))

	var lines [][]byte
	for i, p := range passages {
		lines = append(lines, fixture.Line(strconv.Itoa(i), map[string]any{"prompt": p.Tokens, "echo": true, "logprobs": 0, "max_tokens": 0}))
	}
	j := newJob(t, model, lines...)
	j.start(1, "--quantization=int8").expect(0)
	answers := j.answers()

	var exact, rounded, moved, tokens float64
	for i, p := range passages {
		got := answers[strconv.Itoa(i)].Logprobs
		if len(got) != len(p.Tokens) {
			t.Fatalf("passage %d has %d logprobs for %d tokens", i, len(got), len(p.Tokens))
		}
		for k, want := range p.Logprobs {
			exact -= want
			rounded -= got[k+1]
			moved += math.Abs(got[k+1] - want)
			tokens++
		}
	}
	before, after := math.Exp(exact/tokens), math.Exp(rounded/tokens)
	t.Logf("over %.0f tokens, perplexity goes from %.3f to %.3f, and a logprob moves by %.4f", tokens, before, after, moved/tokens)
	// A fall of that size would be as wrong as a rise.
	if change := after/before - 1; !(math.Abs(change) < 0.01) {
		t.Errorf("perplexity changed by %+.2f%%", 100*change)
	}
}
