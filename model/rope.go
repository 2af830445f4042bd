package model

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"
)

// RoPE is a model's rotary position embedding. Fields that its Type does not use are zero.
type RoPE struct {
	Type            string
	Theta, Factor   float64
	OriginalContext float64
	// Pairs that turn fewer than Slow times in the original context are stretched by
	// Factor, those that turn more than Fast times are kept, and those between are blended.
	Slow, Fast float64
	WholePairs bool    // YaRN's blend starts and ends at a pair
	Scale      float64 // YaRN's factor on the sines and cosines
	// Share, unless it is 0, is the part of each head that is rotated. The type proportional
	// pairs across the whole head and leaves the slower pairs still. Others pair within the head's start.
	Share float64
	// Interleaved pairs neighbouring dimensions, and not those half the width apart.
	Interleaved bool
}

// proportional is Gemma 4's type of RoPE.
const proportional = "proportional"

// ropeFile is rope_parameters, or Transformers 4's rope_scaling.
type ropeFile struct {
	Type       string  `json:"rope_type"`
	LegacyType string  `json:"type"`
	Theta      float64 `json:"rope_theta"`
	Share      float64 `json:"partial_rotary_factor"`

	Factor          float64 `json:"factor"`
	OriginalContext float64 `json:"original_max_position_embeddings"`
	LowFreqFactor   float64 `json:"low_freq_factor"`
	HighFreqFactor  float64 `json:"high_freq_factor"`

	AttentionFactor *float64 `json:"attention_factor"`
	BetaFast        float64  `json:"beta_fast"`
	BetaSlow        float64  `json:"beta_slow"`
	MScale          float64  `json:"mscale"`
	MScaleAllDim    float64  `json:"mscale_all_dim"`
	Truncate        bool     `json:"truncate"`
	Finetuned       bool     `json:"finetuned"` // only a remark

	// These deal the pairs out to the axes of an image. In text every axis has the token's position.
	Sections            []int `json:"mrope_section"`
	SectionsInterleaved bool  `json:"mrope_interleaved"`
}

// ropeFields is the parameters of a family whose layers all have the same RoPE.
func (f *configFile) ropeFields() map[string]any {
	if len(f.Scaling) > 0 {
		return f.Scaling
	}
	return f.RoPEParameters
}

// readRotary sets c.RoPE, for such a family.
func (f *configFile) readRotary(c *Config) (err error) {
	c.RoPE, err = f.parseRoPE(f.ropeFields(), f.Theta)
	c.Context = max(c.Context, c.RoPE.reach())
	return err
}

// readRotaryByLayerType sets c.RoPE for the layers with full attention, and c.LocalRoPE for the
// sliding ones. Transformers 5 gives parameters for each type. In Transformers 4, rope_theta and
// rope_scaling are for full attention only, and sliding layers have just localTheta.
func (f *configFile) readRotaryByLayerType(c *Config, localTheta float64) error {
	byType := map[string]map[string]any{fullAttention: {}, slidingAttention: {}}
	for _, kind := range slices.Sorted(maps.Keys(f.RoPEParameters)) {
		fields, isObject := f.RoPEParameters[kind].(map[string]any)
		switch {
		case f.RoPEParameters[kind] == nil:
		case isObject && byType[kind] != nil:
			byType[kind] = fields
		default:
			return fmt.Errorf("rope_parameters of a %s model has an object for full_attention and one for sliding_attention; %.80q is not supported", f.ModelType, kind)
		}
	}
	maps.Copy(byType[fullAttention], f.Scaling)

	var fullErr, localErr error
	c.RoPE, fullErr = f.parseRoPE(byType[fullAttention], f.Theta)
	c.LocalRoPE, localErr = f.parseRoPE(byType[slidingAttention], localTheta)
	c.Context = max(c.Context, c.RoPE.reach())
	for _, kind := range f.LayerTypes {
		c.LocalLayers = append(c.LocalLayers, kind == slidingAttention)
	}
	// Transformers reads this key beside the parameters only if all layers share them.
	return cmp.Or(f.refuseUnless("original_max_position_embeddings", "null"), fullErr, localErr)
}

// parseRoPE reads one set of parameters. defaultTheta counts if they have no rope_theta.
func (f *configFile) parseRoPE(fields map[string]any, defaultTheta float64) (RoPE, error) {
	if f.HeadDim%2 != 0 {
		return RoPE{}, fmt.Errorf("head_dim %d is odd, and RoPE needs pairs", f.HeadDim)
	}
	text, _ := json.Marshal(fields) // it came from JSON
	p := ropeFile{Theta: defaultTheta, Share: 1, OriginalContext: float64(f.Context), Truncate: true}
	if f.RotaryShare != nil {
		p.Share = *f.RotaryShare
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	unknown := decoder.Decode(&p) // which still sets the rest

	r := RoPE{Type: cmp.Or(p.Type, p.LegacyType, "default"), Theta: p.Theta}
	original, valid := cmp.Or(f.OriginalContext, p.OriginalContext), true
	switch r.Type {
	case "default":
	case proportional:
		r.Factor, valid = cmp.Or(p.Factor, 1), p.Factor >= 0
	case "linear":
		r.Factor, valid = p.Factor, p.Factor > 0
	case "llama3", "yarn":
		r.Factor, r.OriginalContext = p.Factor, original
		r.Slow, r.Fast = p.LowFreqFactor, p.HighFreqFactor
		if r.Type == "yarn" && original > 0 {
			r.Factor = cmp.Or(p.Factor, float64(f.Context)/original)
			r.Slow, r.Fast = cmp.Or(p.BetaSlow, 1), cmp.Or(p.BetaFast, 32)
			r.WholePairs = p.Truncate
			r.Scale = p.yarnScale(r.Factor)
			valid = r.Theta > 1 && r.Scale > 0 && r.Scale < math.MaxFloat32
		}
		valid = valid && r.Factor > 0 && original > 0 && r.Slow > 0 && (r.Fast > r.Slow || r.Fast == r.Slow && r.Type == "yarn")
	default:
		return RoPE{}, fmt.Errorf("RoPE type %.80q is not supported, only default, linear, llama3, proportional and yarn", r.Type)
	}
	if p.Share != 1 {
		r.Share = p.Share
	}
	switch theta, given := f.RoPEParameters["rope_theta"].(float64); {
	case given && theta != r.Theta:
		// Model cards say to add rope_scaling for long contexts, and Transformers then quietly forgets the model's theta.
		return RoPE{}, fmt.Errorf("rope_scaling replaces rope_parameters, and so loses its rope_theta of %v; move the keys of rope_scaling into rope_parameters", theta)
	case unknown != nil:
		return RoPE{}, fmt.Errorf("these RoPE parameters are not supported: %.200s", unknown.Error())
	case p.Share != 1 && !f.partialRoPE && r.Type != proportional:
		return RoPE{}, fmt.Errorf("partial_rotary_factor %v is not supported in a %s model", p.Share, f.ModelType)
	case p.Share <= 0 || p.Share > 1 || r.width(f.HeadDim) == 0 || r.width(f.HeadDim)%2 != 0:
		return RoPE{}, fmt.Errorf("partial_rotary_factor %v does not give whole pairs of a head of %d", p.Share, f.HeadDim)
	case !valid || r.Theta <= 0:
		return RoPE{}, fmt.Errorf("the parameters of RoPE type %q are missing or out of range: theta %v and %.200s", r.Type, r.Theta, text)
	}
	return r, nil
}

func (p *ropeFile) yarnScale(factor float64) float64 {
	switch {
	case p.AttentionFactor != nil:
		return *p.AttentionFactor
	case p.MScale != 0 && p.MScaleAllDim != 0:
		return mScale(factor, p.MScale) / mScale(factor, p.MScaleAllDim)
	}
	return mScale(factor, 1)
}

// mScale is how much YaRN lengthens queries and keys, to keep attention sharp in a context that is longer by factor.
func mScale(factor, weight float64) float64 { return 1 + 0.1*weight*math.Log(max(factor, 1)) }

// reach is the context that YaRN gives. Users turn it on without raising max_position_embeddings.
func (r RoPE) reach() int {
	if r.Type != "yarn" {
		return 0
	}
	return int(min(r.OriginalContext*r.Factor, maxDimension))
}

// width is how many of a head's first dimensions are paired.
func (r RoPE) width(headDim int) int {
	if r.Share == 0 || r.Type == proportional {
		return headDim
	}
	return int(float64(headDim) * r.Share)
}

// invFreq is the angle per position of each pair in that width.
func (r RoPE) invFreq(dim int) []float32 {
	freqs := make([]float32, dim/2)
	turning := len(freqs)
	if r.Type == proportional {
		turning = int(cmp.Or(r.Share, 1) * float64(dim) / 2)
	}
	for i := range turning {
		// Transformers rounds at each of these steps, and far positions magnify the difference.
		freq := float64(1 / float32(math.Pow(r.Theta, float64(float32(2*i)/float32(dim)))))
		kept := 0.0
		switch r.Type {
		case "default":
			kept = 1
		case "llama3":
			kept = (r.OriginalContext*freq/(2*math.Pi) - r.Slow) / (r.Fast - r.Slow)
		case "yarn":
			first, last := r.yarnBlend(dim)
			kept = 1 - (float64(i)-first)/cmp.Or(last-first, 0.001)
		}
		kept = max(kept, 0)
		if kept < 1 {
			freq *= kept + (1-kept)/r.Factor
		}
		freqs[i] = float32(freq)
	}
	return freqs
}

// yarnBlend is the range of pairs over which YaRN goes from kept to stretched.
func (r RoPE) yarnBlend(dim int) (first, last float64) {
	pair := func(turns float64) float64 {
		return float64(dim/2) * math.Log(r.OriginalContext/(2*math.Pi*turns)) / math.Log(r.Theta)
	}
	first, last = pair(r.Fast), pair(r.Slow)
	if r.WholePairs {
		first, last = math.Floor(first), math.Ceil(last)
	}
	return max(first, 0), min(last, float64(dim-1))
}
