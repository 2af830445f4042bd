package model

import "cmp"

// gpt2 learns its positions, centres its norms, gives every module a bias, and has no gate.
func gpt2() family {
	return family{
		classes:  []string{"GPT2Model", "GPT2LMHeadModel"},
		defaults: `{"max_position_embeddings": 1024, "hidden_act": "gelu_new", "rms_norm_eps": 1e-5, "tie_word_embeddings": true}`,
		keys: map[string]string{
			"num_hidden_layers": "n_layer", "hidden_size": "n_embd", "intermediate_size": "n_inner", "num_attention_heads": "n_head",
			"max_position_embeddings": "n_positions", "hidden_act": "activation_function", "rms_norm_eps": "layer_norm_epsilon",
		},
		mlpRatio: 4,
		modules:  modules{roots: []string{"transformer."}, embedding: "wte", layers: "h.", transposed: true},
		configure: func(f *configFile, c *Config) error {
			c.QKVBias, c.OutBias, c.MLPBias = true, true, true
			return cmp.Or(f.readGELU(c), f.readWindows(c, noWindows))
		},
		build: buildGPT2,
	}
}

func buildGPT2(b *builder) stack {
	tokens := b.embedding()
	tokens.Positions, _ = b.learnedPositions(b.root+"wpe", "")
	return stack{embedding: tokens, layers: b.layers(gpt2Layer), norm: b.norm(b.root+"ln_f", layerNorm)}
}

func gpt2Layer(b *builder, _ int, in string) layer {
	return layer{
		mixer: residual{b.norm(in+"ln_1", layerNorm), b.attention(in, attentionSpec{qkv: "attn.c_attn", out: "attn.c_proj"})},
		ffn:   residual{b.norm(in+"ln_2", layerNorm), b.mlp(in+"mlp.", mlpModules{up: "c_fc", down: "c_proj"})},
	}
}
