package model

import (
	"errors"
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
	family.configure = configureGranite
	family.build = func(b *builder) stack { return graniteStack(b, denseLlamaLayer) }
	return family
}

// granite4 is those of Granite 4 that have neither Mamba layers nor experts. Their MLP is the others' shared expert.
func granite4() family {
	family := granite()
	family.classes = []string{"GraniteMoeHybridModel", "GraniteMoeHybridForCausalLM"}
	family.keys = map[string]string{"intermediate_size": "shared_intermediate_size"}
	family.follows = []string{"position_embedding_type"}
	family.configure = configureGranite4
	family.build = func(b *builder) stack {
		return graniteStack(b, func(b *builder, i int, in string) layer {
			mlp := b.mlp(in+"shared_mlp.", mlpModules{gateUp: "input_linear", down: "output_linear"})
			return llamaLayer(b, in, b.attention(in, llamaAttention(b, i)), mlp)
		})
	}
	return family
}

func configureGranite4(f *configFile, c *Config) error {
	own := struct {
		Experts   int    `json:"num_local_experts"`
		Positions string `json:"position_embedding_type"`
	}{Experts: 8}
	if err := f.decode(&own); err != nil {
		return err
	}
	isMamba := func(kind string) bool { return kind != "attention" && kind != fullAttention }
	if own.Experts != 0 || own.Positions != "rope" || len(f.LayerTypes) != c.Layers || slices.ContainsFunc(f.LayerTypes, isMamba) {
		return errors.New(`of Granite 4, only the models without "h" in their names are supported: ` +
			`layer_types must all be attention, num_local_experts 0, and position_embedding_type "rope"`)
	}
	f.LayerTypes = nil
	return configureGranite(f, c)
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

// graniteStack spends no op on the multipliers. It keeps the stream divided by Residual, so that blocks add to it
// unscaled; an RMS norm gives the same for that stream if its epsilon is divided twice. The last norm scales the logits.
func graniteStack(b *builder, buildLayer func(b *builder, i int, in string) layer) stack {
	m := b.Multipliers
	b.NormEps /= m.Residual * m.Residual
	s := stack{embedding: b.embedding(), layers: b.layers(buildLayer)}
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
