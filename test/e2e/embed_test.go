package e2e

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"

	"lockstep/test/fixture"
)

// embedJob asks for each reference text alone, then for all in one list, and then for all as ids in base64.
func embedJob(t *testing.T, model string, ref fixture.Embeddings) *job {
	var lines [][]byte
	var texts []string
	var ids [][]int32
	for i, c := range ref.Cases {
		lines = append(lines, fixture.EmbeddingLine(fmt.Sprint(i), map[string]any{"input": c.Text, "truncate_prompt_tokens": -1}))
		texts, ids = append(texts, c.Text), append(ids, c.IDs)
	}
	return newJob(t, model, append(lines,
		fixture.EmbeddingLine("texts", map[string]any{"input": texts, "truncate_prompt_tokens": ref.MaxTokens}),
		fixture.EmbeddingLine("ids", map[string]any{"input": ids, "encoding_format": "base64"}))...)
}

// matchEmbeddings holds an embedJob's output to the reference, and returns its vectors.
func (j *job) matchEmbeddings(ref fixture.Embeddings, distance float64) (all [][]float32) {
	j.t.Helper()
	var tokens, wantTokens int
	for _, r := range j.results() {
		vectors, n := fixture.ReadVectors(j.t, r.Response.Body)
		all, tokens = append(all, vectors...), tokens+n
	}
	if len(all) != 3*len(ref.Cases) {
		j.t.Fatalf("got %d embeddings, want 3 of each of %d", len(all), len(ref.Cases))
	}
	worst := 0.0
	for i, got := range all {
		c := ref.Cases[i%len(ref.Cases)]
		d := fixture.Distance(got, c.Embedding)
		if worst, wantTokens = max(worst, d), wantTokens+len(c.IDs); d > distance {
			j.t.Errorf("embedding %d, of %.30q, is %.2g from the reference", i, c.Text, d)
		}
	}
	if tokens != wantTokens {
		j.t.Errorf("usage counts %d tokens, want %d", tokens, wantTokens)
	}
	j.t.Logf("furthest from the reference: %.2g", worst)
	return all
}

func sameVectors(t *testing.T, got, want [][]float32) {
	t.Helper()
	if !slices.EqualFunc(got, want, slices.Equal) {
		t.Error("the embeddings depend on the split or on their companions")
	}
}

func TestEmbeddingsMatchSentenceTransformersAtAnySplit(t *testing.T) {
	for _, model := range []string{"embedders/bert-mean", "embedders/qwen3-last"} {
		t.Run(model, func(t *testing.T) {
			ref := fixture.EmbeddingsOf(t, model)
			var first [][]float32
			for i, flags := range [][]string{
				{"--max-num-seqs=1"}, {"--max-num-batched-tokens=40"}, {"--tensor-parallel-size=3"},
			} {
				j := embedJob(t, fixture.Dir(model), ref)
				p := j.start(i+1, append(flags, "--device=cpu", "--dtype=float32")...).expect(0, "pooling, normalised")
				if strings.Contains(p.log(), "restarting") {
					t.Errorf("a replica failed\n%s", p.log())
				}
				all := j.matchEmbeddings(ref, 1e-4)
				if i == 0 {
					first = slices.Repeat(all[:len(ref.Cases)], 3)
				}
				sameVectors(t, all, first)
			}
		})
	}
}

func TestEmbeddingRefusals(t *testing.T) {
	const model = "embedders/bert-plain"
	ref := fixture.EmbeddingsOf(t, model)
	j := newJob(t, fixture.Dir(model),
		fmt.Appendf(nil, `{"input": %q}`, ref.Cases[1].Text), []byte(`{"prompt": "the"}`), fmt.Appendf(nil, `{"input": %q}`, strings.Repeat("the ", 200)))
	found := j.start(1, "--dry-run").expect(3).stdout.Bytes()
	for _, want := range []string{"line 2: unsupported_url", "line 3: context_length_exceeded", fmt.Sprint("prompt tokens: ", len(ref.Cases[1].IDs), ";")} {
		if !bytes.Contains(found, []byte(want)) {
			t.Errorf("the dry run lacks %q\n%s", want, found)
		}
	}
	j.start(1, "--device=cpu").expect(3, "assumed, since the model has no modules.json", "1 of 3 requests succeeded")

	j.model = fixture.Copy(t, "embedders/bert-cls", "1_Pooling/config.json", map[string]any{"pooling_mode": "weightedmean"})
	j.start(1, "--overwrite").expect(2, "weightedmean")
}

func TestAServerEmbedsOnAShardedWorker(t *testing.T) {
	const model = "embedders/qwen3-last"
	c := fixture.EmbeddingsOf(t, model).Cases[1]
	s := startServer(t, "--model", fixture.Dir(model), "--served-model-name=tiny", "--device=cpu", "--dtype=float32", "--tensor-parallel-size=2").ready()
	answer := s.text("POST /v1/embeddings", fmt.Sprintf(`{"model": "tiny", "input": %q, "encoding_format": "base64"}`, c.Text))
	if vectors, tokens := fixture.ReadVectors(t, []byte(answer)); tokens != len(c.IDs) || fixture.Distance(vectors[0], c.Embedding) > 1e-4 {
		t.Errorf("got %s, want %v", answer, c.Embedding)
	}
}
