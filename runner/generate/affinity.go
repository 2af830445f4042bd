package generate

import (
	"math/bits"

	"github.com/zeebo/xxh3"

	"lockstep/text/openai"
)

// fewestSharedBytes is about a page of tokens. A shorter prefix saves nothing.
const fewestSharedBytes = 128

// PrefixKey is equal for requests whose prompts start alike, and 0 for a short prompt. It
// neither checks nor tokenizes the request. It covers a quarter to a half of the prompt's
// JSON, so that a short common system prompt does not tie long and different prompts together.
func PrefixKey(payload []byte) uint64 {
	prompt := openai.PromptJSON(payload)
	half := len(prompt) / 2
	if half < fewestSharedBytes {
		return 0
	}
	return xxh3.Hash(prompt[:1<<(bits.Len(uint(half))-1)]) | 1
}
