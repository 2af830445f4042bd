package model_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/model"
	"lockstep/model/modeltest"
	"lockstep/test/fixture"
)

// changedText is changed for the keys of a text_config, if the checkpoint has one.
func changedText(t *testing.T, name string, changes map[string]any) string {
	data, err := os.ReadFile(filepath.Join(modeltest.Dir(name), "config.json"))
	fixture.Must(t, err)
	var config struct {
		Text map[string]any `json:"text_config"`
	}
	fixture.Must(t, json.Unmarshal(data, &config))
	if config.Text == nil {
		return changed(t, name, changes)
	}
	maps.Copy(config.Text, changes)
	return changed(t, name, map[string]any{"text_config": config.Text})
}

func gemma4RoPE(share, globalTheta, localTheta float64) map[string]any {
	return map[string]any{
		"full_attention":    map[string]any{"rope_type": "proportional", "partial_rotary_factor": share, "rope_theta": globalTheta},
		"sliding_attention": map[string]any{"rope_theta": localTheta},
	}
}

func TestGemmaReferencesCatchMisreadKeys(t *testing.T) {
	for _, c := range []struct {
		name, key string
		value     any
	}{
		{"gemma2", "attn_logit_softcapping", 50}, {"gemma2", "final_logit_softcapping", 30}, {"gemma2", "query_pre_attn_scalar", 10},
		{"gemma2", "sliding_window", 13}, {"gemma2", "layer_types", []string{"full_attention", "sliding_attention"}},
		{"gemma4-unified", "final_logit_softcapping", nil}, {"gemma4-unified", "sliding_window", 13},
		{"gemma4-unified", "rope_parameters", gemma4RoPE(1, 90, 40)}, {"gemma4-unified", "rope_parameters", gemma4RoPE(0.25, 40, 40)},
		{"gemma4-unified", "rope_parameters", gemma4RoPE(0.25, 90, 90)},
		{"gemma4-moe", "top_k_experts", 3}, {"gemma4-small", "rms_norm_eps", 1e-6 / 20},
	} {
		if exact.run(t, changedText(t, c.name, map[string]any{c.key: c.value})).MatchFloat32() == nil {
			t.Errorf("%s still matches with %s %v", c.name, c.key, c.value)
		}
	}
}

// eachBF16 changes every number of bfloat16 tensors.
func eachBF16(change func(float32) float32) func([]storedTensor) {
	return func(tensors []storedTensor) {
		for _, t := range tensors {
			values := make([]float32, len(t.data)/2)
			device.Widen(values, t.data, device.BF16)
			for i, v := range values {
				values[i] = change(v)
			}
			device.Narrow(t.data, values, device.BF16)
		}
	}
}

// pairWithinFirstQuarter moves the partners that dimensions 0 and 1 have in a partial RoPE to where a proportional one has them, in heads of 16.
func pairWithinFirstQuarter(tensors []storedTensor) {
	for _, t := range tensors {
		row := len(t.data) / t.Shape[0]
		for head := range slices.Chunk(t.data, 16*row) {
			exchange([]storedTensor{{data: head[2*row : 4*row]}, {data: head[8*row : 10*row]}})
		}
	}
}

func TestGemmaReferencesCatchMisreadWeights(t *testing.T) {
	one := eachBF16(func(float32) float32 { return 1 })
	for _, m := range []misreading{
		{"norms that scale by 1+w", "gemma4-unified", `norm\.weight$`, shift(1)},
		{"scores over the root of the head size", "gemma4-unified", `\.1\.self_attn\.q_norm`, eachBF16(func(w float32) float32 { return w / 4 })},
		{"no layer_scalar", "gemma4-unified", `layer_scalar$`, one},
		{"no scales of experts", "gemma4-moe", `per_expert_scale$`, one},
		{"no scale of the router", "gemma4-moe", `router\.scale$`, one},
		{"one norm before the MLP and the experts", "gemma4-moe", `\.0\.pre_feedforward_layernorm`, exchange},
		{"RoPE's pairs within the first quarter", "gemma4-small", `\.[24]\.self_attn\.[qk]_`, pairWithinFirstQuarter},
		{"a sharing layer's stored keys", "gemma4-small", `\.[13]\.self_attn\.k_proj`, exchange},
		{"another layer's input", "gemma4-small", `embed_tokens_per_layer`, roll(1)},
	} {
		if exact.run(t, m.apply(t, filepath.Join("..", "families", m.folders))).MatchFloat32() == nil {
			t.Errorf("%s still matches with %s", m.folders, m.name)
		}
	}
}

func TestUnsupportedGemmaConfigsAreRefusedByName(t *testing.T) {
	type object = map[string]any
	for _, c := range []struct {
		name, key string
		value     any
		want      string // beside the key, if it is empty
	}{
		{"gemma2", "attn_logit_softcapping", 0, ""}, {"gemma2", "final_logit_softcapping", "30", ""}, {"gemma2", "use_bidirectional_attention", true, ""},
		{"gemma4-small", "use_bidirectional_attention", "all", ""}, {"gemma4-small", "rope_scaling", object{"factor": 2}, ""},
		{"gemma4-small", "num_kv_shared_layers", 3, ""}, {"gemma4-small", "num_kv_shared_layers", 5, ""}, {"gemma4-small", "num_kv_shared_layers", -1, ""},
		{"gemma4-small", "vocab_size_per_layer_input", 60, ""}, {"gemma4-small", "hidden_size_per_layer_input", -1, ""},
		{"gemma4-small", "hidden_size_per_layer_input", 0, "embed_tokens_per_layer"}, {"gemma4-small", "use_double_wide_mlp", false, "layers.3.mlp"},
		{"gemma4-small", "global_head_dim", 15, ""}, {"gemma4-small", "layer_types", []string{"full_attention"}, ""},
		{"gemma4-small", "rope_parameters", gemma4RoPE(0, 90, 40), "partial_rotary_factor"},
		{"gemma4-small", "per_layer_config", object{"2": object{"head_dim": 16}}, "varies layers"},
		{"gemma4-moe", "num_global_key_value_heads", 3, ""}, {"gemma4-moe", "top_k_experts", 6, ""}, {"gemma4-moe", "enable_moe_block", false, "experts"},
		{"gemma4-unified", "enable_moe_block", true, ""}, {"gemma4-unified", "hidden_size_per_layer_input", 4, ""},
		{"gemma4-text", "per_layer_config", object{"1": object{"sliding_window": 3}}, "sliding_window"},
		{"gemma4-text", "per_layer_config", object{"2": object{}}, `no layer "2"`},
	} {
		if c.want == "" {
			c.want = c.key
		}
		dir := changedText(t, c.name, object{c.key: c.value})
		if _, err := find(t, dir); !strings.Contains(strings.ReplaceAll(fmt.Sprint(err), dir, ""), c.want) {
			t.Errorf("%s with %s %v: got %v, want an error with %s", c.name, c.key, c.value, err, c.want)
		}
	}
}

func TestLayersThatShareKeysAndValuesTakeNoCache(t *testing.T) {
	c, err := model.ReadConfig(modeltest.Dir("gemma4-small"))
	fixture.Must(t, err)
	want := []model.CacheGroup{{Layers: 1, KV: model.KVShape{Heads: 2, Dim: 16}}, {Window: 12, Layers: 2, KV: model.KVShape{Heads: 2, Dim: 8}}}
	if got := c.CacheGroups(); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

// watchedDevice notes the rows of the tables that it loads, and of its products.
type watchedDevice struct {
	device.Device
	tableRows    int
	productsRows []int
}

func (d *watchedDevice) Load(l device.Linear) (device.Weight, error) {
	if l.EmbedOnly {
		d.tableRows += l.Parts[0].Rows
	}
	return d.Device.Load(l)
}

func (d *watchedDevice) MatMul(dst, x device.Tensor, w device.Weight) {
	d.productsRows = append(d.productsRows, x.Rows)
	d.Device.MatMul(dst, x, w)
}

func TestSmallGemmaDividesItsTablesAndSparesSharingLayersThePrompt(t *testing.T) {
	const ranks, prompt = 4, 20
	s, err := find(t, modeltest.Dir("gemma4-small"))
	fixture.Must(t, err)
	fixture.Must(t, setup{ranks: ranks}.onRanks(t, func(d device.Device, g collective.Group) error {
		watched := &watchedDevice{Device: d}
		m, err := model.LoadEmbedder(s, watched, g, model.Options{MaxRows: prompt, MaxDraws: 1})
		if err != nil {
			return err
		}
		if watched.tableRows == 0 || watched.tableRows > s.Vocab {
			t.Errorf("rank %d holds %d rows of two tables of %d", g.Rank(), watched.tableRows, s.Vocab)
		}
		m.Embed([][]int32{make([]int32, prompt)}, device.PoolLast)
		// Each layer has six products: two for attention, two for its MLP and two for its input.
		if last := watched.productsRows[len(watched.productsRows)-6*s.SharedKVLayers:]; slices.Max(last) != 1 {
			t.Errorf("the layers that share keys and values multiply %v rows", last)
		}
		return nil
	}))
}

func TestGemma4GivesTheSameBitsWithLessPrecision(t *testing.T) {
	for _, name := range []string{"gemma4-small", "gemma4-moe"} {
		full := setup{}.run(t, modeltest.Dir(name))
		for _, precision := range []map[string]any{{"fp8_cache": true, "pooled": nil}, {"quantization": "int8"}, {"quantization": "fp8"}} {
			dir := fixture.Copy(t, filepath.Join("families", name), "reference.json", precision)
			one, three := setup{}.run(t, dir), setup{ranks: 3, Options: modeltest.Options{Chunk: 13}}.run(t, dir)
			if !slices.Equal(one.Logprobs, three.Logprobs) || slices.Equal(one.Logprobs, full.Logprobs) {
				t.Errorf("%s with %v must differ from full precision, and not between ranks", name, precision)
			}
		}
	}
}
