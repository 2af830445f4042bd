package model

import (
	"cmp"

	"lockstep/device"
)

const olmoDefaults = `"max_position_embeddings": 2048, "rms_norm_eps": 1e-5`

// olmo2 has a norm after each block and none before it, and normalises queries and keys across all heads.
func olmo2() family {
	return family{
		classes:  []string{"Olmo2Model", "Olmo2ForCausalLM"},
		defaults: `{` + olmoDefaults + `}`,
		modules:  llamaModules(),
		configure: func(f *configFile, c *Config) error {
			c.QKVBias, c.OutBias = f.AttentionBias, f.AttentionBias
			return cmp.Or(configureLlama(f, c), f.readWindows(c, noWindows))
		},
		build: func(b *builder) stack { return llamaStack(b, olmoLayer) },
	}
}

// olmo3 is olmo2 in which three layers of four have a sliding window, and a RoPE that is not scaled.
func olmo3() family {
	family := olmo2()
	family.classes = []string{"Olmo3Model", "Olmo3ForCausalLM"}
	family.defaults = `{` + olmoDefaults + `, "rope_theta": 500000, "sliding_window": 4096}`
	family.configure = func(f *configFile, c *Config) error {
		if f.LayerTypes == nil {
			f.LayerTypes = everyNthLayerFull(c.Layers, 4)
		}
		c.Activation = device.GatedSiLU
		c.QKVBias, c.OutBias = f.AttentionBias, f.AttentionBias
		// Transformers gives the sliding layers this theta whatever a top-level rope_theta says.
		return cmp.Or(f.checkActivation("silu", "swish"), f.readRotaryByLayerType(c, 500000), f.readWindows(c, windowsByType))
	}
	return family
}

func olmoLayer(b *builder, i int, in string) layer {
	spec := llamaAttention(b, i)
	spec.headNorm, spec.acrossHeads = rmsNorm, true
	return layer{
		mixer: residual{b.identityNorm(), b.postNorm(b.attention(in, spec), b.norm(in+"post_attention_layernorm", rmsNorm))},
		ffn:   residual{b.identityNorm(), b.postNorm(b.mlp(in+"mlp.", llamaMLP()), b.norm(in+"post_feedforward_layernorm", rmsNorm))},
	}
}
