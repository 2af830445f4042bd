package model

import (
	"cmp"

	"lockstep/device"
)

// phi3 is also Phi-4: Llama with fused projections, and a RoPE that may be partial or long.
func phi3() family {
	return family{
		classes:     []string{"Phi3Model", "Phi3ForCausalLM"},
		defaults:    `{"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}`,
		modules:     llamaModules(),
		partialRoPE: true,
		configure: func(f *configFile, c *Config) error {
			c.Activation = device.GatedSiLU
			err := cmp.Or(f.checkActivation("silu", "swish"), f.readLongRoPE(c), f.readWindows(c, allWindows))
			c.Context = min(c.Context, cmp.Or(c.LongRoPE.OriginalContext, c.Context))
			return err
		},
		build: func(b *builder) stack { return llamaStack(b, phi3Layer) },
	}
}

func phi3Layer(b *builder, i int, in string) layer {
	spec := llamaAttention(b, i)
	spec.qkv = "self_attn.qkv_proj"
	return llamaLayer(b, in, b.attention(in, spec), b.mlp(in+"mlp.", mlpModules{gateUp: "gate_up_proj", down: "down_proj"}))
}
