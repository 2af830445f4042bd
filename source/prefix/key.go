// Package prefix groups requests whose prompts start alike, so that the prefix cache computes what they share once.
//
// It compares the JSON of prompts, and neither checks nor tokenizes a request. A wrong guess costs only time.
package prefix

import (
	"math/bits"

	"github.com/zeebo/xxh3"

	"lockstep/text/openai"
)

// fewestBytes of a prompt's JSON are about a page of tokens. A shorter prefix saves nothing.
const fewestBytes = 128

// Prompt returns the JSON of a request's messages or prompt, as a part of the payload. It is nil if that is too short to share.
func Prompt(payload []byte) []byte {
	if len(payload) < fewestBytes {
		return nil
	}
	if prompt := openai.PromptJSON(payload); len(prompt) >= fewestBytes {
		return prompt
	}
	return nil
}

// key is equal for prompts whose first depth bytes are equal. It is 0, which relates a request to no other,
// if that is too little to share.
//
// A LookAhead asks at the least depth, since it costs nothing to run requests one after another.
// AffinityKey looks deeper, since to keep them on one replica restricts the balancing of load.
func key(prompt []byte, depth int) uint64 {
	if depth < fewestBytes || depth > len(prompt) {
		return 0
	}
	return xxh3.Hash(prompt[:depth]) | 1
}

// AffinityKey is equal for requests that are worth keeping on one replica, and 0 for a short prompt. It covers
// a quarter to a half of the prompt, so that a short common system prompt does not tie long and different prompts together.
func AffinityKey(payload []byte) uint64 {
	prompt := Prompt(payload)
	if prompt == nil {
		return 0
	}
	// A power of two, so that prompts of similar lengths are compared at the same depth.
	depth := 1 << (bits.Len(uint(len(prompt)/2)) - 1)
	return key(prompt, depth)
}
