package model

import (
	"cmp"
	"fmt"
	"slices"

	"lockstep/device"
)

// modernBERT is an encoder with a norm before each block, rotary positions and a gated MLP.
// Most of its layers are local: they see a window around each token, and have a RoPE of their own.
func modernBERT() family {
	return family{
		classes: []string{"ModernBertModel", "ModernBertForMaskedLM"},
		defaults: `{"vocab_size": 50368, "hidden_size": 768, "intermediate_size": 1152, "num_hidden_layers": 22, "num_attention_heads": 12,
			"max_position_embeddings": 8192, "hidden_act": "gelu", "rms_norm_eps": 1e-5}`,
		keys: map[string]string{"rms_norm_eps": "norm_eps", "hidden_act": "hidden_activation"},
		modules: modules{
			roots: []string{"model."}, embedding: "embeddings.tok_embeddings", layers: "layers.",
			skipped: []string{"head.", "decoder."},
		},
		classifier: classifier{
			dense: "head.dense", activation: HeadGELU, out: "classifier", configure: configureModernBERTHead,
			norm: func(b *builder) device.Norm { return modernBERTNorm(b, "head.norm") },
		},
		follows:   []string{"position_embedding_type"}, // which published configs have, and Transformers does not read
		configure: configureModernBERT,
		build:     buildModernBERT,
	}
}

func configureModernBERT(f *configFile, c *Config) error {
	own := struct {
		NormBias bool `json:"norm_bias"`
		Window   int  `json:"local_attention"`

		// Transformers 4 has these three in place of layer_types and rope_parameters.
		Pattern     int      `json:"global_attn_every_n_layers"` // each this many layers start with a global one
		GlobalTheta float64  `json:"global_rope_theta"`
		LocalTheta  *float64 `json:"local_rope_theta"` // null stands for the global one
	}{Window: 128, Pattern: 3, GlobalTheta: 160000, LocalTheta: new(10000.0)}
	if err := cmp.Or(f.decode(&own), f.checkSize("global_attn_every_n_layers", own.Pattern, maxLayers)); err != nil {
		return err
	}
	if f.LayerTypes == nil {
		f.LayerTypes = slices.Repeat([]string{slidingAttention}, c.Layers)
		for i := 0; i < c.Layers; i += own.Pattern {
			f.LayerTypes[i] = fullAttention
		}
	}
	if f.Window != nil && *f.Window != own.Window/2 {
		return fmt.Errorf("sliding_window %d is not half of local_attention %d; remove one of them", *f.Window, own.Window)
	}
	f.Window, f.Theta = nil, own.GlobalTheta
	if slices.Contains(f.LayerTypes, slidingAttention) {
		if err := f.checkSize("local_attention", own.Window, maxDimension); err != nil {
			return err
		}
		f.Window = &own.Window
	}

	c.Bidirectional = true
	c.QKVBias, c.OutBias, c.MLPBias, c.NormBias = f.AttentionBias, f.AttentionBias, f.MLPBias, own.NormBias
	return cmp.Or(
		f.refuseUnless("is_causal", "false"), f.refuseUnless("rope_scaling", "null"), f.readGate(c),
		f.readRotaryByLayerType(c, *cmp.Or(own.LocalTheta, &own.GlobalTheta)), f.readWindows(c, centredByType),
	)
}

func configureModernBERTHead(f *configFile, h *Head) error {
	own := struct {
		Pooling string `json:"classifier_pooling"`
		Bias    bool   `json:"classifier_bias"`
	}{Pooling: "cls"}
	if err := cmp.Or(f.decode(&own), f.refuseUnless("classifier_activation", `"gelu"`)); err != nil {
		return err
	}
	if own.Pooling != "cls" && own.Pooling != "mean" {
		return fmt.Errorf("classifier_pooling %.80q is not supported, only cls and mean", own.Pooling)
	}
	h.Pooling, h.Unbiased = own.Pooling, !own.Bias
	return nil
}

// readGate reads the activation of a gated MLP, in a family where that is a choice.
func (f *configFile) readGate(c *Config) error {
	switch f.Activation {
	case "gelu":
		c.Activation = device.GatedGELU
	case "silu", "swish":
		c.Activation = device.GatedSiLU
	default:
		c.Activation = device.GatedGELUTanh
	}
	return f.checkActivation("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "silu", "swish")
}

func modernBERTNorm(b *builder, module string) device.Norm {
	if b.NormBias {
		return b.norm(module, layerNorm)
	}
	return b.norm(module, gainLayerNorm)
}

func buildModernBERT(b *builder) stack {
	return stack{embedding: b.embedding(), layers: b.layers(modernBERTLayer), norm: modernBERTNorm(b, b.root+"final_norm")}
}

func modernBERTLayer(b *builder, i int, in string) layer {
	// The first layer has no norm of its own. The embedding's takes that place, and the residual stream goes on from its output.
	module := in + "attn_norm"
	if i == 0 {
		module = b.root + "embeddings.norm"
	}
	norm := modernBERTNorm(b, module)
	norm.Replace = i == 0

	spec := attentionSpec{qkv: "attn.Wqkv", out: "attn.Wo", rope: b.RoPE, window: b.Windows[i]}
	if b.LocalLayers[i] {
		spec.rope = b.LocalRoPE
	}
	return layer{
		mixer: residual{norm, b.attention(in, spec)},
		ffn:   residual{modernBERTNorm(b, in+"mlp_norm"), b.mlp(in+"mlp.", mlpModules{gateUp: "Wi", down: "Wo"})},
	}
}
