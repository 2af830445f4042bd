package model

import (
	"cmp"
	"fmt"
	"math/bits"
	"strconv"

	"lockstep/device"
)

// Transformers fixes these, whatever config.json says.
const (
	mpNetPadding = 1
	mpNetBuckets = 32
	mpNetReach   = 128 // all greater distances share its bucket
)

// mpNet is RoBERTa without token types. Each head adds a bias to its scores that depends on
// the distance between the two tokens, and is the same in all layers.
func mpNet() family {
	return family{
		classes:  []string{"MPNetModel", "MPNetForMaskedLM"},
		defaults: bert().defaults,
		keys:     bert().keys,
		modules:  modules{roots: []string{"mpnet."}, embedding: "embeddings.word_embeddings", layers: "encoder.layer."},

		classifier: robertaClassifier(),

		configure: configureMPNet,
		build: encoderLayer{
			attention: attentionSpec{
				q: "attention.attn.q", k: "attention.attn.k", v: "attention.attn.v", out: "attention.attn.o", bias: mpNetBias,
			},
			attentionNorm: "attention.LayerNorm",
			mlp:           mlpModules{up: "intermediate.dense", down: "output.dense"},
			mlpNorm:       "output.LayerNorm",
		}.build,
	}
}

func configureMPNet(f *configFile, c *Config) error {
	c.FirstPosition = mpNetPadding + 1
	c.Context -= c.FirstPosition
	if c.Context < 1 {
		return fmt.Errorf("max_position_embeddings is %d, and the first token's position is %d", f.Context, c.FirstPosition)
	}
	return cmp.Or(f.refuseUnless("relative_attention_num_buckets", strconv.Itoa(mpNetBuckets)), configureEncoder(f, c))
}

// mpNetBias spreads the checkpoint's buckets out into an entry for each distance, once for all layers.
func mpNetBias(b *builder, heads device.Heads) device.Tensor {
	type key struct{}
	return once(b, key{}, func() device.Tensor {
		stored := b.findTable(b.root+"encoder.relative_attention_bias.weight", mpNetBuckets, b.Heads)
		if !b.loading() {
			return device.Tensor{}
		}
		byBucket := b.widen(stored)
		var byDistance []float32
		for head := heads.First; head < heads.First+heads.Count; head++ {
			for distance := -mpNetReach; distance <= mpNetReach; distance++ {
				byDistance = append(byDistance, byBucket[mpNetBucket(distance)*b.Heads+head])
			}
		}
		return b.loadFloats(heads.Count, byDistance)
	})
}

// mpNetBucket is the bucket of a key that lies so far after its query. Keys ahead have the upper half.
// In each half, distances below 8 have a bucket each, and from there each bucket is √2 times as wide as the last.
func mpNetBucket(distance int) int {
	const half, exact = mpNetBuckets / 2, 8
	bucket := max(distance, -distance)
	if bucket >= exact {
		doublings := bits.Len(uint(distance*distance/(exact*exact))) - 1 // of the square
		bucket = min(exact+doublings, half-1)
	}
	if distance > 0 {
		bucket += half
	}
	return bucket
}
