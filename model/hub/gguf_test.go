package hub

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"lockstep/internal/permanent"
)

const ggufAdvice = "FP8 or W4A16 release"

func TestGGUFNamesAreRefusedUnasked(t *testing.T) {
	h := newHub(t, tinyModel())
	t.Chdir(t.TempDir())
	must(t, os.WriteFile("tiny.gguf", nil, 0o600))
	for _, name := range []string{"tiny.gguf", "./gone.GGUF", "acme/tiny/q4.gguf", "acme/tiny:Q4_K_M", "acme/tiny:UD-IQ1_S", "acme/tiny:bf16", "acme/tiny-GGUF:latest"} {
		_, err := Resolve(t.Context(), name, Options{})
		wantError(t, err, name, ggufAdvice)
		if !errors.Is(err, permanent.ErrUsage) {
			t.Errorf("%s: %v is not bad usage", name, err)
		}
	}
	_, err := Resolve(t.Context(), "acme/tiny:main", Options{})
	wantError(t, err, "does not exist")
	h.wantRequests("")
}

func TestModelsWithOnlyGGUFAreRefused(t *testing.T) {
	noTokenizer := Options{Check: func(string) error { return errors.New("no tokenizer") }}
	for _, c := range []struct {
		files   files
		options Options
		want    string
	}{
		{files{"q4.gguf": nil}, Options{}, ggufAdvice},
		{files{"Q4/a.gguf": nil, configFile: nil}, Options{}, ggufAdvice},
		{files{"q4.gguf": nil, configFile: nil}, noTokenizer, ggufAdvice},
		{files{"q4.gguf": nil, configFile: nil, weights: nil}, noTokenizer, "no tokenizer"},
	} {
		h := newHub(t, c.files)
		_, err := h.resolve(c.options)
		wantError(t, err, c.want)
		h.wantOnlyHeaders(c.files)
	}

	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "q4.gguf"), nil, 0o600))
	_, err := Resolve(t.Context(), dir, noTokenizer)
	wantError(t, err, ggufAdvice)
}
