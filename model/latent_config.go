package model

import (
	"cmp"
	"fmt"
	"math"

	"lockstep/model/identity"
)

// maxLatentDim bounds each size of latent attention, so that products of them with the heads cannot overflow.
const maxLatentDim = 1 << 14

// Latent describes multi-head latent attention. It is zero in a model that has none.
type Latent struct {
	QueryRank int `json:"-"`                // of the latent that the queries come from; 0 if they come from the input
	Rank      int `json:"kv_lora_rank"`     // of the latent that the keys and values come from
	Plain     int `json:"qk_nope_head_dim"` // the dimensions of a query and a key that are not rotated
	Rotated   int `json:"qk_rope_head_dim"` // those that are. All heads share that part of the key
	Value     int `json:"v_head_dim"`
}

// readLatent is configureLlama for a family with latent attention. l holds the family's defaults.
// The model then has one KV head, which is the rotated part of the key and the latent.
func (f *configFile) readLatent(c *Config, l Latent) error {
	own := struct {
		*Latent
		QueryRank   *int  `json:"q_lora_rank"`
		Interleaved *bool `json:"rope_interleave"`
	}{&l, new(l.QueryRank), new(true)}
	if err := f.decode(&own); err != nil {
		return err
	}
	if f.KVHeads != f.Heads {
		return fmt.Errorf("num_key_value_heads is %d, and with latent attention must equal the %d attention heads", f.KVHeads, f.Heads)
	}
	checkEven := func(key string, size int) error {
		if size%2 != 0 {
			return fmt.Errorf("%s is %d, and must be even", key, size)
		}
		return f.checkSize(key, size, maxLatentDim)
	}
	err := cmp.Or(
		checkEven("kv_lora_rank", l.Rank), checkEven("qk_nope_head_dim", l.Plain), checkEven("qk_rope_head_dim", l.Rotated),
		f.checkSize("v_head_dim", l.Value, maxLatentDim), f.refuseUnless("is_causal", "true"),
	)
	l.QueryRank = 0
	if own.QueryRank != nil {
		l.QueryRank = *own.QueryRank
		err = cmp.Or(err, f.checkSize("q_lora_rank", l.QueryRank, maxLatentDim))
	}
	if err != nil {
		return err
	}

	f.HeadDim = l.Rotated
	if err := cmp.Or(configureLlama(f, c), f.readWindows(c, noWindows)); err != nil {
		return err
	}
	c.Latent, c.KVHeads, c.HeadDim = l, 1, l.Rotated+l.Rank
	c.QKVBias, c.OutBias = f.AttentionBias, f.AttentionBias
	c.RoPE.Interleaved = own.Interleaved != nil && *own.Interleaved

	// YaRN sharpens all dimensions here, and not only the rotated ones.
	weight, _ := f.ropeFields()["mscale_all_dim"].(float64)
	sharpening := mScale(c.RoPE.Factor, weight)
	c.ScoreScale = float32(sharpening * sharpening / math.Sqrt(float64(l.Plain+l.Rotated)))
	if c.ScoreScale <= 0 || c.ScoreScale > maxDimension {
		return fmt.Errorf("mscale_all_dim %v is out of range", weight)
	}
	return nil
}

func (l Latent) identityIfSet() identity.Record {
	if l == (Latent{}) {
		return nil
	}
	return identity.Record{
		identity.Always("QueryRank", l.QueryRank),
		identity.Always("Rank", l.Rank),
		identity.Always("Plain", l.Plain),
		identity.Always("Rotated", l.Rotated),
		identity.Always("Value", l.Value),
	}
}
