package model

import (
	"cmp"

	"lockstep/device"
)

func llama() family {
	return family{
		classes:  []string{"LlamaModel", "LlamaForCausalLM"},
		defaults: `{"max_position_embeddings": 2048}`,
		modules:  llamaModules(),
		configure: func(f *configFile, c *Config) error {
			c.QKVBias, c.OutBias = f.AttentionBias, f.AttentionBias
			c.MLPBias = f.MLPBias
			return cmp.Or(configureLlama(f, c), f.readWindows(c, noWindows))
		},
		build: buildLlama,
	}
}

func buildLlama(b *builder) stack { return llamaStack(b, denseLlamaLayer) }

func denseLlamaLayer(b *builder, i int, in string) layer {
	return llamaLayer(b, in, b.attention(in, llamaAttention(b, i)), b.mlp(in+"mlp.", llamaMLP()))
}

// Most decoders descend from Llama, and use the rest of this file too.

// configureLlama reads the gated SiLU and the rotary positions.
func configureLlama(f *configFile, c *Config) error {
	c.Activation = device.GatedSiLU
	return cmp.Or(f.checkActivation("silu", "swish"), f.readRotary(c))
}

func llamaModules() modules {
	return modules{roots: []string{"model."}, embedding: "embed_tokens", layers: "layers."}
}

func llamaStack(b *builder, buildLayer func(b *builder, i int, in string) layer) stack {
	return stack{embedding: b.embedding(), layers: b.layers(buildLayer), norm: b.norm(b.root+"norm", rmsNorm)}
}

func llamaLayer(b *builder, in string, mixer, ffn block) layer {
	return layer{
		mixer: residual{b.norm(in+"input_layernorm", rmsNorm), mixer},
		ffn:   residual{b.norm(in+"post_attention_layernorm", rmsNorm), ffn},
	}
}

func llamaAttention(b *builder, i int) attentionSpec {
	rope := b.RoPE
	if b.LocalLayers != nil && b.LocalLayers[i] {
		rope = b.LocalRoPE
	}
	return attentionSpec{
		q: "self_attn.q_proj", k: "self_attn.k_proj", v: "self_attn.v_proj", out: "self_attn.o_proj",
		qNorm: "self_attn.q_norm", kNorm: "self_attn.k_norm",
		rope: rope, window: b.Windows[i], scale: b.ScoreScale,
	}
}

func llamaMLP() mlpModules { return mlpModules{gate: "gate_proj", up: "up_proj", down: "down_proj"} }
