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

// int8Head says whether Int8 weights include the head, in which a tied embedding then looks its tokens up.
// It decides the answers, and no job's identity holds it. FP8 weights never include the head.
const int8Head = true

// CheckPrecision says whether the model can run at its Precision.
func (c Config) CheckPrecision() error {
	if code := c.Precision.Weights; code != 0 && code != device.Int8 && code != device.FP8 {
		return fmt.Errorf("weights cannot be quantised to %s as they load; use int8 or fp8", code)
	}
	return nil
}

// quantize gives a dense layer the Precision's format, if it has one. l must have all its inputs.
func (b *builder) quantize(l linear) linear {
	if b.err != nil || b.Precision.Weights == 0 {
		return l
	}
	b.found.add(l.matrix, -1)
	l.matrix = quant.Quantize(l.matrix.Data, l.transposed, quant.AtLoad(b.Precision.Weights))
	l.transposed = false
	b.found.add(l.matrix, 1)
	return l
}
