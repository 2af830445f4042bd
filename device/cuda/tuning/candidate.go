// Package tuning decides which candidates a GPU uses. A candidate is another way to run an op, which may be faster
// than the proven kernel that ends the op's list.
//
// A trial checks one at a model's shapes against that kernel, and times both. It has a process of its own, since a wrong kernel can
// hang or poison a context. Results are cached. Whatever goes wrong with a trial or the cache, the proven kernels serve, with a warning.
package tuning

import (
	"fmt"
	"slices"
	"strings"
)

// Candidate is a name that --gpu-candidates takes. The empty one stands for the proven kernel.
type Candidate string

// The candidates.
const (
	CuBLASLt       Candidate = "cublaslt"        // the fastest of cuBLASLt's algorithms for each dense product
	WgmmaProduct   Candidate = "wgmma-product"   // Hopper's products, of experts and dense layers
	WgmmaAttention Candidate = "wgmma-attention" // Hopper's prefill attention
	SharedPrefix   Candidate = "shared-prefix"   // decode attention that reads a shared prefix once for many rows
	HalfBatches    Candidate = "half-batches"    // one half of a batch attends while the other multiplies
)

// All lists the candidates. Of two that are about as fast for a shape, the earlier serves.
var All = []Candidate{CuBLASLt, WgmmaProduct, WgmmaAttention, SharedPrefix, HalfBatches}

// onByDefault lists those that scripts/gpu-check has passed on a real GPU, under compute-sanitizer. A trial alone misses rare races.
var onByDefault []Candidate

// Parse reads a list such as "all,no-half-batches", whose words change the default in turn.
func Parse(words []string) ([]Candidate, error) {
	on := slices.Clone(onByDefault)
	for _, word := range words {
		name, off := strings.CutPrefix(strings.TrimSpace(word), "no-")
		switch {
		case name == "all" && !off:
			on = slices.Clone(All)
		case name == "none" && !off:
			on = nil
		case !slices.Contains(All, Candidate(name)):
			return nil, fmt.Errorf("%q is not all, none, or one of %v with or without no- before it", word, All)
		case off:
			on = slices.DeleteFunc(on, func(c Candidate) bool { return c == Candidate(name) })
		default:
			on = append(on, Candidate(name))
		}
	}
	return slices.DeleteFunc(slices.Clone(All), func(c Candidate) bool { return !slices.Contains(on, c) }), nil
}
