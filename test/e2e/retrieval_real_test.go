//go:build real

package e2e

import (
	"os/exec"
	"path/filepath"
	"testing"

	"lockstep/test/fixture"
)

// recordReferences has a script of scripts/reference record each model, and returns a file for each.
func recordReferences(t *testing.T, script string, models ...string) (paths []string) {
	dir := t.TempDir()
	args := []string{"../../scripts/reference/" + script, "--out", dir}
	for _, model := range models {
		args, paths = append(args, "--model", model), append(paths, filepath.Join(dir, filepath.Base(model)+".json"))
	}
	if out, err := exec.Command(need(t, "LOCKSTEP_TEST_PYTHON"), args...).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return paths
}

func TestRealEmbeddersMatchSentenceTransformers(t *testing.T) {
	models := []string{"sentence-transformers/all-mpnet-base-v2", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "answerdotai/ModernBERT-base"}
	for i, path := range recordReferences(t, "embedders.py", models...) {
		t.Run(filepath.Base(models[i]), func(t *testing.T) {
			ref := fixture.ReadEmbeddings(t, path)
			j := embedJob(t, models[i], ref)
			j.start(1, "--device=cpu", "--dtype=float32").expect(0)
			j.matchEmbeddings(ref, 1e-4)
		})
	}
}

func TestRealClassifiersMatchTheirLibraries(t *testing.T) {
	models := []string{"cross-encoder/ms-marco-MiniLM-L6-v2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"}
	for i, path := range recordReferences(t, "scorers.py", models...) {
		t.Run(filepath.Base(models[i]), func(t *testing.T) {
			probes := fixture.ReadScores(t, path).Probes()
			j := probeJob(t, models[i], probes)
			j.start(1, "--device=cpu", "--dtype=float32").expect(0)
			j.matchProbes(probes, 2e-4)
		})
	}
}
