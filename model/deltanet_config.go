package model

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"lockstep/device"
	"lockstep/model/identity"
)

const maxDeltaHeads = maxDimension / device.MaxDeltaDim

// DeltaNet describes the Gated DeltaNet of the layers that have NoAttention. It is zero in a model that has none.
type DeltaNet struct {
	KeyHeads    int  `json:"linear_num_key_heads"`
	ValueHeads  int  `json:"linear_num_value_heads"`
	KeyDim      int  `json:"linear_key_head_dim"`
	ValueDim    int  `json:"linear_value_head_dim"`
	Taps        int  `json:"linear_conv_kernel_dim"`
	SigmoidGate bool `json:"-"` // the output's gate is a sigmoid, and not SiLU
}

// readDeltaNet sets c.DeltaNet and c.Windows, for a family that mixes Gated DeltaNet with full attention.
func (f *configFile) readDeltaNet(c *Config) error {
	own := struct {
		DeltaNet
		Interval int    `json:"full_attention_interval"` // counts only without layer_types
		Gate     string `json:"output_gate_type"`
	}{DeltaNet: DeltaNet{KeyHeads: 16, ValueHeads: 32, KeyDim: 128, ValueDim: 128, Taps: 4}, Interval: 4, Gate: "silu"}
	if err := f.decode(&own); err != nil {
		return err
	}
	if !slices.Contains([]string{"silu", "swish", "sigmoid"}, own.Gate) {
		return fmt.Errorf("output_gate_type %.80q is not supported", own.Gate)
	}
	if f.LayerTypes == nil {
		if err := f.checkSize("full_attention_interval", own.Interval, c.Layers); err != nil {
			return err
		}
		for _, kind := range everyNthLayerFull(c.Layers, own.Interval) {
			f.LayerTypes = append(f.LayerTypes, strings.Replace(kind, slidingAttention, linearAttention, 1))
		}
	}
	c.DeltaNet = own.DeltaNet
	c.DeltaNet.SigmoidGate = own.Gate == "sigmoid"
	return cmp.Or(f.refuseUnless("is_causal", "true"), f.checkDeltaNet(c.DeltaNet), f.readWindows(c, linearByType))
}

func (f *configFile) checkDeltaNet(n DeltaNet) error {
	checkDim := func(key string, dim int) error {
		if dim%device.DeltaDimStep != 0 {
			return fmt.Errorf("%s is %d, and must be a multiple of %d", key, dim, device.DeltaDimStep)
		}
		return f.checkSize(key, dim, device.MaxDeltaDim)
	}
	if err := cmp.Or(
		f.checkSize("linear_num_key_heads", n.KeyHeads, maxDeltaHeads), f.checkSize("linear_num_value_heads", n.ValueHeads, maxDeltaHeads),
		checkDim("linear_key_head_dim", n.KeyDim), checkDim("linear_value_head_dim", n.ValueDim),
		f.checkSize("linear_conv_kernel_dim", n.Taps, device.ConvTaps),
	); err != nil {
		return err
	}
	if n.ValueHeads%n.KeyHeads != 0 {
		return fmt.Errorf("linear_num_value_heads is %d, and must be a multiple of the %d key heads", n.ValueHeads, n.KeyHeads)
	}
	return nil
}

func (n DeltaNet) identityIfSet() identity.Record {
	if n == (DeltaNet{}) {
		return nil
	}
	return identity.Record{
		identity.Always("KeyHeads", n.KeyHeads),
		identity.Always("ValueHeads", n.ValueHeads),
		identity.Always("KeyDim", n.KeyDim),
		identity.Always("ValueDim", n.ValueDim),
		identity.Always("Taps", n.Taps),
		identity.Always("SigmoidGate", n.SigmoidGate),
	}
}
