//go:build real

package e2e

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"lockstep/test/fixture"
)

func TestRealOpenAIClient(t *testing.T) {
	useOpenAIClient(t, need(t, "LOCKSTEP_TEST_MODEL"))
}

// The example of docs/serving.md: the local worker generates, and the server has an empty one load the embedder.
func TestRealGenerateThenEmbed(t *testing.T) {
	const generator, embedder = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
	s := startServer(t, "--model", need(t, "LOCKSTEP_TEST_MODEL"), "--served-model-name", generator, "--model", embedder,
		"--pipeline", "../../examples/pipelines/generate-then-embed.yaml", "--lease-timeout=1h")
	s.worker()
	id := strings.TrimSpace(s.output(0, "task", "submit", "--pipeline=generate-then-embed", `{"prompt": "What is the capital of France?"}`))
	embedding := gjson.Get(s.output(0, "task", "result", "--wait", id), "data.0.embedding")
	answer := gjson.Get(s.output(0, "task", "result", "--stage=generate", id), "choices.0.message.content")
	if !strings.Contains(answer.Str, "Paris") {
		t.Errorf("the answer is %q", answer.Str)
	}
	direct := s.call("POST /v1/embeddings", fmt.Sprintf(`{"model":%q,"input":%s}`, embedder, answer.Raw)).Get("data.0.embedding")
	var vector []float32
	fixture.Must(t, json.Unmarshal([]byte(embedding.Raw), &vector))
	if len(vector) != 384 || embedding.Raw != direct.Raw {
		t.Errorf("the task's embedding is not that of its answer:\n%s\n%s", embedding.Raw, direct.Raw)
	}
}
