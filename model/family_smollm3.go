package model

import (
	"cmp"
	"fmt"
	"slices"
)

// smolLM3 is Llama in which some layers rotate nothing.
func smolLM3() family {
	return family{
		classes: []string{"SmolLM3Model", "SmolLM3ForCausalLM"},
		defaults: `{"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "num_attention_heads": 16,
			"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": true}`,
		modules:   llamaModules(),
		configure: configureSmolLM3,
		build:     buildLlama,
	}
}

func configureSmolLM3(f *configFile, c *Config) error {
	own := struct {
		Rotates  []int `json:"no_rope_layers"` // despite its name, 1 is a layer with RoPE
		Interval int   `json:"no_rope_layer_interval"`
	}{Interval: 4}
	if err := cmp.Or(f.decode(&own), f.checkSize("no_rope_layer_interval", own.Interval, maxLayers)); err != nil {
		return err
	}
	if own.Rotates != nil && len(own.Rotates) < c.Layers {
		return fmt.Errorf("no_rope_layers has %d entries for %d layers", len(own.Rotates), c.Layers)
	}
	types := slices.Repeat([]string{fullAttention}, c.Layers)
	for i := range c.Layers {
		still := own.Rotates == nil && (i+1)%own.Interval == 0 || own.Rotates != nil && own.Rotates[i] == 0
		c.LocalLayers = append(c.LocalLayers, still) // whose LocalRoPE is none
		if still && f.UseWindow && f.Window != nil {
			types[i] = slidingAttention
		}
	}
	if f.LayerTypes == nil {
		f.LayerTypes = types
	}
	c.QKVBias, c.OutBias, c.MLPBias = f.AttentionBias, f.AttentionBias, f.MLPBias
	return cmp.Or(configureLlama(f, c), f.readWindows(c, windowsByType))
}
