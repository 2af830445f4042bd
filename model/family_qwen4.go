package model

import (
	"cmp"
	"slices"
)

const qwen4Defaults = `"vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16,
	"num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768, "intermediate_size": 12288`

// qwen4Text is Qwen3.5 with several residual streams in place of its norms, and with sparse attention.
func qwen4Text() family {
	family := qwen35Text()
	family.classes = []string{"Qwen4TextModel", "Qwen4ForCausalLM"}
	family.defaults = `{` + qwen4Defaults + `}`
	family.configure = func(f *configFile, c *Config) error { return configureQwen4(f, c, 16) }
	family.build = buildQwen4
	return family
}

// qwen4MoEText has experts in every layer, and n-grams before some. name starts its classes' names.
func qwen4MoEText(name string) family {
	family := qwen4Text()
	family.classes = []string{name + "TextModel", name + "ForCausalLM"}
	family.defaults = `{` + qwen4Defaults + `, "num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512,
		"decoder_sparse_step": 1, "norm_topk_prob": true}`
	family.configure = func(f *configFile, c *Config) error {
		if err := cmp.Or(f.refuseUnless("decoder_sparse_step", "1"), f.refuseUnless("mlp_only_layers", "[]"), configureQwen4(f, c, 4)); err != nil {
			return err
		}
		return cmp.Or(readQwenSharedExperts(f, c), f.readNGrams(c))
	}
	return family
}

func configureQwen4(f *configFile, c *Config, indexHeads int) error {
	c.QKVBias, c.OutBias = f.AttentionBias, f.AttentionBias
	for i, kind := range f.LayerTypes {
		if kind == "indexed_attention" { // which the published configs call full_attention
			f.LayerTypes[i] = fullAttention
		}
	}
	return cmp.Or(f.refuseUnless("attn_output_gate", "true"), configureLlama(f, c), f.readDeltaNet(c), f.readStreams(c), f.readIndex(c, indexHeads))
}

func buildQwen4(b *builder) stack {
	return stack{
		embedding: b.embedding(), layers: b.layers(qwen4Layer),
		lastStreams: b.streamMixer(b.root+"hyper_connection_mixer.", false), norm: b.identityNorm(),
	}
}

func qwen4Layer(b *builder, i int, in string) layer {
	l := layer{
		mixerStreams: b.streamMixer(in+"attn_hyper_connection.", true), mixer: residual{b.identityNorm(), qwen35Mixer(b, i, in)},
		ffnStreams: b.streamMixer(in+"mlp_hyper_connection.", true), ffn: residual{b.identityNorm(), qwenFFN(b, i, in)},
	}
	if turn := slices.Index(b.NGrams.Layers, i); turn >= 0 {
		l.mixerStreams.nGrams = b.nGrams(in+"ple.", turn)
	}
	return l
}
