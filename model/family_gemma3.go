package model

import "cmp"

// gemma3Text is Gemma 2 with a norm of each query and key in place of the soft caps.
// Most of its layers are local: they see a sliding window, and have a RoPE of their own.
// With use_bidirectional_attention it is an encoder, such as EmbeddingGemma.
func gemma3Text() family {
	return family{
		classes: []string{"Gemma3TextModel", "Gemma3ForCausalLM"},
		defaults: `{` + gemmaDefaults + `, "vocab_size": 262208, "num_hidden_layers": 26, "max_position_embeddings": 131072,
			"rope_theta": 1e6, "sliding_window": 4096}`,
		keys:      map[string]string{"hidden_act": "hidden_activation"},
		modules:   llamaModules(),
		needsBOS:  true,
		wideRange: true,
		follows:   []string{"use_bidirectional_attention"},
		configure: configureGemma3,
		build:     buildGemma3,
	}
}

// gemma3 is gemma3Text beside a vision tower, which text does not pass through.
func gemma3() family {
	family := gemma3Text()
	family.classes = []string{"Gemma3Model", "Gemma3ForConditionalGeneration"}
	family.nested, family.follows = true, nil
	family.modules.roots = []string{"language_model.model.", "model.language_model.", "language_model."}
	family.modules.headRoot = "language_model."
	family.modules.skipped = []string{"vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector."}
	return family
}

func configureGemma3(f *configFile, c *Config) error {
	own := struct {
		Bidirectional bool `json:"use_bidirectional_attention"`

		// Transformers 4 has these two in place of layer_types and rope_parameters.
		Pattern    int     `json:"sliding_window_pattern"` // each this many layers end with a global one
		LocalTheta float64 `json:"rope_local_base_freq"`
	}{Pattern: 6, LocalTheta: 10000}
	if err := cmp.Or(f.decode(&own), f.checkSize("sliding_window_pattern", own.Pattern, maxLayers)); err != nil {
		return err
	}
	if f.LayerTypes == nil {
		f.LayerTypes = everyNthLayerFull(c.Layers, own.Pattern)
	}
	windows := windowsByType
	if own.Bidirectional {
		c.Bidirectional, windows = true, centredByType
	}
	return cmp.Or(
		configureGemma(f, c), readQueryScalar(f, c),
		f.refuseUnless("attn_logit_softcapping", "null"), f.refuseUnless("final_logit_softcapping", "null"),
		f.readRotaryByLayerType(c, own.LocalTheta), f.readWindows(c, windows),
	)
}

func buildGemma3(b *builder) stack {
	return gemmaStack(b, offsetRMSNorm, func(b *builder, i int, in string) layer {
		spec := llamaAttention(b, i)
		spec.headNorm = offsetRMSNorm
		return gemmaLayer(b, in, offsetRMSNorm, b.attention(in, spec), b.mlp(in+"mlp.", llamaMLP()))
	})
}
