package modeldir

import (
	"fmt"

	"lockstep/device"
	"lockstep/model"
)

// Quantization is what the user asked for with --quantization and --kv-cache-dtype. Its zero value asks for nothing.
type Quantization struct {
	// Method is a code to quantise an ordinary checkpoint to, or else the method of a quantised one.
	Method   string
	FP8Cache bool
}

// AWQOrGPTQ is a Method that matches a checkpoint of either kind.
const AWQOrGPTQ = "moe_wna16"

// loadCodes are the methods that can quantise a checkpoint as it loads.
var loadCodes = map[string]device.Code{"int8": device.Int8, "fp8": device.FP8}

// precision is what q means for a checkpoint that was quantised by the method stored, or by none if that is empty.
func (q Quantization) precision(stored string) (model.Precision, error) {
	p := model.Precision{FP8Cache: q.FP8Cache}
	if q.Method == "" {
		return p, nil
	}
	if p.Weights = loadCodes[q.Method]; p.Weights == 0 {
		return p, fmt.Errorf("--quantization %s needs a checkpoint that was quantised in that way, and this one is not quantised; "+
			"use such a checkpoint, or pass --quantization int8 or fp8 to quantise this one as it loads", q.Method)
	}
	return p, nil
}
