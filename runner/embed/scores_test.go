package embed_test

import (
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"lockstep/internal/permanent"
	"lockstep/runner"
	"lockstep/runner/embed"
	"lockstep/test/fixture"
	"lockstep/text/openai"
)

const reranker, dense = "scorers/qwen3-reranker", "embedders/bert-dense"

func (r *rig) probe(p fixture.Probe) []byte {
	r.t.Helper()
	work, c, failure := r.Open(runner.Subtask{Payload: p.Line("a")})
	if failure != nil {
		r.t.Fatalf("%s: %v", p.URL, failure)
	}
	r.collectors[0] = c
	for fixture.Must(r.t, r.Admit(0, work)); r.Busy(); {
		r.step()
	}
	out, failure := c.Result()
	if failure != nil {
		r.t.Fatalf("%s: %v", p.URL, failure)
	}
	return out
}

func newChecker(t *testing.T, dir string) *embed.Checker {
	t.Helper()
	c, err := embed.NewChecker(dir, embed.Options{})
	fixture.Must(t, err)
	return c
}

func TestEveryHeadMatchesItsLibrary(t *testing.T) {
	for _, model := range fixture.Scorers {
		t.Run(model, func(t *testing.T) {
			r := newRig(t, fixture.Dir(model), embed.Options{})
			for _, p := range fixture.ScoresOf(t, model).Probes() {
				if failure := openai.Check(p.Line("a")); failure != nil {
					t.Error(failure)
				}
				p.Match(t, r.probe(p), 1e-4)
			}
		})
	}
}

func TestANamedPromptReplacesTheDefault(t *testing.T) {
	ref := fixture.EmbeddingsOf(t, dense)
	got, _ := newRig(t, fixture.Dir(dense), embed.Options{}).embed(body{"input": ref.Cases[1].Text, "prompt_name": "query"})
	if d := fixture.Distance(got[0], ref.Named["query"]); d > 1e-4 {
		t.Errorf("%.2g from the reference", d)
	}
	c := newChecker(t, fixture.Dir("embedders/qwen3-last"))
	if got := c.Prompt(fixture.EmbeddingLine("a", body{"input": "Tern", "prompt_name": "document"})); got != "Tern[SEP]" {
		t.Errorf("got %q", got)
	}
}

func TestTheTaskFollowsTheHead(t *testing.T) {
	for model, want := range map[string]runner.Task{
		dense: {URL: openai.EmbeddingsURL}, reranker: {URL: openai.ScoreURL}, "scorers/bert": {URL: openai.ScoreURL},
		"scorers/llama": {URL: openai.ClassifyURL, Labels: []string{"calm", "rough", "fog"}},
	} {
		if got := newChecker(t, fixture.Dir(model)).Task(); !embed.Takes(fixture.Dir(model)) || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, want %+v", model, got, want)
		}
	}
}

func TestATextInATemplateStaysText(t *testing.T) {
	c := newChecker(t, fixture.Dir(reranker))
	count := func(name, text string) int {
		b := body{"text_1": "a", "text_2": "a", "instruction": "a"}
		b[name] = text
		n, _, failure := c.Check(fixture.Probe{URL: openai.ScoreURL, Body: b}.Line("a"))
		if failure != nil {
			t.Fatal(failure)
		}
		return n
	}
	for _, name := range []string{"text_1", "text_2", "instruction"} {
		if got, want := count(name, "[SEP]"), count(name, "[SEQ]"); got != want {
			t.Errorf("%s: a special token's text makes %d tokens, and a text like it %d", name, got, want)
		}
	}
}

func TestPlainTextLeavesTheModelsPromptAlone(t *testing.T) {
	c := newChecker(t, fixture.Copy(t, dense, "config_sentence_transformers.json", map[string]any{"prompts": body{"p": "[PAD] "}, "default_prompt_name": "p"}))
	check := func(text string, allow bool) (int, *runner.Failure) {
		n, _, failure := c.Check(fixture.EmbeddingLine("a", body{"input": text, "allow_special_tokens": allow}))
		return n, failure
	}
	want, _ := check("a", true)
	if got, failure := check("a", false); got != want || failure != nil {
		t.Errorf("got %d tokens and %v, want %d", got, failure, want)
	}
	if _, failure := check("[PAD]", false); failure == nil {
		t.Error("a text became a special token")
	}
}

func TestAChatTemplateOfOnesOwnLaysOutPairs(t *testing.T) {
	dir := fixture.Copy(t, "scorers/qwen3-converted", "config.json", nil)
	own := filepath.Join(t.TempDir(), "pairs.jinja")
	fixture.Must(t, os.Rename(filepath.Join(dir, "chat_template.jinja"), own))
	fixture.Must(t, os.WriteFile(filepath.Join(dir, "chat_template.jinja"), []byte("{{ messages[0].content }}"), 0o600))
	probes := fixture.ScoresOf(t, "scorers/qwen3-converted").Probes()
	p := probes[len(probes)-1]
	if _, _, failure := newChecker(t, dir).Check(p.Line("a")); failure == nil || !strings.Contains(failure.Message, "--chat-template") {
		t.Errorf("a template that drops the document gave %v", failure)
	}
	if newChecker(t, dir).Task().Unusable == nil {
		t.Error("a table would fail row by row")
	}
	p.Match(t, newRig(t, dir, embed.Options{ChatTemplate: own}).probe(p), 1e-4)
}

func TestRequestsThatAHeadRefuses(t *testing.T) {
	const cross = "scorers/bert"
	skipping := fixture.Copy(t, dense, "1_Pooling/config.json", map[string]any{"include_prompt": false})
	for _, c := range []struct {
		dir, url string
		body     body
		want     string
	}{
		{fixture.Dir(dense), "/v2/rerank", body{"query": "a", "documents": "b"}, "embeds text; use /v1/embeddings"},
		{fixture.Dir(dense), "/v1/embeddings", body{"input": "a", "prompt_name": "passage"}, `"query"]`},
		{fixture.Dir(dense), "/v1/embeddings", body{"input": []int{5}, "prompt_name": "query"}, "token ids"},
		{skipping, "/v1/embeddings", body{"input": "a", "prompt_name": "query"}, "include_prompt"},
		{fixture.Dir("scorers/llama"), "/v1/score", body{"text_1": "a", "text_2": "b"}, "use /classify"},
		{fixture.Dir(cross), "/v1/embeddings", body{"input": "a"}, "use /v1/score"},
		{fixture.Dir(cross), "/classify", body{"input": "a", "dimensions": 1}, `"dimensions" is not supported`},
		{fixture.Dir(cross), "/v1/score", body{"text_1": []string{"a", "b"}, "text_2": "c"}, "give one, or as many"},
		{fixture.Dir(cross), "/v1/score", body{"text_1": "a", "text_2": []int{1}}, "a list of strings"},
		{fixture.Dir(cross), "/v1/score", body{"text_1": "a", "text_2": "b", "instruction": "c"}, "this model has none"},
		{fixture.Dir(cross), "/v1/rerank", body{"query": "a", "documents": []string{}}, "missing or empty"},
		{fixture.Dir(cross), "/v1/rerank", body{"query": "a", "documents": []string{"b", strings.Repeat("the ", 200)}}, "documents[1]: the input has more"},
		{fixture.Dir(reranker), "/classify", body{"input": "a"}, "scores pairs"},
		{fixture.Dir(reranker), "/v1/score", body{"text_1": "a", "text_2": "b", "allow_special_tokens": true}, "cannot be true"},
		{fixture.Dir(reranker), "/v1/score", body{"text_1": "a", "text_2": "b", "truncate_prompt_tokens": 2}, "no room"},
		{fixture.Dir(reranker), "/v1/score", body{"text_1": strings.Repeat("the ", 40), "text_2": "b", "truncate_prompt_tokens": 30}, "no room for the document"},
		{fixture.Dir(cross), "/v1/rerank", body{"query": strings.Repeat("a", 1<<20), "documents": slices.Repeat([]string{"b"}, 65)}, "limit of 64 MiB"},
	} {
		_, _, failure := newChecker(t, c.dir).Check(fixture.Probe{URL: c.url, Body: c.body}.Line("a"))
		if failure == nil || !strings.Contains(failure.Message, c.want) {
			t.Errorf("%s %.80v: got %v, want %s", c.url, c.body, failure, c.want)
		}
	}
}

func TestHeadsThatAreRefusedByName(t *testing.T) {
	for _, c := range []struct {
		model, file, key string
		value            any
	}{
		{dense, "2_Dense/config.json", "use_residual", true},
		{dense, "2_Dense/config.json", "activation_function", "torch.nn.modules.activation.SiLU"},
		{dense, "2_Dense/config.json", "bias", false},
		{dense, "3_Dense/config.json", "in_features", 24},
		{reranker, "1_LogitScore/config.json", "true_token_id", 9693},
		{"scorers/llama", "config.json", "id2label", body{"0": "a", "2": "b"}},
		{"scorers/llama", "config.json", "problem_type", "ranking"},
	} {
		err := embed.Check(fixture.Copy(t, c.model, c.file, body{c.key: c.value}), embed.Options{}, 1)
		if !errors.Is(err, permanent.ErrUsage) || !strings.Contains(err.Error(), c.key) {
			t.Errorf("%s: got %v", c.key, err)
		}
	}
}

func TestDenseWeightsAreInTheDigests(t *testing.T) {
	dir := fixture.Copy(t, dense, "config.json", nil)
	digest := func() string {
		m, err := embed.OpenModel(dir, embed.Options{}, 1)
		fixture.Must(t, err)
		defer m.Close()
		d, err := m.Digests(t.Context())
		fixture.Must(t, err)
		return d.Config
	}
	before, path := digest(), filepath.Join(dir, "3_Dense", "model.safetensors")
	weights, err := os.ReadFile(path)
	fixture.Must(t, err)
	weights[len(weights)-3] ^= 1
	if fixture.Must(t, os.WriteFile(path, weights, 0o600)); digest() == before {
		t.Error("other weights have the same digest")
	}
}
