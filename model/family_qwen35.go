package model

import (
	"cmp"
	"errors"
)

const qwen35Defaults = `"num_attention_heads": 16, "head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25`

// A model with experts in every layer makes no use of intermediate_size, but every config needs one.
const qwen35ExpertDefaults = qwen35Defaults + `, "hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 2,
	"moe_intermediate_size": 512, "decoder_sparse_step": 1, "norm_topk_prob": true`

// qwen35Text is Qwen3.5, and so 3.6 and 3.8. Most of its layers have Gated DeltaNet, and the others gated attention.
func qwen35Text() family {
	modules := llamaModules()
	modules.roots = append(modules.roots, "model.language_model.")
	return family{
		classes: []string{"Qwen3_5TextModel", "Qwen3_5ForCausalLM"},
		defaults: `{` + qwen35Defaults + `, "vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288,
			"num_hidden_layers": 32, "num_key_value_heads": 4}`,
		modules:     modules,
		partialRoPE: true,
		configure:   configureQwen35,
		build:       buildQwen35,
	}
}

// qwen35MoEText has experts in every layer, beside one that every token passes through.
func qwen35MoEText() family {
	family := qwen35Text()
	family.classes = []string{"Qwen3_5MoeTextModel", "Qwen3_5MoeForCausalLM"}
	family.defaults = `{` + qwen35ExpertDefaults + `, "vocab_size": 248320, "num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8}`
	family.configure = func(f *configFile, c *Config) error {
		// Transformers ignores these three keys here, and other engines follow them.
		return cmp.Or(
			f.refuseUnless("norm_topk_prob", "true"), f.refuseUnless("decoder_sparse_step", "1"), f.refuseUnless("mlp_only_layers", "[]"),
			configureQwen35Experts(f, c),
		)
	}
	return family
}

// qwen3Next came before Qwen3.5. It may have layers without experts, and stores DeltaNet's inputs in another way.
func qwen3Next() family {
	family := qwen35Text()
	family.classes = []string{"Qwen3NextModel", "Qwen3NextForCausalLM"}
	family.defaults = `{` + qwen35ExpertDefaults + `, "vocab_size": 151936, "num_hidden_layers": 48, "num_experts": 512, "num_experts_per_tok": 10}`
	family.configure = configureQwen35Experts
	return family
}

func configureQwen35(f *configFile, c *Config) error {
	c.QKVBias, c.OutBias = f.AttentionBias, f.AttentionBias
	if err := cmp.Or(f.refuseUnless("attn_output_gate", "true"), configureLlama(f, c), f.readDeltaNet(c)); err != nil {
		return err
	}
	if c.DeltaNet.SigmoidGate {
		return errors.New(`output_gate_type "sigmoid" is not supported in this family, for which Transformers always uses SiLU`)
	}
	return nil
}

func configureQwen35Experts(f *configFile, c *Config) error {
	return cmp.Or(configureQwen35(f, c), readQwenSharedExperts(f, c))
}

func readQwenSharedExperts(f *configFile, c *Config) error {
	own := struct {
		Shared int `json:"shared_expert_intermediate_size"`
	}{Shared: 512}
	if err := cmp.Or(f.decode(&own), readQwenExperts(f, c)); err != nil || c.Experts.Count == 0 {
		return err
	}
	c.Experts.Shared = own.Shared
	return f.checkSize("shared_expert_intermediate_size", own.Shared, maxDimension)
}

func buildQwen35(b *builder) stack {
	return stack{embedding: b.embedding(), layers: b.layers(qwen35Layer), norm: b.norm(b.root+"norm", offsetRMSNorm)}
}

func qwen35Layer(b *builder, i int, in string) layer {
	return layer{
		mixer: residual{b.norm(in+"input_layernorm", offsetRMSNorm), qwen35Mixer(b, i, in)},
		ffn:   residual{b.norm(in+"post_attention_layernorm", offsetRMSNorm), qwenFFN(b, i, in)},
	}
}

func qwen35Mixer(b *builder, i int, in string) block {
	if b.Windows[i] == NoAttention {
		return b.deltaNet(in + "linear_attn.")
	}
	spec := llamaAttention(b, i)
	spec.gated, spec.headNorm, spec.indexer = true, offsetRMSNorm, "self_attn.indexer."
	return b.attention(in, spec)
}
