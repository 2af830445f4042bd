//go:build cuda

package e2e

import (
	"testing"

	"lockstep/test/fixture"
)

func TestCUDAEmbedsAsSentenceTransformersDoes(t *testing.T) {
	for _, c := range []struct {
		model    string
		ranks    int
		distance float64
	}{{"embedders/bert-dense", 1, 5e-3}, {"embedders/bert-cls", 3, 5e-3}, {"embedders/qwen3-last", 2, 5e-2}} {
		t.Run(c.model, func(t *testing.T) {
			ref := fixture.EmbeddingsOf(t, c.model)
			j := embedJob(t, fixture.Dir(c.model), ref)
			j.onGPUs(c.ranks).expect(0, "cuda:")
			j.matchEmbeddings(ref, c.distance)
		})
	}
}

func TestCUDAScoresAsTheLibrariesDo(t *testing.T) {
	for _, c := range []struct {
		model     string
		ranks     int
		tolerance float64
	}{{"scorers/bert", 2, 2e-2}, {"scorers/distilbert", 1, 2e-2}, {"scorers/qwen3-reranker", 1, 0.2}} {
		t.Run(c.model, func(t *testing.T) {
			probes := fixture.ScoresOf(t, c.model).Probes()
			j := probeJob(t, fixture.Dir(c.model), probes)
			j.onGPUs(c.ranks).expect(0, "cuda:")
			j.matchProbes(probes, c.tolerance)
		})
	}
}
