package model

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"
)

// LongRoPE stretches each pair of a RoPE by a factor of its own. It is zero in a model that has none.
//
// Transformers takes the Short factors for a sequence that fits the original context, and the Long ones for the whole
// of any other. A cached key cannot serve both, so a job has one set: Short, unless it has extended the Context.
type LongRoPE struct {
	Short, Long     []float32
	OriginalContext int
	LongestContext  int
}

// Extend returns the config for sequences of up to that many tokens, if LongRoPE can reach so far, or else the furthest.
func (c Config) Extend(tokens int) Config {
	if tokens > c.Context {
		c.Context = max(c.Context, c.LongRoPE.LongestContext)
	}
	return c
}

// readLongRoPE is readRotary for Phi-3, whose every scaled RoPE is LongRoPE, under one of three names.
func (f *configFile) readLongRoPE(c *Config) error {
	fields := &f.Scaling
	if len(f.Scaling) == 0 {
		fields = &f.RoPEParameters
	}
	switch cmp.Or((*fields)["rope_type"], (*fields)["type"]) {
	case nil, "default":
		return f.readRotary(c)
	case "longrope", "su", "yarn":
	default:
		return fmt.Errorf("the RoPE type of a %s model must be default or longrope", f.ModelType)
	}
	var own struct {
		Short           []float32 `json:"short_factor"`
		Long            []float32 `json:"long_factor"`
		Factor          float64   `json:"factor"`
		AttentionFactor float64   `json:"attention_factor"`
	}
	text, _ := json.Marshal(*fields) // it came from JSON
	if json.Unmarshal(text, &own) != nil || f.OriginalContext < 2 || f.OriginalContext > maxDimension || own.AttentionFactor < 0 {
		return fmt.Errorf("the parameters of longrope are out of range: original_max_position_embeddings %v and %.200s", f.OriginalContext, text)
	}

	// What is left describes the RoPE that the factors stretch.
	*fields = maps.Clone(*fields)
	delete(*fields, "short_factor")
	delete(*fields, "long_factor")
	(*fields)["rope_type"] = "default"
	if err := f.readRotary(c); err != nil {
		return err
	}
	pairs := c.RoPE.width(c.HeadDim) / 2
	if len(own.Short) != pairs || len(own.Long) != pairs || slices.Min(slices.Concat(own.Short, own.Long)) <= 0 {
		return fmt.Errorf("short_factor and long_factor must each have %d positive numbers", pairs)
	}
	stretch := max(cmp.Or(own.Factor, float64(c.Context)/f.OriginalContext), 1)
	c.RoPE.Scale = cmp.Or(own.AttentionFactor, math.Sqrt(1+math.Log(stretch)/math.Log(f.OriginalContext)))
	c.LongRoPE = LongRoPE{Short: own.Short, Long: own.Long, OriginalContext: int(f.OriginalContext), LongestContext: c.Context}
	return nil
}

// factors is how much each pair is stretched in a job with that context. It is empty if none is.
func (r LongRoPE) factors(context int) []float32 {
	if context > r.OriginalContext {
		return r.Long
	}
	return r.Short
}
