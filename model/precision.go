package model

import (
	"fmt"

	"lockstep/device"
	"lockstep/model/quant"
)

// Precision is what the user gives up for speed and memory. Its zero value gives up nothing.
type Precision struct {
	// Weights is Int8 or FP8 to quantise an ordinary checkpoint as it loads.
	Weights device.Code
	// FP8Cache keeps keys and values in one byte each. An Embedder, which keeps none between passes, has no use for it.
	FP8Cache bool
}

// How many numbers of a row share a scale in weights that are quantised as they load. 0 is the whole row.
// A job's identity has only the flag, so a change to these would mix different answers in a resumed job.
const (
	layerGroup = 0
	// The head's inputs have outliers, and a CPU rounds inputs in their weight's groups. Only Int8 includes the head.
	headGroup = 32
)

// checkPrecision says whether the model can run at its Precision.
func (c Config) checkPrecision() error {
	switch code := c.Precision.Weights; {
	case code == 0:
	case code != device.Int8 && code != device.FP8:
		return fmt.Errorf("weights cannot be quantised to %s as they load; use int8 or fp8", code)
	case len(c.Quantization.Codes()) > 0:
		return fmt.Errorf("weights that are already quantised by %s cannot be quantised to %s as they load", c.Quantization, code)
	}
	return nil
}

// quantize gives a dense layer the code b.atLoad, if there is one. l must have all its inputs.
func (b *builder) quantize(l linear, group int) linear {
	if b.err != nil || b.atLoad == 0 {
		return l
	}
	b.found.add(l.matrix, -1)
	l.matrix = quant.Quantize(l.matrix.Data, l.transposed, b.atLoad, group)
	l.transposed = false
	b.found.add(l.matrix, 1)
	return l
}
