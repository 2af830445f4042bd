package model

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"lockstep/device"
)

// gemma3Text has a norm after each block as well as before it. Most of its
// layers are local: they see a sliding window, and have a RoPE of their own.
func gemma3Text() family {
	return family{
		classes: []string{"Gemma3TextModel", "Gemma3ForCausalLM"},
		defaults: `{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
			"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072,
			"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": true, "rope_theta": 1e6, "sliding_window": 4096}`,
		keys:      map[string]string{"hidden_act": "hidden_activation"},
		modules:   llamaModules(),
		configure: configureGemma3,
		build:     buildGemma3,
	}
}

// gemma3 is gemma3Text beside a vision tower, which text does not pass through.
func gemma3() family {
	family := gemma3Text()
	family.classes = []string{"Gemma3Model", "Gemma3ForConditionalGeneration"}
	family.nested = true
	family.modules.roots = []string{"language_model.model.", "model.language_model.", "language_model."}
	family.modules.headRoot = "language_model."
	family.modules.skipped = []string{"vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector."}
	return family
}

func configureGemma3(f *configFile, c *Config) error {
	own := struct {
		QueryScalar float64 `json:"query_pre_attn_scalar"`
		// Transformers 4 has these two in place of layer_types and rope_parameters.
		Pattern    int     `json:"sliding_window_pattern"` // each this many layers end with a global one
		LocalTheta float64 `json:"rope_local_base_freq"`
	}{QueryScalar: 256, Pattern: 6, LocalTheta: 10000}
	if err := cmp.Or(f.decode(&own), f.checkSize("sliding_window_pattern", own.Pattern, maxLayers)); err != nil {
		return err
	}
	if own.QueryScalar < 1 || own.QueryScalar > maxDimension {
		return fmt.Errorf("query_pre_attn_scalar is %v, and must be from 1 to %d", own.QueryScalar, maxDimension)
	}
	if !f.Causal {
		return errors.New("is_causal false is not supported")
	}
	if f.LayerTypes == nil {
		f.LayerTypes = everyNthLayerFull(c.Layers, own.Pattern)
	}
	c.Activation = device.GatedGELUTanh
	c.QKVBias, c.OutBias = f.AttentionBias, f.AttentionBias
	c.ScoreScale = float32(1 / math.Sqrt(own.QueryScalar))
	return cmp.Or(
		f.refuseUnless("attn_logit_softcapping", "null"),
		f.refuseUnless("final_logit_softcapping", "null"),
		f.checkActivation("gelu_pytorch_tanh", "gelu_new", "gelu_fast"),
		f.readRotaryByLayerType(c, own.LocalTheta),
		f.readWindows(c, windowsByType),
	)
}

func buildGemma3(b *builder) stack {
	tokens := b.embedding()
	tokens.Scale = float32(math.Sqrt(float64(b.Hidden)))
	return stack{embedding: tokens, layers: b.layers(gemma3Layer), norm: b.norm(b.root+"norm", offsetRMSNorm)}
}

func gemma3Layer(b *builder, i int, in string) layer {
	norm := func(module string) device.Norm { return b.norm(in+module, offsetRMSNorm) }
	spec := llamaAttention(b, i)
	spec.headNorm = offsetRMSNorm
	spec.scale = b.ScoreScale
	if b.LocalLayers[i] {
		spec.rope = b.LocalRoPE
	}
	return layer{
		mixer: residual{norm("input_layernorm"), b.postNorm(b.attention(in, spec), norm("post_attention_layernorm"))},
		ffn:   residual{norm("pre_feedforward_layernorm"), b.postNorm(b.mlp(in+"mlp.", llamaMLP()), norm("post_feedforward_layernorm"))},
	}
}
