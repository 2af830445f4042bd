package e2e

import (
	"path/filepath"
	"regexp"
	"testing"

	"lockstep/test/fixture"
)

// Each of these has layers that load in a way of their own.
func TestBenchModelNeedsOnlyAConfig(t *testing.T) {
	for _, name := range []string{"gpt2", "gemma4-moe", "deepseek-v3", "gpt-oss-mxfp4", "qwen3-5-moe"} {
		p := start(t, nil, "bench", "model", fixture.Dir(filepath.Join("families", name)), "--device=cpu", "--nproc-per-node=2", "--load=3:9:4", "--load=1:2:2").expect(0)
		if !regexp.MustCompile(`(?s)out tok/s.*\n +3 +9 +4 .*\n +1 +2 +2 `).Match(p.stdout.Bytes()) {
			t.Errorf("%s: got %s", name, &p.stdout)
		}
	}
}

func TestBenchModelRefuses(t *testing.T) {
	start(t, nil, "bench", "model", "llama-9").expect(2, "llama-3.1-8b")
	start(t, nil, "bench", "model", "llama-3.1-8b", "--load=3:9").expect(2, "3000:128:128")
	start(t, nil, "bench", "model", "mixtral-8x7b", "--device=cpu", "--load=1:40000:1").expect(2, "context of 32768")
}
