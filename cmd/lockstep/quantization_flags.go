package main

import (
	"errors"
	"maps"
	"slices"

	"github.com/spf13/pflag"

	"lockstep/model/checkpoint"
	"lockstep/model/modeldir"
)

// quantizationMethods gives the method for each word that --quantization takes. vLLM has several names
// for some, after its kernels. Only int8 and fp8 do anything: the others must match the checkpoint.
var quantizationMethods = map[string]string{
	"int8": "int8",
	"fp8":  "fp8",

	"compressed-tensors": "compressed-tensors",
	"fbgemm_fp8":         "fbgemm_fp8",
	"awq":                "awq",
	"awq_marlin":         "awq",
	"auto_awq":           "awq",
	"gptq":               "gptq",
	"gptq_marlin":        "gptq",
	"auto_gptq":          "gptq",
	"moe_wna16":          modeldir.AWQOrGPTQ,
	"mxfp4":              "mxfp4",
	"gpt_oss_mxfp4":      "mxfp4",
	"modelopt":           "modelopt",
	"modelopt_fp4":       "modelopt",
	"modelopt_mixed":     "modelopt",
}

// quantizationFlags is the flags that trade precision for memory and speed.
type quantizationFlags struct {
	method string
	cache  *string
}

func newQuantizationFlags(f *pflag.FlagSet) *quantizationFlags {
	q := &quantizationFlags{}
	f.VarP(chosen{checked{"int8|fp8", "", q.setMethod}, slices.Sorted(maps.Keys(quantizationMethods))}, "quantization", "q",
		"quantise an ordinary checkpoint as it loads; a quantised one needs no flag, but takes its own method's name, such as awq")
	q.cache = choice(f, "kv-cache-dtype", "fp8 keeps keys and values in one byte each; fp8_e4m3 is the same", "auto", "fp8", "fp8_e4m3")
	return q
}

func (q *quantizationFlags) setMethod(word string) error {
	q.method = quantizationMethods[word]
	switch {
	case q.method != "", word == "None": // which is how vLLM's command line spells no value
		return nil
	case word == "gguf":
		return checkpoint.ErrGGUF
	}
	return errors.New("only int8 and fp8 can quantise a checkpoint as it loads; " +
		"one that is quantised by fp8, compressed-tensors, awq, gptq, mxfp4 or modelopt needs no flag")
}

// cacheType is --kv-cache-dtype, where equal settings have one name.
func (q *quantizationFlags) cacheType() string {
	if *q.cache == "auto" {
		return "auto"
	}
	return "fp8"
}

func (q *quantizationFlags) asked() modeldir.Quantization {
	return modeldir.Quantization{Method: q.method, FP8Cache: q.cacheType() == "fp8"}
}
