package grammar

import (
	"math/rand/v2"
	"testing"
)

// largeTokens makes 150,000 tokens, of which 4% hold quotes, newlines or parts of characters.
func largeTokens() listedTokens {
	rng, tokens := rand.New(rand.NewPCG(1, 1)), awkwardTokens()
	for len(tokens) < 150000 {
		alphabet := " etaoinshrdlucmfwypvbgkqjxzETAOIN_"
		if rng.IntN(25) == 0 {
			alphabet = "\"\n\\{}[]():,. \xe4\xbd"
		}
		text := make([]byte, 2+rng.IntN(9))
		for i := range text {
			text[i] = alphabet[rng.IntN(len(alphabet))]
		}
		tokens = append(tokens, text)
	}
	return tokens
}

func BenchmarkNewVocabulary(b *testing.B) {
	tokens := largeTokens()
	for b.Loop() {
		newVocabulary(b, tokens)
	}
}

// BenchmarkToken times a mask and an advance, over every example. Cold outputs
// have a schema that is new to the cache, and include compiling it.
func BenchmarkToken(b *testing.B) {
	v, rng, all := newVocabulary(b, largeTokens()), rand.New(rand.NewPCG(2, 2)), examples(b)
	outputs, total := make([][]int32, len(all)), 0
	for i, e := range all {
		outputs[i], _, _ = generate(b, newMatcher(b, v, e.schema), rng, 100)
		total += len(outputs[i])
	}
	for _, name := range []string{"cold", "warm"} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if name == "cold" {
					v.cache = newCache()
				}
				for i, e := range all {
					m := newMatcher(b, v, e.schema)
					for _, id := range outputs[i] {
						m.Mask()
						m.Advance(id)
					}
				}
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*total), "ns/token")
		})
	}
}
