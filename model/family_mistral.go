package model

import (
	"cmp"
	"slices"
)

// mistral is Llama with sliding windows.
func mistral(class string) family {
	return family{
		classes:  []string{class + "Model", class + "ForCausalLM"},
		defaults: `{"max_position_embeddings": 131072, "sliding_window": 4096}`,
		modules:  llamaModules(),
		configure: func(f *configFile, c *Config) error {
			return cmp.Or(configureLlama(f, c), f.readWindows(c, windowsByType))
		},
		build: buildLlama,
	}
}

// mixtral is Mistral with experts in every layer.
func mixtral() family {
	return family{
		classes:   []string{"MixtralModel", "MixtralForCausalLM"},
		defaults:  `{"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2}`,
		keys:      map[string]string{"num_experts": "num_local_experts"},
		modules:   llamaModules(),
		configure: configureMixtral,
		build:     func(b *builder) stack { return llamaStack(b, mixtralLayer) },
	}
}

func configureMixtral(f *configFile, c *Config) error {
	c.Experts = Experts{
		Count: f.Experts, Chosen: f.Chosen, Intermediate: f.Intermediate,
		Renormalize: true, Layers: slices.Repeat([]bool{true}, c.Layers),
	}
	c.Intermediate = 0
	return cmp.Or(configureLlama(f, c), f.readWindows(c, allWindows), f.checkExperts(c.Experts))
}

func mixtralLayer(b *builder, i int, in string) layer {
	experts := in + "block_sparse_moe."
	if b.hasLinear(in + "mlp.gate") { // as Transformers 5 holds them
		experts = in + "mlp."
	}
	spec := moeSpec{router: "gate", experts: "experts.", expert: mlpModules{gate: "w1", up: "w3", down: "w2"}}
	return llamaLayer(b, in, b.attention(in, llamaAttention(b, i)), b.moe(experts, spec))
}
