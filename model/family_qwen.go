package model

import (
	"cmp"
	"slices"
)

const qwenDefaults = `"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28`

// qwen2 is Llama with biases on the queries, keys and values.
func qwen2() family {
	return family{
		classes:  []string{"Qwen2Model", "Qwen2ForCausalLM"},
		defaults: `{` + qwenDefaults + `}`,
		modules:  llamaModules(),
		configure: func(f *configFile, c *Config) error {
			c.QKVBias = true
			return cmp.Or(configureLlama(f, c), f.readWindows(c, switchedByLayers))
		},
		build: buildLlama,
	}
}

// qwen3 is Llama with a norm of each query and key.
func qwen3() family {
	return family{
		classes:  []string{"Qwen3Model", "Qwen3ForCausalLM"},
		defaults: `{` + qwenDefaults + `, "head_dim": 128}`,
		modules:  llamaModules(),
		configure: func(f *configFile, c *Config) error {
			c.QKVBias, c.OutBias = f.AttentionBias, f.AttentionBias
			return cmp.Or(configureLlama(f, c), f.readWindows(c, switchedByLayers))
		},
		build: buildQwen3,
	}
}

// qwen3MoE is Qwen3 with experts in some or all layers.
func qwen3MoE() family {
	return family{
		classes:  []string{"Qwen3MoeModel", "Qwen3MoeForCausalLM"},
		defaults: `{` + qwenDefaults + `, "num_experts_per_tok": 8, "decoder_sparse_step": 1}`,
		keys:     map[string]string{"num_experts": "num_local_experts"},
		modules:  llamaModules(),
		configure: func(f *configFile, c *Config) error {
			c.QKVBias, c.OutBias = f.AttentionBias, f.AttentionBias
			return cmp.Or(configureLlama(f, c), f.readWindows(c, switchedWindows), readQwenExperts(f, c))
		},
		build: buildQwen3,
	}
}

func readQwenExperts(f *configFile, c *Config) error {
	if err := f.checkSize("decoder_sparse_step", f.SparseStep, maxLayers); err != nil {
		return err
	}
	sparse := make([]bool, c.Layers)
	for i := range sparse {
		sparse[i] = (i+1)%f.SparseStep == 0 && !slices.Contains(f.DenseLayers, i)
	}
	if !slices.Contains(sparse, true) {
		return nil
	}
	if !slices.Contains(sparse, false) {
		c.Intermediate = 0
	}
	c.Experts = Experts{Count: f.Experts, Chosen: f.Chosen, Intermediate: f.ExpertIntermediate, Renormalize: f.Renormalize, Layers: sparse}
	return f.checkExperts(c.Experts)
}

func buildQwen3(b *builder) stack {
	return llamaStack(b, func(b *builder, i int, in string) layer {
		spec := llamaAttention(b, i)
		spec.headNorm = rmsNorm
		return llamaLayer(b, in, b.attention(in, spec), qwenFFN(b, i, in))
	})
}

func qwenFFN(b *builder, i int, in string) block {
	if b.Experts.in(i) {
		return b.moe(in+"mlp.", qwenMoE())
	}
	return b.mlp(in+"mlp.", llamaMLP())
}
