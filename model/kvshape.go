package model

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
)

// KVShape is the KV heads of a layer, and the size of all its heads.
type KVShape struct {
	Heads int `json:"num_key_value_heads"`
	Dim   int `json:"head_dim"`
}

// kvShape is that of a layer.
func (c Config) kvShape(layer int) KVShape {
	if c.GlobalKV != (KVShape{}) && !c.LocalLayers[layer] {
		return c.GlobalKV
	}
	return KVShape{c.KVHeads, c.HeadDim}
}

// readKVShapes sets the shapes of the local and the global layers, once c.LocalLayers is known.
// A file that Transformers has saved gives them in per_layer_config. For any other, global counts.
func (f *configFile) readKVShapes(c *Config, global KVShape) error {
	local := KVShape{c.KVHeads, c.HeadDim}
	if text, given := f.raw["per_layer_config"]; given {
		shapes, err := parseLayerShapes(text, slices.Repeat([]KVShape{local}, c.Layers))
		if err != nil {
			return fmt.Errorf("this per_layer_config is not supported: %.200s", err.Error())
		}
		global = shapes[slices.Index(c.LocalLayers, false)]
		local = shapes[max(slices.Index(c.LocalLayers, true), 0)]
		for i, shape := range shapes {
			if c.LocalLayers[i] && shape != local || !c.LocalLayers[i] && shape != global {
				return errors.New("a per_layer_config that varies layers of one type is not supported")
			}
		}
	}
	c.KVHeads, c.HeadDim, c.GlobalKV = local.Heads, local.Dim, global
	return cmp.Or(f.checkKVShape(local, "head_dim", "num_key_value_heads"), f.checkKVShape(global, "global_head_dim", "num_global_key_value_heads"))
}

// parseLayerShapes changes the shapes of the layers that a per_layer_config names.
func parseLayerShapes(text []byte, shapes []KVShape) ([]KVShape, error) {
	var layers map[string]json.RawMessage
	if err := json.Unmarshal(text, &layers); err != nil {
		return nil, err
	}
	for name, changes := range layers {
		i, err := strconv.Atoi(name)
		if err != nil || i < 0 || i >= len(shapes) {
			return nil, fmt.Errorf("there is no layer %q", name)
		}
		decoder := json.NewDecoder(bytes.NewReader(changes))
		decoder.DisallowUnknownFields()
		if err := decoder.Decode(&shapes[i]); err != nil {
			return nil, err
		}
	}
	return shapes, nil
}

func (f *configFile) checkKVShape(s KVShape, dimKey, headsKey string) error {
	if err := cmp.Or(f.checkSize(dimKey, s.Dim, maxDimension), f.checkSize(headsKey, s.Heads, f.Heads)); err != nil {
		return err
	}
	if s.Dim%2 != 0 {
		return fmt.Errorf("%s %d is odd, and RoPE needs pairs", dimKey, s.Dim)
	}
	if f.Heads%s.Heads != 0 {
		return fmt.Errorf("%d attention heads do not divide among a %s of %d", f.Heads, headsKey, s.Heads)
	}
	return nil
}

// shareKV has so many last layers attend to the keys and values of earlier ones.
func (c *Config) shareKV(layers int) error {
	c.SharedKVLayers = layers
	valid := layers >= 0 && layers < c.Layers
	for i := c.Layers - layers; valid && i < c.Layers; i++ {
		valid = c.kvSource(i) >= 0
	}
	if !valid {
		return fmt.Errorf("num_kv_shared_layers is %d, and must leave a layer of each type to make keys and values", layers)
	}
	return nil
}

// kvSource is the layer whose keys and values a layer attends to: itself, or
// else the last of its type, local or global, that has its own. It is -1 if there is none.
func (c Config) kvSource(layer int) int {
	source := min(layer, c.Layers-c.SharedKVLayers-1)
	for source >= 0 && c.LocalLayers[source] != c.LocalLayers[layer] {
		source--
	}
	return source
}
