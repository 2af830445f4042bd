package embed_test

import (
	"crypto/rand"
	"errors"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/device/cpu"
	"lockstep/internal/permanent"
	"lockstep/model/modeldir"
	"lockstep/runner"
	"lockstep/runner/embed"
	"lockstep/test/fixture"
)

const bert = "embedders/bert-mean"

type body = map[string]any

// rig drives a Runner of one rank as the loop does.
type rig struct {
	*embed.Runner
	t          *testing.T
	collectors map[uint64]runner.Collector
	ended      []uint64
}

func load(t *testing.T, dir string, o embed.Options, l embed.Limits, wrap func(device.Device) device.Device) (*rig, error) {
	t.Helper()
	g, err := collective.Join(t.Context(), collective.Config{Job: rand.Text(), Size: 1})
	fixture.Must(t, err)
	d, err := cpu.New(cpu.Options{Float32: true, Threads: 1})
	fixture.Must(t, err)
	t.Cleanup(func() { fixture.Must(t, errors.Join(d.Close(), g.Close())) })
	m, err := embed.OpenModel(dir, o, 1)
	fixture.Must(t, err)
	defer m.Close()
	r, err := embed.New(m, wrap(d), g, l)
	return &rig{Runner: r, t: t, collectors: map[uint64]runner.Collector{}}, err
}

func newRig(t *testing.T, dir string, o embed.Options) *rig {
	t.Helper()
	r, err := load(t, dir, o, embed.Limits{MaxSeqs: 2, MaxBatchedTokens: 64, Overlap: true}, func(d device.Device) device.Device { return d })
	fixture.Must(t, err)
	return r
}

func (r *rig) admit(key uint64, priority int, b body) {
	r.t.Helper()
	work, c, failure := r.Open(runner.Subtask{Payload: fixture.EmbeddingLine("a", b), Priority: priority})
	if failure != nil {
		r.t.Fatalf("%v: %v", b, failure)
	}
	r.collectors[key] = c
	fixture.Must(r.t, r.Admit(key, work))
}

func (r *rig) step() {
	_, err := r.Step(func(key uint64, data []byte) {
		if r.collectors[key].Add(data) {
			r.ended = append(r.ended, key)
		}
	})
	fixture.Must(r.t, err)
}

func (r *rig) try(b body) ([]byte, *runner.Failure) {
	for r.admit(0, 0, b); r.Busy(); {
		r.step()
	}
	return r.collectors[0].Result()
}

func (r *rig) embed(b body) (vectors [][]float32, tokens int) {
	r.t.Helper()
	out, failure := r.try(b)
	if failure != nil {
		r.t.Fatalf("%v: %v", b, failure)
	}
	return fixture.ReadVectors(r.t, out)
}

func TestEveryRecipeMatchesSentenceTransformers(t *testing.T) {
	for _, model := range fixture.Embedders {
		ref, r := fixture.EmbeddingsOf(t, model), newRig(t, fixture.Dir(model), embed.Options{})
		var texts []string
		want := 0
		for _, c := range ref.Cases {
			texts, want = append(texts, c.Text), want+len(c.IDs)
		}
		vectors, tokens := r.embed(body{"input": texts, "truncate_prompt_tokens": -1, "dimensions": nil, "encoding_format": nil, "user": "me"})
		if stats := r.Stats(); tokens != want || stats.PromptTokens != want || stats.Running+stats.Waiting != 0 {
			t.Errorf("%s: %d tokens and %+v, want %d", model, tokens, stats, want)
		}
		for i, c := range ref.Cases {
			if d := fixture.Distance(vectors[i], c.Embedding); d > 1e-4 {
				t.Errorf("%s: %.30q is %.2g from the reference", model, c.Text, d)
			}
		}
	}
}

func TestDimensionsKeepTheStartAtUnitLength(t *testing.T) {
	c := fixture.EmbeddingsOf(t, bert).Cases[1]
	want, length := c.Embedding[:5], 0.0
	for _, v := range want {
		length = math.Hypot(length, float64(v))
	}
	for i := range want {
		want[i] /= float32(length)
	}
	if got, _ := newRig(t, fixture.Dir(bert), embed.Options{}).embed(body{"input": c.IDs, "dimensions": 5}); fixture.Distance(got[0], want) > 1e-4 {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestTruncationAndSpecialTokens(t *testing.T) {
	c, r := fixture.EmbeddingsOf(t, bert).Cases[1], newRig(t, fixture.Dir(bert), embed.Options{Options: modeldir.Options{MaxModelLen: 128}})
	last := len(c.IDs) - 1
	for _, same := range []struct {
		body body
		ids  []int32
	}{
		{body{"input": c.Text, "truncate_prompt_tokens": 5}, append(c.IDs[:4:4], c.IDs[last])},
		{body{"input": c.Text, "truncate_prompt_tokens": 5000}, c.IDs},
		{body{"input": c.IDs, "truncate_prompt_tokens": 5}, c.IDs[:5]},
		{body{"input": c.Text, "add_special_tokens": false}, c.IDs[1:last]},
		{body{"input": ""}, []int32{c.IDs[0], c.IDs[last]}},
		{body{"input": strings.Repeat("the ", 126)}, slices.Concat(c.IDs[:1], slices.Repeat(c.IDs[1:2], 126), c.IDs[last:])},
	} {
		got, tokens := r.embed(same.body)
		if want, _ := r.embed(body{"input": same.ids}); tokens != len(same.ids) || !slices.Equal(got[0], want[0]) {
			t.Errorf("%.60v has %d tokens, and is not %v", same.body, tokens, same.ids)
		}
	}
}

func TestBadRequestsAreRefusedByName(t *testing.T) {
	checker, err := embed.NewChecker(fixture.Dir(bert), embed.Options{})
	fixture.Must(t, err)
	long := strings.Repeat("the ", 89)
	for want, b := range map[string]body{
		`context_length_exceeded input: the input has more than the 90 tokens that the model takes; shorten it, or set "truncate_prompt_tokens"`: {"input": long},

		"context_length_exceeded input: input[1]: ":           {"input": []string{"a", long}, "truncate_prompt_tokens": 91},
		"context_length_exceeded input: the input":            {"input": make([]int, 91)},
		`invalid_request input: "input" is missing`:           {"input": nil},
		`invalid_request input: "input" must be`:              {"input": []any{"a", 1}},
		"invalid_request input: the input has no tokens":      {"input": []int{}},
		"invalid_request input: token id 5000":                {"input": []int{5000}},
		"invalid_request input: a limit of 2 tokens":          {"input": "a", "truncate_prompt_tokens": 2},
		`invalid_request input: "input" holds more than 2048`: {"input": make([]string, 2049)},
		`invalid_request dimensions: "dimensions" is 25`:      {"input": "a", "dimensions": 25},
		`invalid_request dimensions: "dimensions" must`:       {"input": "a", "dimensions": 0},
		"unsupported_parameter encoding_format":               {"input": "a", "encoding_format": "int8"},
		"unsupported_parameter temperature":                   {"input": "a", "temperature": 0},
	} {
		if _, _, f := checker.Check(fixture.EmbeddingLine("a", b)); f == nil || !f.Invalid || !strings.HasPrefix(f.Code+" "+f.Param+": "+f.Message, want) {
			t.Errorf("got %#v, want %s", f, want)
		}
	}
}

func TestPriorityAndAbort(t *testing.T) {
	r := newRig(t, fixture.Dir(bert), embed.Options{})
	many := body{"input": slices.Repeat([]string{"the"}, 10)}
	r.admit(1, 0, many)
	r.admit(2, 0, many)
	if r.step(); r.Stats().Running != 2 || r.Stats().Waiting != 18 || r.Stats().PromptTokens != 0 {
		t.Errorf("with one pass in flight: %+v", r.Stats())
	}
	r.admit(3, 1, body{"input": "the"})
	r.step()
	if r.step(); !slices.Equal(r.ended, []uint64{3}) {
		t.Errorf("%v have ended, want the urgent one", r.ended)
	}
	for r.Abort(1); r.Busy(); {
		r.step()
	}
	if done := r.Stats().PromptTokens / 3; !slices.Equal(r.ended, []uint64{3, 2}) || done != 5+1+10 {
		t.Errorf("%v have ended, after %d inputs", r.ended, done)
	}
}

// poisoned is a device whose results hold a NaN.
type poisoned struct{ device.Device }

func (d poisoned) Read(dst []byte, src device.Tensor) {
	d.Device.Read(dst, src)
	device.View[float32](dst)[3] = float32(math.NaN())
}

func TestANaNFailsItsRequest(t *testing.T) {
	r, err := load(t, fixture.Dir(bert), embed.Options{}, embed.Limits{MaxSeqs: 1, MaxBatchedTokens: 8}, func(d device.Device) device.Device { return poisoned{d} })
	fixture.Must(t, err)
	if out, f := r.try(body{"input": "a", "encoding_format": "base64"}); f == nil || f.Code != "not_finite" || f.Invalid {
		t.Errorf("got %s, %#v", out, f)
	}
}

func TestBuffersThatDoNotFitAreRefused(t *testing.T) {
	_, err := load(t, fixture.Dir(bert), embed.Options{}, embed.Limits{MaxSeqs: 1, MaxBatchedTokens: 8, Headroom: 1 << 60}, func(d device.Device) device.Device { return d })
	if err == nil || !strings.Contains(err.Error(), "lower --max-model-len") {
		t.Errorf("got %v", err)
	}
}

func TestWhatIsNotImplementedIsRefusedByName(t *testing.T) {
	const pooling, transformer, whole = "1_Pooling/config.json", "sentence_bert_config.json", "config_sentence_transformers.json"
	modules := func(more string) string {
		return `[{"path": "", "type": "sentence_transformers.models.Transformer"}, {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}, ` + more + "]"
	}
	for _, c := range [][3]string{
		{"modules.json", modules(`{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}`), "2_Dense/config.json is missing"},
		{"modules.json", modules(`{"path": "2", "type": "sentence_transformers.models.LayerNorm"}`), "models.LayerNorm"},
		{"modules.json", modules(`{"path": "2", "type": "Normalize"}`), `"Normalize", is not supported`},
		{"modules.json", modules(`{"path": "../x", "type": "sentence_transformers.models.Normalize"}`), "leaves the model's folder"},
		{"modules.json", strings.Replace(modules("{}"), `, {}`, "", 1)[:40], "unexpected end"},
		{"modules.json", strings.NewReplacer(`, {}`, "", `""`, `"0_BERT"`).Replace(modules("{}")), "0_BERT"},
		{"modules.json", strings.NewReplacer(`, {}`, "", "1_Pooling", "gone").Replace(modules("{}")), "gone/config.json is missing"},
		{pooling, `{"pooling_mode": ["mean", "max"]}`, `["mean" "max"]`},
		{pooling, `{"pooling_mode_weightedmean_tokens": true}`, "weightedmean"},
		{pooling, `{"pooling_mode": 3}`, "pooling_mode cannot be 3"},
		{pooling, `{"word_embedding_dimension": 7}`, "hidden size is 24"},
		{pooling, `{"include_prompt": false}`, "include_prompt"},
		{pooling, `{"novel": 1}`, "novel 1 is not supported"},
		{transformer, `{"modality_config": {"message": {"format": "flat"}}}`, "modality_config"},
		{transformer, `{"tokenizer_args": {"padding_side": "left"}}`, "tokenizer_args"},
		{transformer, `{"max_seq_length": 0}`, "max_seq_length"},
		{whole, `{"model_type": "SparseEncoder"}`, "SparseEncoder"},
		{whole, `{"default_prompt_name": "query"}`, "not among the prompts"},
		{"2_Normalize/config.json", `{"module_input_name": "token_embeddings"}`, "module_input_name"},
	} {
		dir := fixture.Copy(t, "embedders/qwen3-last", "config.json", nil)
		fixture.Must(t, os.WriteFile(filepath.Join(dir, c[0]), []byte(c[1]), 0o600))
		if err := embed.Check(dir, embed.Options{}, 1); !embed.Takes(dir) || !errors.Is(err, permanent.ErrUsage) || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%s: got %v, want %s", c[1], err, c[2])
		}
	}
}

func TestADecoderWithNoModules(t *testing.T) {
	const model = "embedders/qwen3-last"
	if embed.Takes(fixture.Dir("llama-f32")) {
		t.Error("a generator was taken for an embedder")
	}
	dir := fixture.Copy(t, model, "config.json", body{"architectures": []string{"Qwen3Model"}})
	fixture.Must(t, os.Remove(filepath.Join(dir, "modules.json")))
	c := fixture.EmbeddingsOf(t, model).Cases[1]
	got, _ := newRig(t, dir, embed.Options{}).embed(body{"input": c.IDs})
	scale := c.Embedding[0] / got[0][0]
	for i := range got[0] {
		got[0][i] *= scale
	}
	if d := fixture.Distance(got[0], c.Embedding); !embed.Takes(dir) || d > 1e-3 {
		t.Errorf("it is %.2g from the direction of the last token", d)
	}
}
