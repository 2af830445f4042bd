// Package model is the transformer, written once against a device and a group. Each rank
// loads and computes only its shard; one rank is a group of one.
//
// A layer is made of blocks (attention.go, mlp.go, moe.go), each of which finds, checks, shards
// and loads its own tensors. A family (family_*.go) reads its config.json and puts blocks together.
// The builder runs that code dry in Find and Shard, for shapes and bytes, and for real in Load.
//
// What it cannot compute exactly as Transformers does, it refuses by name in
// ReadConfig or Find. A forward pass fails only if the device or group does.
package model

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"lockstep/device"
	"lockstep/model/modelfile"
	"lockstep/model/quant"
)

// Config is the architecture of a model: all of config.json that bears on its answers.
type Config struct {
	Type                    string // model_type
	Layers, Hidden          int
	Intermediate            int // 0 if every layer has experts
	Heads, KVHeads, HeadDim int
	Vocab, Context          int
	NormEps                 float32
	Activation              device.Activation

	QKVBias, OutBias, MLPBias bool
	NormBias                  bool // each norm has a bias, in a family where that is a choice
	HeadNorm                  bool // each query and key has a norm, in a family where that is a choice

	Bidirectional bool // each token sees the whole sequence, as in an encoder
	Headless      bool // the model embeds, and cannot generate
	TiedHead      bool
	Head          Head // of an Embedder

	RoPE          RoPE  // zero if positions are learned
	FirstPosition int   // the row of learned positions for a sequence's first token
	TokenTypes    int   // rows of a table whose first is added to every token
	Windows       []int // for each layer, how many positions a token sees each way, with its own; 0 is all; or NoAttention
	Experts       Experts
	DeltaNet      DeltaNet
	Latent        Latent
	Index         Index
	Streams       Streams
	NGrams        NGrams

	ScoreScale  float32 // of attention's scores; 0 stands for 1/sqrt(HeadDim)
	LocalLayers []bool  // which layers have LocalRoPE in place of RoPE; nil in families that have one RoPE
	LocalRoPE   RoPE    // zero if they rotate nothing
	LongRoPE    LongRoPE
	GlobalKV    KVShape // of the layers that are not local; zero if they too have KVHeads and HeadDim

	KeysAsValues   bool    // global layers take their values from the keys' weights
	LayerInput     int     // the width of the vector that each layer gets for each token, or 0
	WideSharedMLP  bool    // the layers that share keys and values have an MLP of twice Intermediate
	SharedKVLayers int     // so many last layers attend to the keys and values of earlier ones
	ScoreCap       float32 // the soft cap of attention's scores; 0 is none
	LogitCap       float32 // the soft cap of the logits; 0 is none

	Multipliers Multipliers

	DraftLayers int  // that may be stored after the last, for multi-token prediction; they are not run
	OwnCode     bool // an auto_map names the model's own Python, which Transformers too leaves aside unless it is told to trust it

	Quantization quant.Scheme // zero if the weights are not stored quantised

	// Precision is not of config.json: the user chooses it.
	Precision Precision
}

// ReadConfig reads config.json in dir, and those of quant.Files that are there.
func ReadConfig(dir string) (Config, error) {
	path := filepath.Join(dir, "config.json")
	data, err := modelfile.Read(path)
	if errors.Is(err, fs.ErrNotExist) {
		return Config{}, fmt.Errorf("not a Hugging Face model folder: %w", err)
	}
	if err != nil {
		return Config{}, err
	}
	c, err := parseConfig(data)
	if err != nil {
		return Config{}, fmt.Errorf("%s: %w", path, err)
	}
	if c.Quantization, err = quant.ReadScheme(dir, data); err != nil {
		return Config{}, err
	}
	return c, nil
}

// CheckRanks says whether the model can be sharded over that many ranks.
func (c Config) CheckRanks(ranks int) error {
	if ranks > c.Heads {
		return fmt.Errorf("%d ranks exceed the model's %d attention heads; lower --tensor-parallel-size", ranks, c.Heads)
	}
	if heads := c.DeltaNet.ValueHeads; heads > 0 && ranks > heads {
		return fmt.Errorf("%d ranks exceed the model's %d linear attention heads; lower --tensor-parallel-size", ranks, heads)
	}
	return nil
}

// CheckHead says whether the model can generate.
func (c Config) CheckHead() error {
	if c.Headless {
		return fmt.Errorf("this %s model has no causal language-model head, so it can embed or classify text but not generate it", c.Type)
	}
	return nil
}

// NeedsBOS reports whether the model answers badly unless its text starts with a BOS token.
func (c Config) NeedsBOS() bool { return families()[c.Type].needsBOS }

// CheckTokens says whether an Embedder can take a sequence.
func (c Config) CheckTokens(tokens []int32) error {
	if len(tokens) == 0 {
		return errors.New("the input has no tokens")
	}
	if len(tokens) > c.Context {
		return fmt.Errorf("the input has %d tokens, and the model takes at most %d", len(tokens), c.Context)
	}
	for _, id := range tokens {
		if id < 0 || int(id) >= c.Vocab {
			return fmt.Errorf("token id %d is outside the model's vocabulary of %d", id, c.Vocab)
		}
		// Transformers gives RoBERTa's padding no position, which moves all the tokens after it.
		if int(id) == c.FirstPosition-1 {
			return fmt.Errorf("the input holds the model's padding token (id %d); remove it", id)
		}
	}
	return nil
}
