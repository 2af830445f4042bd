package model

import (
	"fmt"
	"slices"

	"lockstep/device"
)

// Multipliers are Granite's constant factors. They are zero in other families.
type Multipliers struct {
	Embedding float32 `json:"embedding_multiplier"`
	Residual  float32 `json:"residual_multiplier"` // of what each block adds to the stream
	Logits    float32 `json:"logits_scaling"`      // which divides them
}

// granite is Llama with Multipliers, and its own scale of attention's scores.
func granite() family {
	family := llama()
	family.classes = []string{"GraniteModel", "GraniteForCausalLM"}
	family.configure, family.build = configureGranite, buildGranite
	return family
}

func configureGranite(f *configFile, c *Config) error {
	own := struct {
		Multipliers
		Scores float32 `json:"attention_multiplier"`
	}{Multipliers{1, 1, 1}, 1}
	if err := f.decode(&own); err != nil {
		return err
	}
	if all := []float32{own.Embedding, own.Residual, own.Logits, own.Scores}; slices.Min(all) < 1e-6 || slices.Max(all) > 1e6 {
		return fmt.Errorf("embedding_multiplier, residual_multiplier, logits_scaling and attention_multiplier are %v, and must be from 1e-6 to 1e6", all)
	}
	c.Multipliers, c.ScoreScale = own.Multipliers, own.Scores
	return llama().configure(f, c)
}

// buildGranite spends no op on the multipliers. It keeps the stream divided by Residual, so that blocks add to it
// unscaled; an RMS norm gives the same for that stream if its epsilon is divided twice. The last norm scales the logits.
func buildGranite(b *builder) stack {
	m := b.Multipliers
	b.NormEps /= m.Residual * m.Residual
	s := stack{embedding: b.embedding(), layers: b.layers(denseLlamaLayer)}
	s.embedding.Scale = m.Embedding / m.Residual
	if b.embeds {
		m.Logits = 1
	}
	gain := b.readVector(b.root+"norm.weight", b.Hidden)
	for i := range gain {
		gain[i] /= m.Logits
	}
	s.norm = device.Norm{Gain: b.loadFloats(1, gain), Eps: b.NormEps}
	return s
}
