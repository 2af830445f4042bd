package model

import "cmp"

// glm4MoE is GLM-4.5 to 4.7: Llama with RoPE on half of each head, and DeepSeek's experts after the first layers.
func glm4MoE() family {
	return family{
		classes: []string{"Glm4MoeModel", "Glm4MoeForCausalLM"},
		defaults: `{"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "num_key_value_heads": 8,
			"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "norm_topk_prob": true, "num_nextn_predict_layers": 1}`,
		keys:        map[string]string{"num_experts": "n_routed_experts"},
		modules:     llamaModules(),
		partialRoPE: true,
		configure:   configureGLM4MoE,
		build:       func(b *builder) stack { return llamaStack(b, glm4MoELayer) },
	}
}

func configureGLM4MoE(f *configFile, c *Config) error {
	var own struct {
		HeadNorm bool `json:"use_qk_norm"`
	}
	err := f.decode(&own)
	c.QKVBias, c.HeadNorm = f.AttentionBias, own.HeadNorm
	experts := deepSeekKeys{Shared: 1, Groups: 1, ChosenGroups: 1, Scale: 1, DenseLayers: 1}
	return cmp.Or(err, configureLlama(f, c), f.readWindows(c, noWindows), readDeepSeekExperts(f, c, experts))
}

func glm4MoELayer(b *builder, i int, in string) layer {
	spec := llamaAttention(b, i)
	if b.HeadNorm {
		spec.headNorm = rmsNorm
	}
	return llamaLayer(b, in, b.attention(in, spec), deepSeekFFN(b, i, in))
}
