package model

import (
	"errors"
	"fmt"
	"slices"
)

// The kinds of layer in layer_types.
const (
	fullAttention    = "full_attention"
	slidingAttention = "sliding_attention"
	linearAttention  = "linear_attention"
)

// everyNthLayerFull is the layer_types of a model whose other layers have a sliding window.
func everyNthLayerFull(layers, n int) []string {
	types := slices.Repeat([]string{slidingAttention}, layers)
	for i := n - 1; i < layers; i += n {
		types[i] = fullAttention
	}
	return types
}

// windowRule says which layers have config.json's sliding_window.
type windowRule uint8

const (
	noWindows windowRule = iota
	allWindows
	windowsByType    // those that layer_types names, or all
	centredByType    // as windowsByType, but half of the window lies on either side of the token
	switchedWindows  // all, if use_sliding_window
	switchedByLayers // if use_sliding_window: those that layer_types names, or those from max_window_layers on
	linearByType     // none; the layers that layer_types calls linear_attention get NoAttention
)

// readWindows sets c.Windows. A window that holds the whole of c.Context counts as none.
func (f *configFile) readWindows(c *Config, rule windowRule) error {
	size := 0
	switched := rule == switchedWindows || rule == switchedByLayers
	if f.Window != nil && (f.UseWindow || !switched) && rule != linearByType {
		size = *f.Window
		if size < 1 {
			return fmt.Errorf("sliding_window is %d, and must be positive or null", size)
		}
		if rule == centredByType {
			size = size/2 + 1
		}
	}
	if f.LayerTypes != nil && len(f.LayerTypes) != c.Layers {
		return fmt.Errorf("layer_types has %d entries for %d layers", len(f.LayerTypes), c.Layers)
	}
	c.Windows = make([]int, c.Layers)
	for i := range c.Windows {
		slides := size > 0 && (rule != switchedByLayers || i >= f.FirstWindow)
		if f.LayerTypes != nil {
			kind := f.LayerTypes[i]
			named := kind == slidingAttention
			switch {
			case kind == linearAttention && rule == linearByType:
				c.Windows[i] = NoAttention
			case !named && kind != fullAttention:
				return fmt.Errorf("layer_types %.80q is not supported, only full_attention and sliding_attention", kind)
			case named && size == 0:
				return errors.New("layer_types has sliding_attention, but no sliding_window is in use")
			case named != slides && rule != windowsByType && rule != centredByType && rule != switchedByLayers:
				return fmt.Errorf("layer_types cannot vary the sliding_window of a %s model", f.ModelType)
			}
			slides = named
		}
		if slides && size < c.Context {
			if rule == noWindows || c.Bidirectional && rule != centredByType {
				return fmt.Errorf("sliding_window %d is not supported in this %s model", size, f.ModelType)
			}
			c.Windows[i] = size
		}
	}
	if slices.Max(c.Windows) == NoAttention {
		return errors.New("layer_types needs at least one full_attention")
	}
	return nil
}
