//go:build real

package e2e

import (
	"testing"

	"lockstep/test/fixture"
)

// The first run downloads into an empty cache, and the others need no network.
func TestRealMiniLM(t *testing.T) {
	const model = "sentence-transformers/all-MiniLM-L6-v2"
	ref := fixture.ReadEmbeddings(t, recordReferences(t, "embedders.py", model)[0])
	env := []string{"HF_HUB_CACHE=" + t.TempDir()}
	run := func(distance float64, flags ...string) [][]float32 {
		j := embedJob(t, model, ref)
		start(t, env, append([]string{"run", "--device=cpu"}, j.flags(flags...)...)...).expect(0, "mean pooling, normalised", "max_tokens=256")
		env = append(env, "HF_HUB_OFFLINE=1")
		return j.matchEmbeddings(ref, distance)
	}
	const near = 0.01 // a cosine above 0.9999
	sameVectors(t, run(near, "--tensor-parallel-size=3"), run(near))
	run(1e-4, "--dtype=float32")
}
