//go:build real

package tokenizer

import (
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
)

func TestRealModelsMatchPython(t *testing.T) {
	models := []string{
		requireEnv(t, "LOCKSTEP_TEST_MODEL"), "openai-community/gpt2", "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-cased",
		"sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
	}
	out := t.TempDir()
	runScript(t, append([]string{"models", "--count", "10000", out}, models...)...)
	for i, model := range models {
		t.Run(filepath.Base(model), func(t *testing.T) {
			dir := filepath.Join(out, strconv.Itoa(i))
			if n := checkAnswers(t, load(t, dir), filepath.Join(dir, "cases.json")); n != 10000 {
				t.Errorf("compared %d texts", n)
			}
		})
	}
}

func TestRealStylesMatchPython(t *testing.T) {
	out := t.TempDir()
	runScript(t, "styles", out, "--count", "5000")
	for _, style := range styles {
		t.Run(style, func(t *testing.T) {
			checkAnswers(t, load(t, filepath.Join(out, style)), filepath.Join(out, style, "cases.json"))
		})
	}
}

// A failure here after upgrading tokenizers calls for scripts/reference/tokenizer_unicode.py.
func TestRealUnicodeMatchesPython(t *testing.T) {
	out := filepath.Join(t.TempDir(), "cases.json")
	runScript(t, "unicode", out)
	checkStages(t, out)
}

func BenchmarkRealLoad(b *testing.B) {
	model := requireEnv(b, "LOCKSTEP_TEST_MODEL")
	for b.Loop() {
		load(b, model)
	}
}

func BenchmarkRealEncode(b *testing.B) {
	tok := load(b, requireEnv(b, "LOCKSTEP_TEST_MODEL"))
	for name, unit := range map[string]string{"code": string(readFile(b, "tokenizer.go")), "spaces": " ", "word": "the"} {
		text := strings.Repeat(unit, 1<<20/len(unit))
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(text)))
			for b.Loop() {
				encode(b, tok, text, true)
			}
		})
	}
}

func requireEnv(t testing.TB, name string) string {
	t.Helper()
	value := os.Getenv(name)
	if value == "" {
		t.Fatalf("%s is not set; the real tests need LOCKSTEP_TEST_MODEL (a model folder) and LOCKSTEP_TEST_PYTHON (a Python with transformers)", name)
	}
	return value
}

func runScript(t *testing.T, args ...string) {
	t.Helper()
	args = append([]string{"-B", "../../scripts/reference/tokenizer_cases.py"}, args...)
	if out, err := exec.CommandContext(t.Context(), requireEnv(t, "LOCKSTEP_TEST_PYTHON"), args...).CombinedOutput(); err != nil {
		t.Fatalf("%v: %v\n%s", args, err, out)
	}
}
