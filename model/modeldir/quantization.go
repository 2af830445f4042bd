package modeldir

import (
	"fmt"
	"slices"

	"lockstep/device"
	"lockstep/model"
	"lockstep/model/quant"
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

// describes reports whether a checkpoint already is what q.Method asks for.
func (q Quantization) describes(stored quant.Scheme) bool {
	if q.Method == AWQOrGPTQ {
		return stored.Method == "awq" || stored.Method == "gptq"
	}
	return q.Method == stored.Method || slices.Equal(stored.Codes(), []device.Code{loadCodes[q.Method]})
}

// precision is what q comes to for a checkpoint.
func (q Quantization) precision(stored quant.Scheme) (model.Precision, error) {
	p := model.Precision{FP8Cache: q.FP8Cache}
	if q.Method == "" || q.describes(stored) {
		return p, nil
	}
	if len(stored.Codes()) > 0 {
		return p, fmt.Errorf("--quantization %s does not match the checkpoint, which is already quantised by %v; leave the flag out", q.Method, stored)
	}
	if p.Weights = loadCodes[q.Method]; p.Weights == 0 {
		return p, fmt.Errorf("--quantization %s needs a checkpoint that was quantised in that way, and this one is not quantised; "+
			"use such a checkpoint, or pass --quantization int8 or fp8 to quantise this one as it loads", q.Method)
	}
	return p, nil
}
