package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"testing"

	"github.com/tidwall/gjson"

	"lockstep/test/fixture"
)

func probeJob(t *testing.T, model string, probes []fixture.Probe) *job {
	var lines [][]byte
	for i, p := range probes {
		lines = append(lines, p.Line(fmt.Sprint(i)))
	}
	return newJob(t, model, lines...)
}

// matchProbes holds a probeJob's output to the reference, and returns its bodies.
func (j *job) matchProbes(probes []fixture.Probe, tolerance float64) (bodies [][]byte) {
	j.t.Helper()
	worst, results := 0.0, j.results()
	for i, p := range probes {
		body := results[i].Response.Body
		worst, bodies = max(worst, p.Match(j.t, body, tolerance)), append(bodies, body)
	}
	j.t.Logf("furthest from the reference: %.2g", worst)
	return bodies
}

func TestScoresMatchTheirLibrariesAtAnySplit(t *testing.T) {
	for _, model := range []string{"scorers/bert", "scorers/qwen3-reranker"} {
		t.Run(model, func(t *testing.T) {
			probes := fixture.ScoresOf(t, model).Probes()
			run := func(ranks int, flag string) [][]byte {
				j := probeJob(t, fixture.Dir(model), probes)
				j.start(ranks, flag, "--device=cpu", "--dtype=float32").expect(0, "then a head")
				return j.matchProbes(probes, 1e-4)
			}
			if !slices.EqualFunc(run(1, "--max-num-seqs=1"), run(3, "--tensor-parallel-size=3"), bytes.Equal) {
				t.Error("the scores depend on the split or on their companions")
			}
		})
	}
}

func TestAServerClassifiesAndReranks(t *testing.T) {
	const model = "scorers/bert"
	probes := fixture.ScoresOf(t, model).Probes()
	rerank := probes[len(probes)-1]
	s := startServer(t, "--model", fixture.Dir(model), "--served-model-name=tiny", "--device=cpu", "--dtype=float32", "--tensor-parallel-size=2").ready()
	for _, p := range append(probes, fixture.Probe{URL: "/v2/rerank", Body: rerank.Body, Want: rerank.Want}) {
		p.Body["model"] = "tiny"
		body, err := json.Marshal(p.Body)
		fixture.Must(t, err)
		p.Match(t, []byte(s.text("POST "+p.URL, string(body))), 1e-4)
	}
	if status, answer := s.try("POST /v1/embeddings", `{"model": "tiny", "input": "a"}`); status != 400 {
		t.Errorf("an embedding got %d: %s", status, answer)
	}
	output := s.batchOutput(s.createBatch(newJob(t, "", rerank.Line("a")).in, rerank.URL))
	rerank.Match(t, []byte(gjson.GetBytes(output, "response.body").Raw), 1e-4)
}
