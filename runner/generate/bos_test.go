package generate_test

import (
	"os"
	"path/filepath"
	"testing"

	"lockstep/runner/generate"
	"lockstep/test/fixture"
)

// Some of Gemma 4's tokenizers add no BOS, though the model answers badly without one.
func TestGemmaGetsABOSThatItsTokenizerLeavesOut(t *testing.T) {
	const text = "<|begin_of_text|>"
	bare := fixture.Copy(t, sampled, "tokenizer.json", map[string]any{"post_processor": nil})
	fixture.Must(t, os.WriteFile(filepath.Join(bare, "tokenizer_config.json"), []byte(`{"bos_token": "`+text+`"}`), 0o600))
	for _, c := range []struct {
		family string
		body   map[string]any
		want   int
	}{
		{"qwen3", map[string]any{"prompt": "!"}, 1},
		{"gemma4-unified", map[string]any{"prompt": "!"}, 2},
		{"gemma4-unified", map[string]any{"prompt": text + "!"}, 2},
		{"gemma4-unified", map[string]any{"prompt": "!", "add_special_tokens": false}, 1},
		{"gemma4-unified", map[string]any{"prompt": []int{5}}, 1},
	} {
		var o generate.Options
		o.Tokenizer = bare
		checker, err := generate.NewChecker(fixture.Dir(filepath.Join("families", c.family)), o)
		fixture.Must(t, err)
		if got, _, failure := checker.Check(fixture.Line("", c.body)); got != c.want || failure != nil {
			t.Errorf("%s, %v: got %d tokens (%v), want %d", c.family, c.body, got, failure, c.want)
		}
	}
}
