package workload

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"lockstep/source/batchfile"
	"lockstep/test/fixture"
)

// withTokenizer copies a test model, and gives it llama-f32's tokenizer.json if it has none.
func withTokenizer(t *testing.T, model string) string {
	dir := t.TempDir()
	fixture.Must(t, os.CopyFS(dir, os.DirFS(fixture.Dir(model))))
	if _, err := os.Stat(filepath.Join(dir, "tokenizer.json")); err != nil {
		fixture.Must(t, os.Symlink(filepath.Join(fixture.Dir("llama-f32"), "tokenizer.json"), filepath.Join(dir, "tokenizer.json")))
	}
	return dir
}

// settingsOf lists all that would be in the job_hash of a job on the model in dir.
func settingsOf(t *testing.T, m Models, dir string) []batchfile.Setting {
	t.Helper()
	w, err := m.Open(Folder{Dir: dir, Ranks: 1})
	fixture.Must(t, err)
	defer w.Close()
	d, err := w.Describe(t.Context())
	fixture.Must(t, err)
	return slices.Concat(d.Digests, d.Settings)
}

// testdata/job_hashes.txt has a line for each test model, with the job_hash that the first release to run it wrote.
// Stored jobs hold such hashes, so a line is never edited: mend the code instead.
func TestEveryModelKeepsItsJobHash(t *testing.T) {
	text, err := os.ReadFile("testdata/job_hashes.txt")
	fixture.Must(t, err)
	pinned := map[string]string{}
	for line := range strings.Lines(string(text)) {
		model, hash, _ := strings.Cut(strings.TrimSpace(line), " ")
		pinned[model] = hash
	}
	var models []string
	for _, pattern := range []string{"*/config.json", "families/*/config.json", "embedders/*/config.json", "scorers/*/config.json"} {
		configs, err := filepath.Glob(fixture.Dir(pattern))
		fixture.Must(t, err)
		for _, config := range configs {
			models = append(models, strings.TrimPrefix(filepath.Dir(config), fixture.Dir("")+"/"))
		}
	}
	if len(models) != len(pinned) {
		t.Errorf("%d models have %d pinned hashes", len(models), len(pinned))
	}
	engine := Models{Arithmetic: []batchfile.Setting{{Name: "dtype", Value: "auto"}}}
	for _, model := range models {
		var pairs []string
		for _, s := range settingsOf(t, engine, withTokenizer(t, model)) {
			pairs = append(pairs, s.Name+"="+s.Value)
		}
		slices.Sort(pairs)
		if got := strings.Join(pairs, ","); got != pinned[model] {
			t.Errorf("%s:\n got %s\nwant %s", model, got, pinned[model])
		}
	}
}
