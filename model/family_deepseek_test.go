package model_test

import (
	"path/filepath"
	"testing"
)

func TestReferencesCatchMisreadLatentAttention(t *testing.T) {
	yarn := func(mscale, allDim float64) map[string]any {
		return map[string]any{
			"rope_type": "yarn", "rope_theta": 300, "factor": 4, "original_max_position_embeddings": 32,
			"beta_fast": 1, "beta_slow": 1, "mscale": mscale, "mscale_all_dim": allDim, "attention_factor": 1.0768,
		}
	}
	for _, c := range []keyChange{
		{"deepseek-v3", "rope_interleave", false}, {"glm4-moe-lite", "rope_interleave", true}, {"deepseek-v3", "rope_interleave", nil},
		{"kimi-k2", "rope_parameters", yarn(1.2, 0)}, // which changes only the scale of the scores
		{"deepseek-v3", "routed_scaling_factor", 1}, {"deepseek-v3", "topk_group", 4}, {"glm4-moe-lite", "rms_norm_eps", 1e-6},
	} {
		c.wantOtherAnswers(t)
	}
	for _, m := range []misreading{
		{"the rotated part of the key first", "deepseek-v3", `kv_a_proj`, roll(0)},
		{"all keys before all values", "glm4-moe-lite", `kv_b_proj`, regroup(4, 7)},
		{"a latent's norm that scales by 1+w", "deepseek-v3", `kv_a_layernorm`, shift(1)},
		{"another expert's bias", "kimi-k2", `correction_bias`, roll(0)},
	} {
		if exact.run(t, m.apply(t, filepath.Join("..", "families", m.folders))).MatchFloat32() == nil {
			t.Errorf("%s still matches with %s", m.folders, m.name)
		}
	}
}

func TestUnsupportedLatentConfigsAreRefusedByName(t *testing.T) {
	for key, values := range map[string][]any{
		"kv_lora_rank": {0, 13, "wide"}, "q_lora_rank": {0}, "qk_nope_head_dim": {5}, "qk_rope_head_dim": {0, 7}, "v_head_dim": {1 << 20},
		"num_key_value_heads": {1}, "moe_layer_freq": {2}, "is_causal": {false}, "sliding_window": {8}, "partial_rotary_factor": {0.5},
		"mlp_layer_types": {[]string{"dense"}, []string{"dense", "sparse", "hashed"}},
	} {
		for _, value := range values {
			keyChange{"deepseek-v3", key, value}.wantRefusal(t)
		}
	}
}
