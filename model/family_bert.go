package model

import (
	"cmp"
	"fmt"

	"lockstep/device"
)

// bert is an encoder: it attends both ways, and puts a norm after each block.
func bert() family {
	return family{
		classes:  encoderClasses("Bert"),
		defaults: `{"max_position_embeddings": 512, "hidden_act": "gelu", "rms_norm_eps": 1e-12, "type_vocab_size": 2, "pad_token_id": 1}`,
		keys:     map[string]string{"rms_norm_eps": "layer_norm_eps"},
		modules:  modules{roots: []string{"bert."}, embedding: "embeddings.word_embeddings", layers: "encoder.layer."},

		classifier: classifier{dense: "pooler.dense", rooted: true, activation: HeadTanh, out: "classifier"},

		configure: configureBERT,
		build: encoderLayer{
			attention:     attentionSpec{q: "attention.self.query", k: "attention.self.key", v: "attention.self.value", out: "attention.output.dense"},
			attentionNorm: "attention.output.LayerNorm",
			mlp:           mlpModules{up: "intermediate.dense", down: "output.dense"},
			mlpNorm:       "output.LayerNorm",
		}.build,
	}
}

// roberta is BERT with positions that count from after the padding token's id.
func roberta(class string) family {
	family := bert()
	family.classes = encoderClasses(class)
	family.modules.roots = []string{"roberta."}
	family.classifier = robertaClassifier()
	family.configure = func(f *configFile, c *Config) error {
		if f.Padding < 0 || f.Padding >= c.Context-1 {
			return fmt.Errorf("pad_token_id %d leaves none of the %d positions", f.Padding, c.Context)
		}
		c.FirstPosition = f.Padding + 1
		c.Context -= c.FirstPosition
		return configureBERT(f, c)
	}
	return family
}

func robertaClassifier() classifier {
	return classifier{dense: "classifier.dense", activation: HeadTanh, out: "classifier.out_proj"}
}

// distilBERT is BERT without token types, and with other names.
func distilBERT() family {
	return family{
		classes:  encoderClasses("DistilBert"),
		defaults: bert().defaults,
		keys: map[string]string{
			"num_hidden_layers": "n_layers", "hidden_size": "dim", "intermediate_size": "hidden_dim",
			"num_attention_heads": "n_heads", "hidden_act": "activation",
		},
		modules: modules{roots: []string{"distilbert."}, embedding: "embeddings.word_embeddings", layers: "transformer.layer."},

		classifier: classifier{dense: "pre_classifier", activation: HeadReLU, out: "classifier"},

		configure: configureEncoder,
		build: encoderLayer{
			attention:     attentionSpec{q: "attention.q_lin", k: "attention.k_lin", v: "attention.v_lin", out: "attention.out_lin"},
			attentionNorm: "sa_layer_norm",
			mlp:           mlpModules{up: "ffn.lin1", down: "ffn.lin2"},
			mlpNorm:       "output_layer_norm",
		}.build,
	}
}

func encoderClasses(class string) []string {
	return []string{class + "Model", class + "ForMaskedLM", class + "ForPreTraining"}
}

func configureEncoder(f *configFile, c *Config) error {
	c.Bidirectional = true
	c.QKVBias, c.OutBias, c.MLPBias = true, true, true
	return cmp.Or(f.refuseUnless("is_decoder", "false"), f.refuseUnless("is_causal", "false"), f.readGELU(c), f.readWindows(c, noWindows))
}

func configureBERT(f *configFile, c *Config) error {
	c.TokenTypes = f.TokenTypes
	return cmp.Or(configureEncoder(f, c), f.checkSize("type_vocab_size", c.TokenTypes, maxDimension))
}

// encoderLayer names the modules of an encoder's layer.
type encoderLayer struct {
	attention              attentionSpec
	mlp                    mlpModules
	attentionNorm, mlpNorm string // after their blocks
}

// build treats the norm after each block as the norm before the next. The only
// difference is that the residual stream goes on from the norm's output.
func (names encoderLayer) build(b *builder) stack {
	norm := func(module string) device.Norm {
		n := b.norm(module, layerNorm)
		n.Replace = true
		return n
	}
	tokens := b.embedding()
	tokens.Positions, tokens.secondType = b.learnedPositions(b.root+"embeddings.position_embeddings", b.root+"embeddings.token_type_embeddings")
	previous := norm(b.root + "embeddings.LayerNorm")
	layers := b.layers(func(b *builder, _ int, in string) layer {
		l := layer{
			mixer: residual{previous, b.attention(in, names.attention)},
			ffn:   residual{norm(in + names.attentionNorm), b.mlp(in, names.mlp)},
		}
		previous = norm(in + names.mlpNorm)
		return l
	})
	return stack{embedding: tokens, layers: layers, norm: previous}
}
