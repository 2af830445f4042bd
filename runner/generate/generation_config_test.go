package generate_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"lockstep/runner/generate"
	"lockstep/test/fixture"
)

// withGenerationKeys gives two copies of a model with those keys: in generation_config.json, and as older models have them, in config.json.
func withGenerationKeys(t *testing.T, keys map[string]any) []string {
	old := fixture.Copy(t, tiny, "config.json", keys)
	fixture.Must(t, os.Remove(filepath.Join(old, "generation_config.json")))
	return []string{fixture.Copy(t, tiny, "generation_config.json", keys), old}
}

func TestAModelThatDoesNotSampleIsGreedyByDefault(t *testing.T) {
	c := fixture.Of(t, tiny).Cases[0]
	requests := map[string]map[string]any{
		"default": c.Body(map[string]any{"temperature": nil}),
		"sampled": c.Body(map[string]any{"temperature": 2}),
	}
	for _, dir := range withGenerationKeys(t, map[string]any{"do_sample": false, "temperature": 1.9, "typical_p": 0.5}) {
		answers := (&job{dir: dir}).run(t, requests)
		if got := answers["default"].TokenIDs; !slices.Equal(got, c.TokenIDs) {
			t.Errorf("got %v, want Transformers' greedy %v", got, c.TokenIDs)
		}
		if slices.Equal(answers["sampled"].TokenIDs, c.TokenIDs) {
			t.Error("a request's own temperature was not used")
		}
	}
}

func TestGenerationKeysThatChangeTextAreRefusedByName(t *testing.T) {
	for key, value := range map[string]any{
		"num_beams": 4, "constraints": []int{1}, "force_words_ids": [][]int{{5}}, "penalty_alpha": 0.6, "dola_layers": "high",
		"guidance_scale": 1.5, "token_healing": true, "watermarking_config": map[string]any{"bias": 2},
		"no_repeat_ngram_size": 3, "encoder_no_repeat_ngram_size": 3, "encoder_repetition_penalty": 1.2,
		"suppress_tokens": make([]int, 257), "begin_suppress_tokens": []int{5}, "bad_words_ids": [][]int{{5}}, "sequence_bias": []any{[]any{[]int{5}, 1}},
		"forced_bos_token_id": 0, "forced_eos_token_id": 0, "forced_decoder_ids": [][]int{{1, 5}},
		"min_length": 5, "min_new_tokens": 5, "exponential_decay_length_penalty": []float64{5, 1.1}, "stop_strings": "x",
		"typical_p": 0.9, "top_h": 0.4, "epsilon_cutoff": 3e-4, "eta_cutoff": 3e-4,
		"do_sample": "no", "temperature": 1e300, "top_p": 0, "top_k": 1e30,
	} {
		for _, dir := range withGenerationKeys(t, map[string]any{key: value}) {
			err := generate.Check(dir, generate.Options{}, 1)
			if text := fmt.Sprint(err); !strings.Contains(text, " "+key+" ") || !strings.Contains(text, "--generation-config vllm") {
				t.Errorf("%s %v: got %v", key, value, err)
			}
			fixture.Must(t, generate.Check(dir, generate.Options{NeutralDefaults: true}, 1))
		}
	}
}

func TestGenerationKeysThatAskForNothingAreAccepted(t *testing.T) {
	for _, dir := range withGenerationKeys(t, map[string]any{
		"num_beams": 1, "no_repeat_ngram_size": 0, "min_length": 0, "typical_p": 1, "suppress_tokens": []int{}, "bad_words_ids": nil, "do_sample": nil,
		"length_penalty": 2, "early_stopping": true, "max_length": 20, "use_cache": false, "pad_token_id": 0, "chat_format": "chatml",
	}) {
		fixture.Must(t, generate.Check(dir, generate.Options{}, 1))
	}
	// Beside a generation_config.json, Transformers does not read these from config.json.
	fixture.Must(t, generate.Check(fixture.Copy(t, tiny, "config.json", map[string]any{"num_beams": 4}), generate.Options{}, 1))
}

func TestSuppressedTokensAreNeverPicked(t *testing.T) {
	c := fixture.Of(t, tiny).Cases[0]
	best, second := c.TokenIDs[0], int32(c.Top[0][1][0])
	requests := map[string]map[string]any{
		"plain":  c.Body(nil),
		"biased": c.Body(map[string]any{"logit_bias": map[int32]int{best: 100}}),
	}
	for _, dir := range withGenerationKeys(t, map[string]any{"suppress_tokens": []int32{best, 1 << 20}}) {
		for id, a := range (&job{dir: dir}).run(t, requests) {
			if a.TokenIDs[0] != second || slices.Contains(a.TokenIDs, best) {
				t.Errorf("%s: got %v, want Transformers' second choice %d first, and no %d", id, a.TokenIDs, second, best)
			}
		}
	}
}

func TestAChoiceOfSuppressedTokensFailsByName(t *testing.T) {
	choice := bodies{"q": {"prompt": "the", "structured_outputs": map[string]any{"choice": []string{"Q"}}, "return_token_ids": true}}
	q := (&job{dir: fixture.Dir(tiny)}).run(t, choice)["q"].TokenIDs[0]
	j := &job{dir: fixture.Copy(t, tiny, "generation_config.json", map[string]any{"suppress_tokens": []int32{q}})}
	fixture.Must(t, j.try(t.Context(), choice))
	if got := fmt.Sprint(j.results["q"].Failure); !strings.Contains(got, "suppress_tokens") {
		t.Errorf("got %s", got)
	}
}
