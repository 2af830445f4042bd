package model

import "cmp"

const qwenVLDefaults = `"max_position_embeddings": 128000, "rope_theta": 500000`

// qwen3VL is Qwen3 beside a vision tower. Its RoPE has three axes, which in text all hold the token's position.
func qwen3VL() family {
	return withQwenVision(family{
		classes:   []string{"Qwen3VLTextModel"},
		defaults:  `{` + qwenVLDefaults + `, "head_dim": 128}`,
		modules:   llamaModules(),
		configure: configureQwen3VL,
		build:     buildQwen3,
	}, "Qwen3VL")
}

// qwen3VLMoE is qwen3VL with experts, whose shares always add up to 1.
func qwen3VLMoE() family {
	family := withQwenVision(qwen3MoE(), "Qwen3VLMoe")
	family.classes = family.classes[:2] // it has no class for text alone
	family.defaults = `{` + qwenVLDefaults + `, "num_experts_per_tok": 4, "decoder_sparse_step": 1}`
	family.configure = func(f *configFile, c *Config) error {
		f.Renormalize = true
		return cmp.Or(configureQwen3VL(f, c), readQwenExperts(f, c))
	}
	return family
}

func configureQwen3VL(f *configFile, c *Config) error {
	c.QKVBias, c.OutBias = f.AttentionBias, f.AttentionBias
	f.Window = nil // Transformers reads none
	return cmp.Or(configureLlama(f, c), f.readWindows(c, noWindows))
}

// withQwenVision puts a text family beside Qwen's vision tower, which text does not pass through. name starts its classes' names.
func withQwenVision(text family, name string) family {
	text.classes = append([]string{name + "Model", name + "ForConditionalGeneration"}, text.classes[1:]...)
	text.nested = true
	text.modules.roots = []string{"model.language_model.", "language_model.", "model."}
	text.modules.skipped = []string{"model.visual.", "visual."}
	return text
}
