package model

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"

	"lockstep/device"
)

// gemma2 has a norm after each block as well as before it, a sliding window in every other layer, and soft caps.
func gemma2() family {
	return family{
		classes: []string{"Gemma2Model", "Gemma2ForCausalLM"},
		defaults: `{` + gemmaDefaults + `, "vocab_size": 256000, "num_hidden_layers": 26, "max_position_embeddings": 8192,
			"sliding_window": 4096}`,
		keys:      map[string]string{"hidden_act": "hidden_activation"},
		modules:   llamaModules(),
		needsBOS:  true,
		wideRange: true,
		configure: configureGemma2,
		build: func(b *builder) stack {
			return gemmaStack(b, offsetRMSNorm, func(b *builder, i int, in string) layer {
				spec := llamaAttention(b, i)
				spec.softCap = b.ScoreCap
				return gemmaLayer(b, in, offsetRMSNorm, b.attention(in, spec), b.mlp(in+"mlp.", llamaMLP()))
			})
		},
	}
}

func configureGemma2(f *configFile, c *Config) error {
	if f.LayerTypes == nil {
		f.LayerTypes = everyNthLayerFull(c.Layers, 2)
	}
	return cmp.Or(
		configureGemma(f, c), readQueryScalar(f, c), f.readRotary(c), f.readWindows(c, windowsByType),
		f.readCap(&c.ScoreCap, "attn_logit_softcapping", 50), f.readCap(&c.LogitCap, "final_logit_softcapping", 30),
	)
}

// Later Gemmas use the rest of this file too.

const gemmaDefaults = `"hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4,
	"head_dim": 256, "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": true`

func configureGemma(f *configFile, c *Config) error {
	if !f.Causal {
		return errors.New("is_causal false is not supported")
	}
	c.Activation = device.GatedGELUTanh
	c.QKVBias, c.OutBias = f.AttentionBias, f.AttentionBias
	return f.checkActivation("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
}

func readQueryScalar(f *configFile, c *Config) error {
	own := struct {
		QueryScalar float64 `json:"query_pre_attn_scalar"`
	}{256}
	if err := f.decode(&own); err != nil {
		return err
	}
	if own.QueryScalar < 1 || own.QueryScalar > maxDimension {
		return fmt.Errorf("query_pre_attn_scalar is %v, and must be from 1 to %d", own.QueryScalar, maxDimension)
	}
	c.ScoreScale = float32(1 / math.Sqrt(own.QueryScalar))
	return nil
}

// readCap reads a soft cap, which null turns off.
func (f *configFile) readCap(limit *float32, key string, ifAbsent float32) error {
	text, given := f.raw[key]
	if !given {
		*limit = ifAbsent
		return nil
	}
	if json.Unmarshal(text, limit) != nil || string(text) != "null" && (*limit < 1e-3 || *limit > maxDimension) {
		return fmt.Errorf("%s is %.80s, and must be null or from 0.001 to %d", key, text, maxDimension)
	}
	return nil
}

func gemmaStack(b *builder, kind normKind, buildLayer func(b *builder, i int, in string) layer) stack {
	tokens := b.embedding()
	tokens.Scale = float32(math.Sqrt(float64(b.Hidden)))
	return stack{embedding: tokens, layers: b.layers(buildLayer), norm: b.norm(b.root+"norm", kind)}
}

func gemmaLayer(b *builder, in string, kind normKind, mixer, ffn block) layer {
	norm := func(module string) device.Norm { return b.norm(in+module, kind) }
	return layer{
		mixer: residual{norm("input_layernorm"), b.postNorm(mixer, norm("post_attention_layernorm"))},
		ffn:   residual{norm("pre_feedforward_layernorm"), b.postNorm(ffn, norm("post_feedforward_layernorm"))},
	}
}
