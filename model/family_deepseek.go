package model

import "cmp"

// deepSeekV3 has latent attention, and experts after the first layers. R1 and Kimi K2 are the same network.
func deepSeekV3() family {
	return family{
		classes: []string{"DeepseekV3Model", "DeepseekV3ForCausalLM"},
		defaults: `{"max_position_embeddings": 4096, "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
			"norm_topk_prob": true, "num_nextn_predict_layers": 1}`,
		keys:    map[string]string{"num_experts": "n_routed_experts"},
		modules: llamaModules(),
		configure: configureDeepSeek(
			Latent{QueryRank: 1536, Rank: 512, Plain: 128, Rotated: 64, Value: 128},
			deepSeekKeys{Shared: 1, Groups: 8, ChosenGroups: 4, Scale: 2.5, DenseLayers: 3},
		),
		build: func(b *builder) stack {
			return llamaStack(b, func(b *builder, i int, in string) layer {
				return llamaLayer(b, in, b.latentAttention(in+"self_attn."), deepSeekFFN(b, i, in))
			})
		},
	}
}

// glm4MoELite is GLM-4.7-Flash, which differs in its defaults.
func glm4MoELite() family {
	family := deepSeekV3()
	family.classes = []string{"Glm4MoeLiteModel", "Glm4MoeLiteForCausalLM"}
	family.defaults = `{"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "num_experts": 64, "num_experts_per_tok": 4,
		"moe_intermediate_size": 1536, "norm_topk_prob": true, "num_nextn_predict_layers": 1}`
	family.configure = configureDeepSeek(
		Latent{QueryRank: 768, Rank: 512, Plain: 192, Rotated: 64, Value: 256},
		deepSeekKeys{Shared: 1, Groups: 1, ChosenGroups: 1, Scale: 1.8, DenseLayers: 1},
	)
	return family
}

func configureDeepSeek(latent Latent, experts deepSeekKeys) func(*configFile, *Config) error {
	return func(f *configFile, c *Config) error {
		return cmp.Or(f.readLatent(c, latent), readDeepSeekExperts(f, c, experts))
	}
}

func deepSeekFFN(b *builder, i int, in string) block {
	if b.Experts.in(i) {
		return b.moe(in+"mlp.", deepSeekMoE())
	}
	return b.mlp(in+"mlp.", llamaMLP())
}
