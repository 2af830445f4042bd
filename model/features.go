package model

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"lockstep/device"
)

// Each of these reads one feature from a configFile whose sizes are checked.

func (f *configFile) readActivation(c *Config) error {
	names := []string{"silu", "swish"}
	c.Activation = device.GatedSiLU
	if f.layout.classic {
		names, c.Activation = []string{"gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"}, device.GELUTanh
		if f.Activation == "gelu" {
			c.Activation = device.GELU
		}
	}
	if !slices.Contains(names, f.Activation) {
		return fmt.Errorf("%s %.80q is not supported in a %s model, only %q", f.spelling("hidden_act"), f.Activation, f.ModelType, names)
	}
	return nil
}

func (f *configFile) readPositions(c *Config) (err error) {
	if !f.layout.classic {
		if c.HeadDim%2 != 0 {
			return fmt.Errorf("head_dim %d is odd, and RoPE needs pairs", c.HeadDim)
		}
		c.RoPE, err = f.readRoPE()
		c.Context = max(c.Context, c.RoPE.reach())
		return err
	}
	if f.paddedPositions {
		if f.Padding < 0 || f.Padding >= c.Context-1 {
			return fmt.Errorf("pad_token_id %d leaves none of the %d positions", f.Padding, c.Context)
		}
		c.FirstPosition = f.Padding + 1
		c.Context -= c.FirstPosition
	}
	if f.layout.tokenTypes != "" {
		c.TokenTypes = f.TokenTypes
		return f.checkSize("type_vocab_size", c.TokenTypes, maxDimension)
	}
	return nil
}

func (f *configFile) readWindows(c *Config) error {
	size := 0
	if f.Window != nil && (f.UseWindow || f.windows != switchedWindows && f.windows != switchedByLayers) {
		if size = *f.Window; size < 1 {
			return fmt.Errorf("sliding_window is %d, and must be positive or null", size)
		}
	}
	if f.LayerTypes != nil && len(f.LayerTypes) != c.Layers {
		return fmt.Errorf("layer_types has %d entries for %d layers", len(f.LayerTypes), c.Layers)
	}
	c.Windows = make([]int, c.Layers)
	for i := range c.Windows {
		slides := size > 0 && (f.windows != switchedByLayers || i >= f.FirstWindow)
		if f.LayerTypes != nil {
			kind := f.LayerTypes[i]
			named := kind == "sliding_attention"
			switch {
			case !named && kind != "full_attention":
				return fmt.Errorf("layer_types %.80q is not supported, only full_attention and sliding_attention", kind)
			case named && size == 0:
				return errors.New("layer_types has sliding_attention, but no sliding_window is in use")
			case named != slides && f.windows != windowsByType && f.windows != switchedByLayers:
				return fmt.Errorf("layer_types cannot vary the sliding_window of a %s model", f.ModelType)
			}
			slides = named
		}
		if slides && size < c.Context {
			if f.windows == noWindows || c.Bidirectional {
				return fmt.Errorf("sliding_window %d is not supported in this %s model", size, f.ModelType)
			}
			c.Windows[i] = size
		}
	}
	return nil
}

func (f *configFile) readExperts(c *Config) error {
	if f.experts == nil {
		return nil
	}
	e := Experts{Count: f.Experts, Chosen: f.Chosen, Intermediate: f.Intermediate, Renormalize: true, Layers: slices.Repeat([]bool{true}, c.Layers)}
	if f.mixedLayers {
		e.Intermediate, e.Renormalize = f.ExpertIntermediate, f.Renormalize
		if err := f.checkSize("decoder_sparse_step", f.SparseStep, maxLayers); err != nil {
			return err
		}
		for i := range e.Layers {
			e.Layers[i] = (i+1)%f.SparseStep == 0 && !slices.Contains(f.DenseLayers, i)
		}
	}
	if !slices.Contains(e.Layers, true) {
		return nil
	}
	if c.Experts = e; !slices.Contains(e.Layers, false) {
		c.Intermediate = 0
	}
	return cmp.Or(
		f.checkSize("num_experts", e.Count, device.MaxExperts), f.checkSize("num_experts_per_tok", e.Chosen, e.Count),
		f.checkSize("moe_intermediate_size", e.Intermediate, maxDimension))
}
