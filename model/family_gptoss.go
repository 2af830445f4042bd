package model

import (
	"cmp"
	"fmt"
	"slices"

	"lockstep/device"
)

// gptOSS is Llama with attention sinks, a window in every other layer, and experts that have biases and a clamped gate.
func gptOSS() family {
	return family{
		classes: []string{"GptOssModel", "GptOssForCausalLM"},
		defaults: `{"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 150000, "head_dim": 64, "num_key_value_heads": 8,
			"sliding_window": 128, "attention_bias": true, "num_experts": 128, "num_experts_per_tok": 4}`,
		keys:      map[string]string{"num_experts": "num_local_experts"},
		modules:   llamaModules(),
		configure: configureGPTOSS,
		build:     func(b *builder) stack { return llamaStack(b, gptOSSLayer) },
	}
}

func configureGPTOSS(f *configFile, c *Config) error {
	c.QKVBias, c.OutBias = f.AttentionBias, f.AttentionBias
	c.Activation = device.GatedClampedSiLU // whatever hidden_act says
	// A softmax of the chosen logits is that of all, renormalised.
	c.Experts = Experts{
		Count: f.Experts, Chosen: f.Chosen, Intermediate: f.Intermediate,
		Renormalize: true, Layers: slices.Repeat([]bool{true}, c.Layers),
	}
	c.Intermediate = 0
	if f.LayerTypes == nil {
		f.LayerTypes = everyNthLayerFull(c.Layers, 2)
	}
	if len(f.Scaling) == 0 && f.RoPEParameters == nil {
		f.Scaling = map[string]any{"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": false}
	}
	return cmp.Or(
		f.refuseUnless("swiglu_limit", fmt.Sprint(device.ClampedLimit)), f.refuseUnless("swiglu_alpha", fmt.Sprint(device.ClampedSlope)),
		f.readRotary(c), f.readWindows(c, windowsByType), f.checkExperts(c.Experts),
	)
}

func gptOSSLayer(b *builder, i int, in string) layer {
	spec := llamaAttention(b, i)
	spec.sinks = "self_attn.sinks"
	experts := moeSpec{router: "router", experts: "experts.", alternating: true, biases: true}
	return llamaLayer(b, in, b.attention(in, spec), b.moe(in+"mlp.", experts))
}
