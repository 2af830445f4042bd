package generate_test

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/google/go-cmp/cmp"

	"lockstep/runner/generate"
	"lockstep/test/fixture"
)

// sampled is the checkpoint of testdata/sampling.json. It has a BOS, and two eos ids.
const sampled = "llama-f16"

// samplingReference is what scripts/reference/sampling.py recorded from Transformers.
type samplingReference struct {
	Continuations []struct {
		Body     map[string]any
		TokenIDs []int32 `json:"token_ids"`
		Logprobs []float64
	}
	Distributions []struct {
		Body map[string]any
		Odds map[int32]float64
	}
	Scores struct {
		Text           string
		PromptIDs      []int32 `json:"prompt_ids"`
		Logprobs, Best []float64
	}
	Chat struct {
		Template  string
		Body      map[string]json.RawMessage // so that keys keep their order
		PromptIDs []int32                    `json:"prompt_ids"`
	}
}

func readSampling(t *testing.T) (ref samplingReference) {
	data, err := os.ReadFile(filepath.Join("testdata", "sampling.json"))
	fixture.Must(t, err)
	fixture.Must(t, json.Unmarshal(data, &ref))
	return ref
}

func near(a, b float64) bool { return math.Abs(a-b) < 1e-3 }

// splits are jobs in which the same requests take different paths.
func splits(dir string) map[string]*job {
	plain, chunked, preempted := exact(dir), exact(dir), exact(dir)
	chunked.ranks, chunked.limits.MaxBatchedTokens = 2, 13
	preempted.wrap, preempted.limits.KVBytes = oneBytePages, 9
	return map[string]*job{"plain": plain, "chunked": chunked, "preempted": preempted}
}

func TestPenaltiesAndBiasMatchTransformers(t *testing.T) {
	cases, requests := readSampling(t).Continuations, bodies{}
	for i, c := range cases {
		requests[fmt.Sprint(i)] = with(c.Body, map[string]any{"temperature": 0, "logprobs": 0, "return_token_ids": true})
	}
	for name, j := range splits(fixture.Dir(sampled)) {
		got := j.run(t, requests)
		for i, c := range cases {
			if a := got[fmt.Sprint(i)]; !slices.Equal(a.TokenIDs, c.TokenIDs) || !slices.EqualFunc(a.Logprobs, c.Logprobs, near) {
				t.Errorf("%s, %v:\n got %v %v\nwant %v %v", name, c.Body, a.TokenIDs, a.Logprobs, c.TokenIDs, c.Logprobs)
			}
		}
		if j.wrap != nil && j.runners[0].Stats().Preemptions == 0 {
			t.Error("nothing was preempted")
		}
	}
}

func TestGenerationConfigSuppliesPenaltyAndMinP(t *testing.T) {
	c := readSampling(t).Continuations[0]
	// A min_p of 1 leaves only the likeliest token.
	dir := fixture.Copy(t, sampled, "generation_config.json", map[string]any{"repetition_penalty": c.Body["repetition_penalty"], "min_p": 1})
	body := with(c.Body, map[string]any{"repetition_penalty": nil, "return_token_ids": true})
	got := exact(dir).run(t, bodies{"file": body, "own": with(body, map[string]any{"repetition_penalty": 1})})
	if !slices.Equal(got["file"].TokenIDs, c.TokenIDs) || slices.Equal(got["own"].TokenIDs, c.TokenIDs) {
		t.Errorf("got %v, and %v with no penalty; want the first to be %v", got["file"].TokenIDs, got["own"].TokenIDs, c.TokenIDs)
	}
	m, err := generate.OpenModel(dir, generate.Options{}, 1)
	fixture.Must(t, err)
	defer m.Close()
	if !strings.Contains(m.Defaults(), "min_p 1, repetition_penalty 1.6") {
		t.Errorf("the defaults read %q", m.Defaults())
	}
}

func TestFrequenciesMatchTransformers(t *testing.T) {
	const prompts, samples = 8, 128
	for _, c := range readSampling(t).Distributions {
		j := exact(fixture.Dir(sampled))
		j.run(t, bodies{"a": with(c.Body, map[string]any{
			"prompt": slices.Repeat([]any{c.Body["prompt"]}, prompts), "n": samples, "max_tokens": 1, "return_token_ids": true,
		})})
		counts := map[int32]float64{}
		for _, choice := range j.response(t, "a").Choices {
			token := choice.TokenIDs[0]
			if _, possible := c.Odds[token]; !possible {
				t.Fatalf("%v: picked %d, which has no chance", c.Body, token)
			}
			counts[token]++
		}
		for token, p := range c.Odds {
			if want := p * prompts * samples; math.Abs(counts[token]-want) > 4*math.Sqrt(want*(1-p))+2 {
				t.Errorf("%v: token %d came %v times, want about %.1f", c.Body, token, counts[token], want)
			}
		}
	}
}

func TestEchoMatchesTransformers(t *testing.T) {
	ref := readSampling(t).Scores
	echo := map[string]any{"prompt": ref.Text, "echo": true, "logprobs": 1, "max_tokens": 0, "ignore_eos": true}
	requests := bodies{
		// The first fills the prefix cache. Those that go on for long preempt the others.
		"0":        {"prompt": ref.Text, "max_tokens": 90, "ignore_eos": true},
		"1 text":   echo,
		"2 going":  with(echo, map[string]any{"max_tokens": 60, "n": 2}),
		"3 tokens": with(echo, map[string]any{"prompt": [][]int32{ref.PromptIDs, ref.PromptIDs[:65], ref.PromptIDs[:1]}}),
	}
	for name, j := range splits(fixture.Dir(sampled)) {
		j.run(t, requests)
		for id, lengths := range map[string][]int{"1 text": {len(ref.PromptIDs)}, "2 going": {len(ref.PromptIDs), len(ref.PromptIDs)}, "3 tokens": {len(ref.PromptIDs), 65, 1}} {
			r := j.response(t, id)
			for i, length := range lengths {
				c := r.Choices[i]
				if len(c.Logprobs.Values) != length+r.Usage.Completion/len(lengths) || c.Logprobs.Values[0] != nil || c.Logprobs.Top[0] != nil || c.FinishReason != "length" {
					t.Fatalf("%s, %s: choice %d is %+v", name, id, i, c)
				}
				for k := 1; k < length; k++ {
					best := math.Inf(-1)
					for _, logprob := range c.Logprobs.Top[k] {
						best = max(best, logprob)
					}
					if got := *c.Logprobs.Values[k]; !near(got, ref.Logprobs[k-1]) || !near(best, ref.Best[k-1]) {
						t.Fatalf("%s, %s: token %d has %v and a best of %v, want %v and %v", name, id, k, got, best, ref.Logprobs[k-1], ref.Best[k-1])
					}
				}
			}
		}
		c, text := j.response(t, "2 going").Choices[1], []rune(ref.Text)
		if !strings.HasPrefix(c.Text, ref.Text) || c.Logprobs.Offsets[len(ref.PromptIDs)] != len(text) {
			t.Errorf("%s: the echo is %q, with offsets %v", name, c.Text, c.Logprobs.Offsets)
		}
		for k := 1; k < len(ref.PromptIDs); k++ {
			if token := c.Logprobs.Tokens[k]; !strings.HasPrefix(token, "bytes:") && !strings.HasPrefix(string(text[c.Logprobs.Offsets[k]:]), token) {
				t.Fatalf("%s: token %d, %q, is not at offset %d", name, k, token, c.Logprobs.Offsets[k])
			}
		}
	}
}

func TestChoicesEqualSingleRequests(t *testing.T) {
	ref := readSampling(t).Scores
	prompts := [][]int32{ref.PromptIDs, ref.PromptIDs[:70]}
	body := map[string]any{"max_tokens": 300, "temperature": 1, "ignore_eos": true, "stop": "e", "logprobs": 1, "return_token_ids": true}
	all, singles := exact(fixture.Dir(sampled)), exact(fixture.Dir(sampled))
	all.ranks = 2
	all.run(t, bodies{"a": with(body, map[string]any{"prompt": prompts, "n": 3, "seed": 40})})
	requests := bodies{}
	for i := range 6 {
		requests[fmt.Sprint(i)] = with(body, map[string]any{"prompt": prompts[i/3], "seed": 40 + i%3})
	}
	singles.run(t, requests)

	got, generated := all.response(t, "a"), 0
	for i := range 6 {
		want := singles.response(t, fmt.Sprint(i)).Choices[0]
		want.Index, generated = i, generated+len(want.TokenIDs)
		if diff := cmp.Diff(want, got.Choices[i]); diff != "" || !utf8.ValidString(want.Text) {
			t.Errorf("choice %d: %s", i, diff)
		}
	}
	// The second prompt finds the first two pages of the first.
	if u := got.Usage; u.Prompt != len(ref.PromptIDs)+70 || u.Completion != generated || u.Details.Cached != 64 {
		t.Errorf("the usage is %+v", u)
	}
}

func TestPromptOptions(t *testing.T) {
	ref := readSampling(t)
	dir := fixture.Copy(t, sampled, "config.json", nil)
	fixture.Must(t, os.WriteFile(filepath.Join(dir, "chat_template.jinja"), []byte(ref.Chat.Template), 0o600))
	chat := map[string]any{"add_generation_prompt": false}
	for name, value := range ref.Chat.Body {
		chat[name] = value
	}
	text, ids := ref.Scores.Text, ref.Scores.PromptIDs
	bos := func(last int) []int32 { return append(ids[:1:1], ids[len(ids)-last:]...) }
	cases := map[string]struct {
		body map[string]any
		want []int32
	}{
		"kwargs":          {chat, ref.Chat.PromptIDs},
		"one BOS in chat": {with(chat, map[string]any{"add_special_tokens": true}), ref.Chat.PromptIDs},
		"no BOS":          {map[string]any{"prompt": text, "add_special_tokens": false, "truncate_prompt_tokens": 10}, ids[len(ids)-10:]},
		"cut text":        {map[string]any{"prompt": strings.Repeat("x", 100_000) + text, "truncate_prompt_tokens": 10}, bos(9)},
		"cut tokens":      {map[string]any{"prompt": ids, "truncate_prompt_tokens": 10}, ids[len(ids)-10:]},
		"cut to fit":      {map[string]any{"prompt": text, "truncate_prompt_tokens": -1, "max_tokens": 70}, bos(29)},
		"scored in full":  {map[string]any{"prompt": ids[:100], "max_tokens": 0, "prompt_logprobs": 0}, ids[:100]},
	}
	requests := bodies{}
	for name, c := range cases {
		requests[name] = with(c.body, map[string]any{"return_token_ids": true})
	}
	j := exact(dir)
	j.options.MaxModelLen = 100
	got := j.run(t, requests)

	fixture.Must(t, os.Remove(filepath.Join(dir, "model.safetensors.index.json")))
	checker, err := generate.NewChecker(dir, j.options)
	fixture.Must(t, err)
	for name, c := range cases {
		counted, _, failure := checker.Check(fixture.Line("", c.body))
		if !slices.Equal(got[name].PromptIDs, c.want) || counted != len(c.want) {
			t.Errorf("%s: got %v (%v), and counted %d (%v); want %v", name, got[name].PromptIDs, j.results[name].Failure, counted, failure, c.want)
		}
	}
}

func TestStopTokensAndSpecialTokensInTheText(t *testing.T) {
	const end = 2 // <|im_end|>
	body := map[string]any{"prompt": "the", "max_tokens": 2, "logit_bias": map[int]int{end: 100}, "skip_special_tokens": false}
	j := exact(fixture.Dir(tiny))
	j.run(t, bodies{
		"stop <nil> ":                       body,
		"stop 2 ":                           with(body, map[string]any{"ignore_eos": true, "stop_token_ids": []int{end}}),
		"stop <nil> <|im_end|>":             with(body, map[string]any{"include_stop_str_in_output": true}),
		"length <nil> <|im_end|><|im_end|>": with(body, map[string]any{"ignore_eos": true}),
		"length <nil> ":                     with(body, map[string]any{"ignore_eos": true, "skip_special_tokens": nil}),
	})
	for want := range j.results {
		if c := j.response(t, want).Choices[0]; fmt.Sprintf("%s %v %s", c.FinishReason, c.StopReason, c.Text) != want {
			t.Errorf("got %+v, want %q", c, want)
		}
	}
}
