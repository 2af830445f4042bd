package generate_test

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/device/cpu"
	"lockstep/runner"
	"lockstep/runner/generate"
	"lockstep/test/fixture"
)

const tiny = "llama-f32"

func exact(dir string) *job { return &job{dir: dir, cpu: cpu.Options{Float32: true}} }

func TestStopsAtEOS(t *testing.T) {
	c := fixture.Of(t, tiny).Cases[0]
	eos := c.TokenIDs[5]
	dir := fixture.Copy(t, tiny, "generation_config.json", map[string]any{"eos_token_id": []int32{0, eos}})
	got := exact(dir).run(t, bodies{"stops": c.Body(map[string]any{"ignore_eos": false}), "goes on": c.Body(nil)})
	if a, want := got["stops"], c.TokenIDs[:slices.Index(c.TokenIDs, eos)+1]; !slices.Equal(a.TokenIDs, want) || a.FinishReason != "stop" {
		t.Errorf("got %v (%s), want %v", a.TokenIDs, a.FinishReason, want)
	}
	if a := got["goes on"]; !slices.Equal(a.TokenIDs, c.TokenIDs) || a.FinishReason != "length" {
		t.Errorf("with ignore_eos got %v (%s), want %v", a.TokenIDs, a.FinishReason, c.TokenIDs)
	}
}

func TestStopsAtTheEOSOfATextConfig(t *testing.T) {
	c := fixture.Of(t, tiny).Cases[0]
	eos := c.TokenIDs[5]
	dir := fixture.Copy(t, tiny, "config.json", map[string]any{"eos_token_id": nil, "text_config": map[string]any{"eos_token_id": eos}})
	fixture.Must(t, os.Remove(filepath.Join(dir, "generation_config.json")))
	a := exact(dir).run(t, bodies{"stops": c.Body(map[string]any{"ignore_eos": false})})["stops"]
	if want := c.TokenIDs[:slices.Index(c.TokenIDs, eos)+1]; !slices.Equal(a.TokenIDs, want) || a.FinishReason != "stop" {
		t.Errorf("got %v (%s), want %v", a.TokenIDs, a.FinishReason, want)
	}
}

func TestStopStringsSpanTokens(t *testing.T) {
	requests, want := bodies{}, map[string]string{}
	for _, c := range fixture.Of(t, tiny).Cases[:4] {
		text := []rune(c.Text)
		for i := 0; i+4 <= len(text); i += 3 {
			stop := string(text[i : i+4])
			requests[c.Name+stop] = c.Body(map[string]any{"stop": []string{"never comes", stop}})
			want[c.Name+stop] = c.Text[:strings.Index(c.Text, stop)]
		}
	}
	got := exact(fixture.Dir(tiny)).run(t, requests)
	for id := range requests {
		if a := got[id]; a.Text != want[id] || a.FinishReason != "stop" {
			t.Errorf("%q: got %q (%s), want %q", id, a.Text, a.FinishReason, want[id])
		}
	}
}

func TestTopLogprobsMatchTransformers(t *testing.T) {
	cases := fixture.Of(t, tiny).Cases
	c := cases[slices.IndexFunc(cases, func(c fixture.Case) bool { return c.Messages != nil })]
	var choices [1]struct {
		Logprobs struct {
			Content []struct {
				Top []struct{ Logprob float64 } `json:"top_logprobs"`
			}
		}
	}
	got := exact(fixture.Dir(tiny)).run(t, bodies{"a": c.Body(map[string]any{"top_logprobs": 5})})
	fixture.Must(t, json.Unmarshal([]byte(got["a"].Choices), &choices))
	for i, top := range c.Top {
		for j, want := range top {
			if got := choices[0].Logprobs.Content[i].Top[j].Logprob; math.Abs(got-want[1]) > 0.02 {
				t.Fatalf("step %d, alternative %d: got %v, want %v", i, j, got, want[1])
			}
		}
	}
}

// Qwen2.5's base models set max_new_tokens to 2,048.
func TestMaxNewTokensDoesNotLengthenACompletion(t *testing.T) {
	checker, err := generate.NewChecker(fixture.Copy(t, tiny, "generation_config.json", map[string]any{"max_new_tokens": 40}), generate.Options{})
	fixture.Must(t, err)
	for line, want := range map[string]int{
		`{"url":"/v1/completions","body":{"prompt":"a"}}`:                                    16,
		`{"url":"/v1/chat/completions","body":{"messages":[{"role":"user","content":"a"}]}}`: 40,
	} {
		if _, got, failure := checker.Check([]byte(line)); got != want {
			t.Errorf("%s may generate %d tokens (%v), want %d", line, got, failure, want)
		}
	}
}

func TestSeeds(t *testing.T) {
	c := fixture.Of(t, tiny).Cases[0]
	free, seeded := c.Body(map[string]any{"temperature": 1}), c.Body(map[string]any{"temperature": 1, "seed": -7})
	requests := bodies{"a": free, "b": free, "c": seeded, "d": seeded}
	one := exact(fixture.Dir(tiny)).run(t, requests)
	other := (&job{dir: fixture.Dir(tiny), cpu: cpu.Options{Float32: true}, options: generate.Options{Seed: 1}}).run(t, requests)
	if one["a"].Choices == one["b"].Choices || one["a"].Choices == other["a"].Choices {
		t.Error("a request with no seed should depend on its id and on the job's seed")
	}
	if one["c"].Choices != one["d"].Choices || one["c"].Choices != other["c"].Choices {
		t.Error("a request with a seed should depend on neither")
	}
}

func TestTheCustomIDSeedsALineUnderAnyID(t *testing.T) {
	body := map[string]any{"prompt": "the"}
	j := exact(fixture.Dir(tiny))
	j.pending = []runner.Subtask{{ID: "other", Payload: fixture.Line("a", body)}}
	if want := j.run(t, bodies{"a": body})["a"]; fixture.ReadAnswer(t, j.results["other"].Output).Choices != want.Choices {
		t.Errorf("got %s, want %s", j.results["other"].Output, want.Choices)
	}
}

func TestGenerationConfigSuppliesDefaults(t *testing.T) {
	c := fixture.Of(t, tiny).Cases[0]
	dir := fixture.Copy(t, tiny, "generation_config.json", map[string]any{"top_k": 1, "max_new_tokens": 9})
	requests := bodies{"a": c.Body(map[string]any{"temperature": nil, "max_tokens": nil})}
	if got := exact(dir).run(t, requests)["a"].TokenIDs; !slices.Equal(got, c.TokenIDs[:9]) {
		t.Errorf("got %v, want %v", got, c.TokenIDs[:9])
	}
	if got := (&job{dir: dir, options: generate.Options{NeutralDefaults: true}}).run(t, requests)["a"].TokenIDs; len(got) != 16 || slices.Equal(got, c.TokenIDs[:16]) {
		t.Errorf("without the file got %v, want 16 sampled tokens", got)
	}
}

func TestBadRequestsFailAlone(t *testing.T) {
	c := fixture.Of(t, tiny).Cases[0]
	requests := bodies{
		"good":                      c.Body(map[string]any{"prompt": c.PromptIDs}),
		"context_length_exceeded 1": {"prompt": make([]int, 200)},
		"context_length_exceeded 2": {"prompt": strings.Repeat("word ", 100_000)},
		"context_length_exceeded 3": {"prompt": make([]int, 50), "max_tokens": 151},
		"invalid_request 1":         {"prompt": ""},
		"invalid_request 2":         {"prompt": []int{1, 100_000}},
		"invalid_request 3":         {"prompt": []int{-1}},
		"invalid_request 4":         {"prompt": []int{}},
		"unsupported_parameter 1":   {"prompt": "a", "stream": true},
		"unsupported_parameter 2":   {"prompt": "a", "structured_outputs": map[string]any{"json": map[string]any{"not": true}}},
		"invalid_request 5":         {"prompt": "a", "logit_bias": map[int]int{100_000: 1}},
		"invalid_request 6":         {"prompt": "a", "stop_token_ids": []int{-1}},
		"invalid_request 7":         {"prompt": "a", "min_tokens": 17},
		"invalid_request 8":         {"prompt": []string{"a", ""}},
		"invalid_request 9":         {"prompt": "a", "min_tokens": 1, "stop_token_ids": rand.Perm(331)},
		"invalid_request 11":        {"prompt": slices.Repeat([][]int{make([]int, 199)}, 8), "n": 128, "echo": true, "logprobs": 20},
		"invalid_request 10":        {"prompt": "a", "structured_outputs": map[string]any{"choice": []string{"<|im_end|>"}}},
		"kv_cache_too_small 1":      {"prompt": make([]int, 100)},
		"kv_cache_too_small 2":      {"prompt": make([]int, 50), "max_tokens": 150, "ignore_eos": true},
	}
	j := exact(fixture.Dir(tiny))
	j.ranks, j.options.MaxModelLen, j.wrap, j.limits.KVBytes = 2, 200, oneBytePages, 3
	if got := j.run(t, requests)["good"].TokenIDs; !slices.Equal(got, c.TokenIDs) {
		t.Errorf("the good request got %v, want %v", got, c.TokenIDs)
	}
	for id, r := range j.results {
		if code, _, bad := strings.Cut(id, " "); bad && (r.Failure == nil || r.Failure.Code != code) {
			t.Errorf("%s: got %+v", id, r.Failure)
		}
	}
}

func TestDamagedWeightsGiveAnErrorNotText(t *testing.T) {
	dir := fixture.Copy(t, tiny, "config.json", nil)
	path := filepath.Join(dir, "model.safetensors")
	data, err := os.ReadFile(path)
	fixture.Must(t, err)
	binary.LittleEndian.PutUint32(data[len(data)-4:], math.Float32bits(float32(math.NaN())))
	fixture.Must(t, os.WriteFile(path, data, 0o600))
	j := exact(dir)
	j.run(t, bodies{"a": {"prompt": "the"}})
	if f := j.results["a"].Failure; f == nil || f.Code != "not_finite" {
		t.Fatalf("got %+v", j.results["a"])
	}
}

func TestUnsupportedModelsAreRefusedByName(t *testing.T) {
	for want, changes := range map[string]map[string]any{
		`"mamba"`:                     {"model_type": "mamba"},
		"LlamaForTokenClassification": {"architectures": []string{"LlamaForTokenClassification"}},
		`"awq"`:                       {"quantization_config": map[string]any{"quant_method": "awq"}},
		`"gelu"`:                      {"hidden_act": "gelu"},
		"q_proj.bias":                 {"attention_bias": true},
		`"dynamic"`:                   {"rope_scaling": map[string]any{"type": "dynamic", "factor": 2}},
		`"llama3" are missing`:        {"rope_scaling": map[string]any{"rope_type": "llama3"}},
		"hidden_size is 0":            {"hidden_size": 0},
		"model.layers.":               {"num_hidden_layers": 99},
		"mlp.gate_proj":               {"intermediate_size": 8},
	} {
		err := exact(fixture.Copy(t, tiny, "config.json", changes)).try(t.Context(), nil)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v: got %v, want an error with %s", changes, err, want)
		}
	}
	dir := fixture.Copy(t, tiny, "generation_config.json", map[string]any{"repetition_penalty": -1})
	if err := generate.Check(dir, generate.Options{}, 1); err == nil || !strings.Contains(err.Error(), "repetition_penalty") {
		t.Errorf("got %v, want a refusal of repetition_penalty", err)
	}
	if err := generate.Check(fixture.Dir(tiny), generate.Options{}, 64); err == nil || !strings.Contains(err.Error(), "64 ranks") {
		t.Errorf("got %v, want a refusal of 64 ranks", err)
	}
}

type smallDevice struct {
	device.Device
	free int
}

func (d smallDevice) Available() (int, error) { return d.free, nil }

func TestKVFollowsTheMemoryLeft(t *testing.T) {
	// A position takes keys and values of 3 heads of 16 float16s, in 2 layers; heads are padded to 32.
	const free, position = 4 << 20, 2 * 3 * 32 * 2 * 2
	j := &job{dir: fixture.Dir("llama-bf16"), limits: generate.Limits{Headroom: 1, MaxBatchedTokens: 8}}
	j.wrap = func(d device.Device) device.Device { return smallDevice{d, free} }
	j.run(t, nil)
	if used := j.runners[0].KVTokens() * position; used < free*7/10 || used > free*8/10 {
		t.Fatalf("the cache takes %d of %d bytes", used, free)
	}
}

func TestATickAllocatesNothing(t *testing.T) {
	m, err := generate.OpenModel(fixture.Dir(tiny), generate.Options{}, 1)
	fixture.Must(t, err)
	defer m.Close()
	d, _ := cpu.New(cpu.Options{})
	defer d.Close()
	r, err := generate.New(m, d, collective.Single(), generate.Limits{})
	fixture.Must(t, err)
	for key := range uint64(40) {
		body := map[string]any{"prompt": "the", "max_tokens": 200, "ignore_eos": true, "top_p": 0.9, "top_k": key % 2 * 9, "logprobs": 2, "frequency_penalty": key % 3}
		work, _, _ := r.Open(runner.Subtask{ID: fmt.Sprint(key), Payload: fixture.Line("", body)})
		fixture.Must(t, r.Admit(key, work))
	}
	// The average is rounded down, which forgives tables that double now and then.
	if n := testing.AllocsPerRun(150, func() { _, err = r.Step(func(uint64, []byte) {}) }); n > 0 || err != nil || !r.Busy() {
		t.Fatalf("%v allocations in a tick, and %v", n, err)
	}
}

func TestABrokenTemplateFailsOnlyChats(t *testing.T) {
	j := exact(fixture.Copy(t, "llama-bf16", "tokenizer_config.json", map[string]any{"chat_template": "{% if %}"}))
	got := j.run(t, bodies{"text": {"prompt": "the"}, "chat": {"messages": []map[string]string{{"role": "user", "content": "hi"}}}})
	if f := j.results["chat"].Failure; len(got) != 1 || f == nil || !strings.Contains(f.Message, "template") {
		t.Fatalf("got %v and %+v", got, f)
	}
}

func TestAModelThatDoesNotFitIsRefused(t *testing.T) {
	for want, ownMemory := range map[string]bool{"--mem": false, "3 ranks would hold them": true} {
		j := &job{dir: fixture.Dir("llama-bf16"), ranks: 2, limits: generate.Limits{OwnMemory: ownMemory, Headroom: 1, MaxBatchedTokens: 1, MaxSeqs: 1}}
		j.wrap = func(d device.Device) device.Device { return smallDevice{d, 260_000} } // 40% of the weights
		if err := j.try(t.Context(), nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
