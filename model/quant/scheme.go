package quant

import (
	"slices"
	"strings"

	"lockstep/device"
	"lockstep/model/identity"
)

// Scheme is what a model's config files say about how its weights are quantised. It is zero if they say nothing.
type Scheme struct {
	// Method is the dialect: fp8, fbgemm_fp8, compressed-tensors, awq, gptq, mxfp4 or modelopt.
	Method string

	rules []rule // the first that matches a module decides; without one it is plain
	// Libraries disagree on what an exclusion matches. A module whose name merely holds one of these may be plain too.
	mentioned []string
	// endings, unless it is empty, has the ends of the names of the only modules that must be quantised.
	endings   []string
	cache     cacheKind
	fp8Tables bool
}

// rule gives some modules a layout.
type rule struct {
	pattern
	layout
}

// layout is how a module is stored, whatever its dialect calls the tensors. The zero layout is plain.
type layout struct {
	code device.Code
	// A scale is shared by a block of so many rows and columns. 0 is all of them.
	blockRows, blockCols int
	scale                scaleKind
	zeros                bool // each group has a zero point of its own
	zeroOffset           int  // is added to a stored zero point
	inputs               device.Code
	static               bool // inputs have a stored scale
}

// scaleKind is which types a layout's scales may have. Its numbers are part of a stored job's identity.
type scaleKind uint8

const (
	floatScales    scaleKind = iota
	powerScales              // powers of two, as floats or as exponent bytes
	exponentScales           // of MXFP4
	twoLevelScales           // of NVFP4: E4M3, and one float for the whole matrix
)

var (
	mxfp4 = layout{code: device.FP4, blockRows: 1, blockCols: 32, scale: exponentScales}
	nvfp4 = layout{code: device.FP4, blockRows: 1, blockCols: 16, scale: twoLevelScales}
)

// cacheKind is what a checkpoint's scales for keys and values were measured for. Its numbers are part of a stored job's identity.
type cacheKind uint8

const (
	unsaidCache cacheKind = iota
	fp8Cache
	otherCache
)

// IsZero reports whether the config files say nothing of quantisation.
func (s Scheme) IsZero() bool { return s.Method == "" }

// HasFP8Tables reports whether the config names embeddings that are stored in FP8. Where the tensors are at hand, their types decide.
func (s Scheme) HasFP8Tables() bool { return s.fp8Tables }

// Codes lists the kinds of code that weights have. It is empty if only a KV cache or activations were quantised.
func (s Scheme) Codes() []device.Code {
	var codes []device.Code
	for _, r := range s.rules {
		if r.code != 0 && !slices.Contains(codes, r.code) {
			codes = append(codes, r.code)
		}
	}
	slices.Sort(codes)
	return codes
}

// String is the method and its codes, such as "awq (int4)".
func (s Scheme) String() string {
	var names []string
	for _, code := range s.Codes() {
		names = append(names, code.String())
	}
	if len(names) == 0 || len(names) == 1 && names[0] == s.Method {
		return s.Method
	}
	return s.Method + " (" + strings.Join(names, ", ") + ")"
}

// Identity is the scheme's part in a job's identity: how stored bytes become numbers. Exclusions
// are left out, since the tensors show which modules are plain, and a config that disagrees is refused.
func (s Scheme) Identity() identity.Record {
	if s.IsZero() {
		return nil
	}
	var rules []identity.Record
	for _, r := range s.rules {
		if r.code == 0 {
			continue
		}
		rules = append(rules, identity.Record{
			identity.IfSet("Target", r.text),
			identity.Always("Code", uint8(r.code)),
			identity.Always("Block", []int{r.blockRows, r.blockCols}),
			identity.IfSet("Scale", uint8(r.scale)),
			identity.IfSet("Zeros", r.zeros),
			identity.IfSet("ZeroOffset", r.zeroOffset),
			identity.IfSet("Inputs", uint8(r.inputs)),
			identity.IfSet("Static", r.static),
		})
	}
	return identity.Record{identity.Always("Method", s.Method), identity.IfSet("Rules", rules), identity.IfSet("Cache", uint8(s.cache))}
}

func (s *Scheme) add(p pattern, l layout) { s.rules = append(s.rules, rule{p, l}) }

// excludeKeys leaves modules plain by a list in the manner of Transformers' modules_to_not_convert.
func (s *Scheme) excludeKeys(in settings, keys ...string) {
	for _, key := range keys {
		for _, text := range in.texts(key) {
			s.add(in.keyPattern(key, text), layout{})
			s.mentioned = append(s.mentioned, text)
		}
	}
}
