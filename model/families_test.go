package model_test

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/device/cpu"
	"lockstep/model"
	"lockstep/model/checkpoint"
	"lockstep/model/modeltest"
	"lockstep/test/fixture"
)

// setup is a way to run a checkpoint.
type setup struct {
	ranks int
	cpu   cpu.Options
	modeltest.Options
}

// onRanks calls f on every rank of a new group.
func (s setup) onRanks(t *testing.T, f func(d device.Device, g collective.Group) error) error {
	job, ranks := rand.Text(), max(s.ranks, 1)
	s.cpu.Crowded = true
	all, ctx := errgroup.WithContext(t.Context())
	for rank := range ranks {
		all.Go(func() error {
			g, err := collective.Join(ctx, collective.Config{Job: job, Rank: rank, Size: ranks})
			if err != nil {
				return err
			}
			defer g.Close()
			d, err := cpu.New(s.cpu)
			if err != nil {
				return err
			}
			defer d.Close()
			return f(d, g)
		})
	}
	return all.Wait()
}

// run returns the result of the last rank.
func (s setup) run(t *testing.T, dir string) (result modeltest.Result) {
	t.Helper()
	fixture.Must(t, s.onRanks(t, func(d device.Device, g collective.Group) error {
		r, err := modeltest.Run(dir, d, g, s.Options)
		if g.Rank() == g.Size()-1 {
			result = r
		}
		return err
	}))
	return result
}

var exact = setup{cpu: cpu.Options{Float32: true}}

func eachFamily(t *testing.T, test func(t *testing.T, dir string)) {
	for _, dir := range modeltest.Checkpoints() {
		t.Run(filepath.Base(dir), func(t *testing.T) { test(t, dir) })
	}
}

func changed(t *testing.T, name string, changes map[string]any) string {
	return fixture.Copy(t, filepath.Join("families", name), "config.json", changes)
}

func TestFamiliesMatchTransformers(t *testing.T) {
	eachFamily(t, func(t *testing.T, dir string) {
		setups := []setup{{ranks: 3, cpu: exact.cpu, Options: modeltest.Options{Split: model.ByInput}}}
		for _, kernels := range cpu.Kernels() {
			setups = append(setups, setup{cpu: cpu.Options{Float32: true, Kernels: kernels}})
		}
		for _, s := range setups {
			if err := s.run(t, dir).MatchFloat32(); err != nil {
				t.Errorf("%+v: %v", s, err)
			}
		}
		fixture.Must(t, setup{}.run(t, dir).Match16())
	})
}

func TestFamiliesGiveTheSameBitsAtAnySplit(t *testing.T) { eachFamily(t, sameBitsAtAnySplit) }

func sameBitsAtAnySplit(t *testing.T, dir string) {
	for _, float32 := range []bool{false, true} {
		want := setup{cpu: cpu.Options{Float32: float32}}.run(t, dir)
		setups := []setup{{cpu: cpu.Options{Threads: 3}}}
		for _, s := range modeltest.Splits {
			setups = append(setups, setup{ranks: s.Ranks, Options: s.Options})
		}
		for _, s := range setups {
			s.cpu.Float32 = float32
			if !s.run(t, dir).SameBits(want) {
				t.Errorf("%+v differs from one rank", s)
			}
		}
	}
}

// keyChange gives a key of a family's config another value.
type keyChange struct {
	name, key string
	value     any
}

func (c keyChange) wantOtherAnswers(t *testing.T) {
	t.Helper()
	if exact.run(t, changed(t, c.name, map[string]any{c.key: c.value})).MatchFloat32() == nil {
		t.Errorf("%s still matches with %s %v", c.name, c.key, c.value)
	}
}

func (c keyChange) wantRefusal(t *testing.T) {
	t.Helper()
	if _, err := model.ReadConfig(changed(t, c.name, map[string]any{c.key: c.value})); !strings.Contains(fmt.Sprint(err), c.key) {
		t.Errorf("%s with %s %v: got %v, want an error that names the key", c.name, c.key, c.value, err)
	}
}

func TestReferencesCatchMisreadKeys(t *testing.T) {
	for _, c := range []keyChange{
		{"mistral", "sliding_window", 12}, {"qwen2", "max_window_layers", 0}, {"qwen2", "use_sliding_window", false},
		{"qwen3", "rope_parameters", map[string]any{
			"rope_type": "yarn", "rope_theta": 300, "factor": 4, "original_max_position_embeddings": 32, "attention_factor": 0.9, "truncate": false,
		}},
		{"qwen3", "layer_types", []string{"full_attention", "sliding_attention"}}, {"qwen3-moe", "norm_topk_prob", true},
		{"mixtral", "num_experts_per_tok", 3}, {"mixtral-fused", "sliding_window", nil}, {"llama-bidirectional", "is_causal", true},
		{"gpt2", "activation_function", "gelu"}, {"bert", "hidden_act", "gelu_new"},
		{"roberta", "layer_norm_eps", 1e-12}, {"roberta", "pad_token_id", 0},
		{"gemma3-text", "query_pre_attn_scalar", 16}, {"gemma3-text", "sliding_window", 13},
		{"gemma3-text", "layer_types", []string{"full_attention", "sliding_attention", "sliding_attention", "sliding_attention"}},
		{"gemma3-text", "rope_scaling", map[string]any{"factor": 1}}, {"gemma3-text", "rope_scaling", map[string]any{"rope_theta": 40}},
		{"gemma3-text-v4", "query_pre_attn_scalar", 256}, {"gemma3-text-v4", "sliding_window_pattern", 3},
		{"gemma3-text-v4", "rope_theta", 50}, {"gemma3-text-v4", "rope_local_base_freq", 700}, {"gemma3-text-v4", "rope_scaling", nil},
	} {
		c.wantOtherAnswers(t)
	}
}

// find finds a model as an embedder if it cannot generate.
func find(t *testing.T, dir string) (*model.Stored, error) {
	c, err := model.ReadConfig(dir)
	if err != nil {
		return nil, err
	}
	ckpt, err := checkpoint.Open(dir)
	fixture.Must(t, err)
	t.Cleanup(func() { ckpt.Close() })
	if c.Headless {
		return model.FindEmbedder(c, ckpt)
	}
	return model.Find(c, ckpt)
}

func TestUnsupportedConfigsAreRefusedByName(t *testing.T) {
	type object = map[string]any
	for _, c := range []struct {
		name, key string
		value     any
		want      string // beside the key, if it is empty
	}{
		{"qwen2", "model_type", "qwen2_moe", `"qwen2_moe"`}, {"qwen2", "model_type", 7, ""},
		{"bert", "architectures", []string{"BertForTokenClassification"}, "BertForTokenClassification"},
		{"qwen3", "quantization_config", object{"quant_method": "fp8"}, `"fp8"`}, {"qwen3", "quantization", object{"bits": 4}, ""},
		{"qwen2", "dual_chunk_attention_config", object{"chunk_size": 8}, ""}, {"qwen3", "use_bidirectional_attention", true, ""},
		{"qwen2", "rope_scaling", object{"type": "longrope", "short_factor": []int{1}}, `"longrope"`},
		{"qwen2", "rope_scaling", object{"type": "default", "xdrope_section": []int{1, 2}}, "xdrope_section"},
		{"qwen2", "rope_scaling", object{"type": "yarn", "factor": -1}, `"yarn" are missing`},
		{"qwen3", "rope_scaling", object{"type": "yarn", "factor": 4}, "loses its rope_theta of 300"},
		{"qwen3", "rope_parameters", object{"full_attention": object{}}, "full_attention"},
		{"qwen3", "rope_parameters", object{"partial_rotary_factor": 0.5}, "partial_rotary_factor"},
		{"mistral", "partial_rotary_factor", 0.5, ""}, {"mistral", "sliding_window", 0, ""}, {"mistral", "head_dim", 5, ""},
		{"llama-biases", "sliding_window", 8, ""}, {"mistral", "is_causal", false, "sliding_window"},
		{"qwen3", "layer_types", []string{"full_attention", "linear_attention"}, "linear_attention"},
		{"qwen3", "layer_types", []string{"full_attention"}, ""}, {"qwen3", "use_sliding_window", false, "sliding_attention"},
		{"mixtral-fused", "layer_types", []string{"full_attention", "sliding_attention"}, ""},
		{"mixtral", "num_experts_per_tok", 5, ""}, {"mixtral", "num_local_experts", 2000, ""}, {"qwen3-moe", "decoder_sparse_step", 0, ""},
		{"qwen3-moe", "mlp_only_layers", nil, "layers.3.mlp.gate.weight"}, {"qwen3-moe-fused", "moe_intermediate_size", 4, "gate_up_proj"},
		{"llama-biases", "mlp_bias", false, "mlp.down_proj.bias"}, {"qwen3", "attention_bias", false, "k_proj.bias"},
		{"qwen3-embedder", "architectures", []string{"Qwen3ForCausalLM"}, "lm_head.weight"},
		{"gpt2", "scale_attn_by_inverse_layer_idx", true, ""}, {"gpt2", "scale_attn_weights", false, ""}, {"gpt2", "add_cross_attention", true, ""},
		{"gpt2", "activation_function", "relu", ""}, {"gpt2", "n_head", 0, ""}, {"gpt2", "n_embd", "wide", ""},
		{"bert", "position_embedding_type", "alibi", ""}, {"bert", "is_decoder", true, ""}, {"bert", "pruned_heads", object{"0": []int{1}}, ""},
		{"roberta", "pad_token_id", 127, ""}, {"roberta", "is_causal", true, ""},
		{"gemma3-text", "final_logit_softcapping", 30, ""}, {"gemma3-text", "attn_logit_softcapping", 50, ""},
		{"gemma3-text", "is_causal", false, ""},
		{"gemma3-text", "hidden_activation", "silu", ""}, {"gemma3-text", "query_pre_attn_scalar", 0, ""},
		{"gemma3-text", "query_pre_attn_scalar", "large", ""}, {"gemma3-text", "original_max_position_embeddings", 32, ""},
		{"gemma3-text", "rope_parameters", object{"rope_theta": 5}, `"rope_theta"`}, {"gemma3-text", "layer_types", []string{}, ""},
		{"gemma3-text-v4", "sliding_window_pattern", 0, ""}, {"gemma3", "text_config", nil, ""},
		{"gemma3", "quantization_config", object{"quant_method": "awq"}, `"awq"`}, {"gemma3", "tie_word_embeddings", false, "lm_head.weight"},
		{"gemma3", "architectures", []string{"Gemma3ForSequenceClassification"}, "Gemma3ForSequenceClassification"},
	} {
		if c.want == "" {
			c.want = c.key
		}
		// The folder's name must not satisfy the test.
		dir := changed(t, c.name, object{c.key: c.value})
		if _, err := find(t, dir); !strings.Contains(strings.ReplaceAll(fmt.Sprint(err), dir, ""), c.want) {
			t.Errorf("%s with %s %v: got %v, want an error with %s", c.name, c.key, c.value, err, c.want)
		}
	}
}

func TestEmbeddersRefuseWhatTheyCannotDo(t *testing.T) {
	for _, name := range []string{"bert", "qwen3-embedder"} {
		c, err := model.ReadConfig(modeltest.Dir(name))
		fixture.Must(t, err)
		if _, err := model.Find(c, nil); !strings.Contains(fmt.Sprint(err), "not generate") {
			t.Errorf("%s as a decoder: %v", name, err)
		}
	}
	c, err := model.ReadConfig(modeltest.Dir("roberta"))
	fixture.Must(t, err)
	fixture.Must(t, c.CheckTokens(make([]int32, 126)))
	for want, tokens := range map[string][]int32{"no tokens": nil, "at most 126": make([]int32, 127), "id 67": {67}, "id -1": {-1}, "padding": {0, 1}} {
		if err := c.CheckTokens(tokens); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%v: got %v, want an error with %s", tokens, err, want)
		}
	}
}

// A window as long as the context hides nothing, but its layers still rotate as local ones.
func TestGemmaKeepsLocalLayersWithoutAWindow(t *testing.T) {
	c, err := model.ReadConfig(changed(t, "gemma3-text", map[string]any{"sliding_window": modeltest.MaxContext}))
	fixture.Must(t, err)
	if slices.Max(c.Windows) != 0 || !slices.Equal(c.LocalLayers, []bool{true, false, true, true}) {
		t.Errorf("got windows %v and local layers %v", c.Windows, c.LocalLayers)
	}
}

func TestMultimodalGemmaIsReadUnderEitherNaming(t *testing.T) {
	for what, names := range map[string]*strings.Replacer{
		"as Transformers 5 holds it": strings.NewReplacer(
			"language_model.model.", "model.language_model.", "vision_tower.", "model.vision_tower.", "multi_modal_", "model.multi_modal_"),
		"with the tied weight as the head": strings.NewReplacer("language_model.model.embed_tokens", "language_model.lm_head"),
	} {
		dir := changed(t, "gemma3", nil)
		editWeights(t, dir, func(entries map[string]any, data []byte) []byte {
			for name, entry := range maps.Clone(entries) {
				delete(entries, name)
				entries[names.Replace(name)] = entry
			}
			return data
		})
		if err := exact.run(t, dir).MatchFloat32(); err != nil {
			t.Errorf("%s: %v", what, err)
		}
	}
}

func TestLayersAreGroupedByWindow(t *testing.T) {
	for name, want := range map[string][]model.CacheGroup{
		"mixtral": {{Layers: 2}},
		"mistral": {{Window: 11, Layers: 2}},
		"gemma3":  {{Layers: 1}, {Window: 37, Layers: 6}},
	} {
		s, err := find(t, modeltest.Dir(name))
		fixture.Must(t, err)
		var loaded []model.CacheGroup
		fixture.Must(t, exact.onRanks(t, func(d device.Device, g collective.Group) error {
			m, err := model.Load(s, d, g, model.Options{MaxRows: 1, MaxDraws: 1, LogitRows: 1})
			if err != nil {
				return err
			}
			for _, spec := range m.CacheSpecs() {
				loaded = append(loaded, model.CacheGroup{Window: spec.Window, Layers: spec.Layers})
			}
			return nil
		}))
		groups := s.CacheGroups()
		for i := range groups {
			groups[i].KV = model.KVShape{}
		}
		if !slices.Equal(groups, want) || !slices.Equal(loaded, want) {
			t.Errorf("%s: the config has groups %v and the decoder %v, want %v", name, s.CacheGroups(), loaded, want)
		}
	}
}

func TestYaRNExtendsTheContext(t *testing.T) {
	c, err := model.ReadConfig(changed(t, "qwen2", map[string]any{"rope_scaling": map[string]any{"type": "yarn", "factor": 4}}))
	if err != nil || c.Context != 4*128 {
		t.Fatalf("got a context of %d, and %v", c.Context, err)
	}
}

func TestTiedWeightsMayBeStoredAsTheHead(t *testing.T) {
	dir := changed(t, "qwen2", nil)
	path, name := filepath.Join(dir, checkpoint.SingleFile), `"model.embed_tokens.weight"`
	file, err := os.ReadFile(path)
	if !bytes.Contains(file, []byte(name)) {
		t.Fatalf("%s has no %s: %v", path, name, err)
	}
	file = bytes.Replace(file, []byte(name), fmt.Appendf(nil, "%-*s", len(name), `"lm_head.weight"`), 1)
	fixture.Must(t, os.WriteFile(path, file, 0o600))
	fixture.Must(t, exact.run(t, dir).MatchFloat32())
}
