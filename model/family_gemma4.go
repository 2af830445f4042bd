package model

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"lockstep/device"
)

// gemma4Text is like Gemma 3, but its global layers have larger heads, and each layer scales the residual stream.
// Small models add an input to each layer and share keys and values. One has experts beside its MLPs.
func gemma4Text() family {
	return family{
		classes: []string{"Gemma4TextModel", "Gemma4ForCausalLM"},
		defaults: `{` + gemmaDefaults + `, "vocab_size": 262144, "num_hidden_layers": 30, "max_position_embeddings": 131072,
			"sliding_window": 512}`,
		keys:      map[string]string{"hidden_act": "hidden_activation", "num_experts_per_tok": "top_k_experts"},
		follows:   []string{"use_bidirectional_attention", "per_layer_config"},
		modules:   llamaModules(),
		needsBOS:  true,
		wideRange: true,
		configure: func(f *configFile, c *Config) error { return configureGemma4(f, c, 256) },
		build:     buildGemma4,
	}
}

// gemma4UnifiedText is the 12B model, which has neither experts nor layer inputs.
func gemma4UnifiedText() family {
	family := gemma4Text()
	family.classes = []string{"Gemma4UnifiedTextModel", "Gemma4UnifiedForCausalLM"}
	family.defaults = `{` + gemmaDefaults + `, "vocab_size": 262144, "num_hidden_layers": 30, "max_position_embeddings": 262144,
		"sliding_window": 1024}`
	family.configure = func(f *configFile, c *Config) error {
		return cmp.Or(f.refuseUnless("hidden_size_per_layer_input", "0"), f.refuseUnless("enable_moe_block", "false"), configureGemma4(f, c, 0))
	}
	return family
}

// multimodalGemma4 is a text model beside those for images and sound, which text does not pass through.
func multimodalGemma4(family family, name string) family {
	family.classes = []string{name + "Model", name + "ForConditionalGeneration"}
	family.nested = true
	family.modules.roots = []string{"model.language_model.", "language_model."}
	for _, module := range []string{"vision_tower.", "audio_tower.", "vision_embedder.", "embed_vision.", "embed_audio."} {
		family.modules.skipped = append(family.modules.skipped, module, "model."+module)
	}
	return family
}

// configureGemma4 takes the default of hidden_size_per_layer_input.
func configureGemma4(f *configFile, c *Config, layerInput int) error {
	own := struct {
		KeysAsValues  bool `json:"attention_k_eq_v"`
		GlobalHeadDim int  `json:"global_head_dim"`
		GlobalKVHeads int  `json:"num_global_key_value_heads"`
		Shared        int  `json:"num_kv_shared_layers"`
		DoubleWide    bool `json:"use_double_wide_mlp"`
		LayerInput    int  `json:"hidden_size_per_layer_input"`
		InputVocab    int  `json:"vocab_size_per_layer_input"`
		HasExperts    bool `json:"enable_moe_block"`
	}{GlobalHeadDim: 512, LayerInput: layerInput, InputVocab: 262144}
	if len(f.LayerTypes) == 0 {
		f.LayerTypes = everyNthLayerFull(c.Layers, 6)
	}
	f.LayerTypes[len(f.LayerTypes)-1] = fullAttention // as Transformers has it, whatever the file says
	if f.RoPEParameters == nil {
		f.RoPEParameters = map[string]any{fullAttention: map[string]any{"rope_type": proportional, "partial_rotary_factor": 0.25, "rope_theta": 1e6}}
	}
	if err := cmp.Or(
		f.decode(&own), configureGemma(f, c), f.readCap(&c.LogitCap, "final_logit_softcapping", 0),
		f.refuseUnless("use_bidirectional_attention", `"vision"`), f.refuseUnless("rope_scaling", "null"),
		f.readRotaryByLayerType(c, 10000), f.readWindows(c, windowsByType),
	); err != nil {
		return err
	}

	c.KeysAsValues, c.LayerInput, c.WideSharedMLP = own.KeysAsValues, own.LayerInput, own.DoubleWide && own.Shared > 0
	if c.LayerInput != 0 {
		if own.InputVocab != c.Vocab {
			return fmt.Errorf("a vocab_size_per_layer_input of %d beside a vocab_size of %d is not supported", own.InputVocab, c.Vocab)
		}
		if err := f.checkSize("hidden_size_per_layer_input", c.LayerInput, maxDimension/c.Layers); err != nil {
			return err
		}
	}
	if own.HasExperts {
		c.Experts = Experts{Count: f.Experts, Chosen: f.Chosen, Intermediate: f.ExpertIntermediate, Renormalize: true, Layers: slices.Repeat([]bool{true}, c.Layers)}
		if err := f.checkExperts(c.Experts); err != nil {
			return err
		}
	}
	global := KVShape{c.KVHeads, own.GlobalHeadDim}
	if own.KeysAsValues {
		global.Heads = cmp.Or(own.GlobalKVHeads, c.KVHeads)
	}
	return cmp.Or(f.readKVShapes(c, global), c.shareKV(own.Shared))
}

func buildGemma4(b *builder) stack {
	var inputs *layerInputs
	if b.LayerInput > 0 {
		inputs = b.layerInputs(b.root+"embed_tokens_per_layer", b.root+"per_layer_model_projection", b.root+"per_layer_projection_norm")
	}
	s := gemmaStack(b, rmsNorm, func(b *builder, i int, in string) layer {
		l := gemmaLayer(b, in, rmsNorm, b.attention(in, gemma4Attention(b, i)), gemma4FFN(b, i, in))
		if inputs != nil {
			mlp := b.layerInputMLP(inputs, i, in+"per_layer_input_gate", in+"per_layer_projection")
			l.last = b.postNorm(mlp, b.norm(in+"post_per_layer_input_norm", rmsNorm))
		}
		l.scale = b.readScalar(in + "layer_scalar")
		return l
	})
	s.layerInputs = inputs
	return s
}

func gemma4Attention(b *builder, i int) attentionSpec {
	spec := llamaAttention(b, i)
	spec.kv, spec.scale = b.kvShape(i), 1
	spec.headNorm, spec.valueNorm = rmsNorm, true
	spec.keysAsValues = b.KeysAsValues && !b.LocalLayers[i]
	if source := b.kvSource(i); source != i {
		spec.kvFrom = b.inLayer(source)
	}
	return spec
}

func gemma4FFN(b *builder, i int, in string) block {
	width := b.Intermediate
	if b.WideSharedMLP && b.kvSource(i) != i {
		width *= 2
	}
	mlp := b.mlpOfWidth(in+"mlp.", llamaMLP(), width)
	if !b.Experts.in(i) {
		return mlp
	}
	gain := b.readVector(in+"router.scale", b.Hidden)
	for j := range gain {
		gain[j] /= float32(math.Sqrt(float64(b.Hidden)))
	}
	experts := b.moe(in, moeSpec{
		router: "router.proj", experts: "experts.", expert: llamaMLP(), scales: "router.per_expert_scale",
		routerNorm: &device.Norm{Gain: b.loadFloats(1, gain), Eps: b.NormEps},
	})
	norm := func(module string) device.Norm { return b.norm(in+module, rmsNorm) }
	return b.beside(branch{mlp, norm("post_feedforward_layernorm_1")}, norm("pre_feedforward_layernorm_2"), branch{experts, norm("post_feedforward_layernorm_2")})
}
