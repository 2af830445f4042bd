package model

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"lockstep/device"
	"lockstep/internal/excerpt"
)

const (
	// maxDimension bounds every size in a config, so that products of them cannot overflow.
	maxDimension = 1 << 24
	maxLayers    = 1 << 12
)

// configFile is config.json as Transformers 4 and 5 write it, in Llama's spelling.
type configFile struct {
	family
	raw map[string]json.RawMessage

	ModelType     string   `json:"model_type"`
	Architectures []string `json:"architectures"`

	Layers       int     `json:"num_hidden_layers"`
	Hidden       int     `json:"hidden_size"`
	Intermediate int     `json:"intermediate_size"`
	Heads        int     `json:"num_attention_heads"`
	KVHeads      int     `json:"num_key_value_heads"`
	HeadDim      int     `json:"head_dim"`
	Vocab        int     `json:"vocab_size"`
	Context      int     `json:"max_position_embeddings"`
	TokenTypes   int     `json:"type_vocab_size"`
	Padding      int     `json:"pad_token_id"`
	NormEps      float32 `json:"rms_norm_eps"`
	TiedHead     bool    `json:"tie_word_embeddings"`

	Activation    string `json:"hidden_act"`
	AttentionBias bool   `json:"attention_bias"`
	MLPBias       bool   `json:"mlp_bias"`
	Causal        bool   `json:"is_causal"`

	Theta           float64        `json:"rope_theta"`
	RotaryShare     *float64       `json:"partial_rotary_factor"`
	OriginalContext float64        `json:"original_max_position_embeddings"`
	Scaling         map[string]any `json:"rope_scaling"`
	RoPEParameters  map[string]any `json:"rope_parameters"`

	Window      *int     `json:"sliding_window"`
	UseWindow   bool     `json:"use_sliding_window"`
	FirstWindow int      `json:"max_window_layers"`
	LayerTypes  []string `json:"layer_types"`

	Experts            int   `json:"num_experts"`
	Chosen             int   `json:"num_experts_per_tok"`
	ExpertIntermediate int   `json:"moe_intermediate_size"`
	Renormalize        bool  `json:"norm_topk_prob"`
	SparseStep         int   `json:"decoder_sparse_step"`
	DenseLayers        []int `json:"mlp_only_layers"`

	// Models spell the number of their draft layers in three ways.
	NextNLayers     int `json:"num_nextn_predict_layers"`
	MTPLayers       int `json:"num_mtp_layers"`
	MTPHiddenLayers int `json:"mtp_num_hidden_layers"`

	RemoteCode map[string]any `json:"auto_map"`
}

func parseConfig(data []byte) (Config, error) {
	f, err := decodeConfig(data)
	if err != nil {
		return Config{}, err
	}
	if err := cmp.Or(f.supported(), f.checkSizes()); err != nil {
		return Config{}, err
	}
	c := Config{
		Type: f.ModelType, Layers: f.Layers, Hidden: f.Hidden, Intermediate: f.Intermediate,
		Heads: f.Heads, KVHeads: f.KVHeads, HeadDim: f.HeadDim, Vocab: f.Vocab, Context: f.Context,
		NormEps: f.NormEps, TiedHead: f.TiedHead, Bidirectional: !f.Causal,
		OwnCode:     f.RemoteCode["AutoModel"] != nil || f.RemoteCode["AutoModelForCausalLM"] != nil,
		DraftLayers: min(max(f.NextNLayers, f.MTPLayers, f.MTPHiddenLayers, 0), maxLayers),
	}
	if err := f.configure(f, &c); err != nil {
		return Config{}, err
	}
	c.Headless = c.Bidirectional || f.is(f.classes[0]) || f.classifies()
	err = f.readHead(&c)
	return c, err
}

// decodeConfig finds the family, and applies its spellings and defaults.
func decodeConfig(data []byte) (*configFile, error) {
	f := &configFile{NormEps: 1e-6, Theta: 10000, Activation: "silu", Causal: true}
	if err := json.Unmarshal(data, &f.raw); err != nil {
		return nil, err
	}
	if json.Unmarshal(f.raw["model_type"], &f.ModelType) != nil {
		return nil, errors.New("there is no model_type, so this is not a Transformers model")
	}
	all := families()
	family, known := all[f.ModelType]
	if !known {
		return nil, fmt.Errorf("model_type %s is not supported; Lockstep runs %s", excerpt.Quote(f.ModelType), strings.Join(slices.Sorted(maps.Keys(all)), ", "))
	}
	f.family = family
	if f.nested {
		if err := f.enterTextConfig(); err != nil {
			return nil, err
		}
	}
	if err := cmp.Or(json.Unmarshal([]byte(f.defaults), f), f.decode(f)); err != nil {
		return nil, err
	}
	f.KVHeads = cmp.Or(f.KVHeads, f.Heads)
	f.HeadDim = cmp.Or(f.HeadDim, f.Hidden/max(f.Heads, 1))
	f.Intermediate = cmp.Or(f.Intermediate, f.mlpRatio*f.Hidden)
	return f, nil
}

// enterTextConfig replaces the file's keys by those under text_config, except those that describe the whole checkpoint.
func (f *configFile) enterTextConfig() error {
	var text map[string]json.RawMessage
	if json.Unmarshal(f.raw["text_config"], &text) != nil || text == nil {
		return fmt.Errorf("the config of a %s model needs an object as its text_config", f.ModelType)
	}
	for _, key := range []string{"model_type", "architectures", "tie_word_embeddings"} {
		delete(text, key)
	}
	for _, key := range []string{"architectures", "tie_word_embeddings", "auto_map", "configuration_files", "transformers_weights"} {
		if value, ok := f.raw[key]; ok && string(value) != "null" {
			text[key] = value
		}
	}
	f.raw = text
	return nil
}

// decode sets the fields of a struct from the file's keys, in Llama's spelling.
func (f *configFile) decode(fields any) error {
	spelled := maps.Clone(f.raw)
	for key, own := range f.keys {
		if value, ok := f.raw[own]; ok {
			spelled[key] = value
		}
	}
	data, _ := json.Marshal(spelled) // it came from JSON
	err := json.Unmarshal(data, fields)
	if mistyped, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Errorf("%s cannot be a JSON %.80s", f.spelling(mistyped.Field), mistyped.Value)
	}
	return err
}

// spelling is the name that a key has in the file.
func (f *configFile) spelling(key string) string {
	if _, ok := f.raw[key]; ok {
		return key
	}
	return f.family.spelling(key)
}

// is reports whether the model was saved by a class. Early Llama checkpoints say LLaMAForCausalLM.
func (f *configFile) is(class string) bool {
	return len(f.Architectures) > 0 && strings.EqualFold(f.Architectures[0], class)
}

func (f *configFile) supported() error {
	if len(f.Architectures) > 0 && !slices.ContainsFunc(f.classes, f.is) && !f.classifies() {
		return fmt.Errorf("architecture %s is not supported; of model_type %q, Lockstep runs %s", excerpt.Quote(f.Architectures[0]), f.ModelType,
			strings.TrimSuffix(strings.Join(f.classes, ", ")+", "+f.classifierClass(), ", "))
	}
	// These keys change the answers, unless they are null or have the value beside them.
	for _, neutral := range [][2]string{
		{"rope_interleaved", "false"}, {"position_embedding_type", `"absolute"`},
		{"scale_attn_weights", "true"}, {"scale_attn_by_inverse_layer_idx", "false"}, {"add_cross_attention", "false"},
		{"use_bidirectional_attention", "false"}, {"attention_chunk_size", "null"}, {"dual_chunk_attention_config", "null"},
		{"pruned_heads", "{}"}, {"per_layer_config", "{}"},
		// These two send Transformers to other files.
		{"configuration_files", "[]"}, {"transformers_weights", `"model.safetensors"`},
	} {
		if err := f.refuseUnless(neutral[0], neutral[1]); err != nil && !slices.Contains(f.follows, neutral[0]) {
			return err
		}
	}
	return nil
}

// refuseUnless refuses a key that has a value other than neutral, which is compact JSON.
func (f *configFile) refuseUnless(key, neutral string) error {
	var value any
	_ = json.Unmarshal(f.raw[key], &value) // it is absent, or was parsed before
	if text, _ := json.Marshal(value); value != nil && string(text) != neutral {
		return fmt.Errorf("%s %.80s is not supported", key, text)
	}
	return nil
}

// checkActivation refuses any activation but the family's, which has these names.
func (f *configFile) checkActivation(names ...string) error {
	if !slices.Contains(names, f.Activation) {
		return fmt.Errorf("%s %.80q is not supported in a %s model, only %q", f.spelling("hidden_act"), f.Activation, f.ModelType, names)
	}
	return nil
}

// readGELU reads the activation of an MLP without a gate.
func (f *configFile) readGELU(c *Config) error {
	c.Activation = device.GELUTanh
	if f.Activation == "gelu" {
		c.Activation = device.GELU
	}
	return f.checkActivation("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
}

func (f *configFile) checkSize(key string, value, most int) error {
	if value < 1 || value > most {
		return fmt.Errorf("%s is %d, and must be from 1 to %d", f.spelling(key), value, most)
	}
	return nil
}

func (f *configFile) checkSizes() error {
	if err := cmp.Or(
		f.checkSize("num_hidden_layers", f.Layers, maxLayers), f.checkSize("hidden_size", f.Hidden, maxDimension),
		f.checkSize("intermediate_size", f.Intermediate, maxDimension), f.checkSize("num_attention_heads", f.Heads, maxDimension),
		f.checkSize("num_key_value_heads", f.KVHeads, maxDimension), f.checkSize("head_dim", f.HeadDim, maxDimension),
		f.checkSize("vocab_size", f.Vocab, maxDimension), f.checkSize("max_position_embeddings", f.Context, maxDimension),
	); err != nil {
		return err
	}
	if f.Heads%f.KVHeads != 0 {
		return fmt.Errorf("%d attention heads do not divide among %d KV heads", f.Heads, f.KVHeads)
	}
	if len(f.DenseLayers) > maxLayers {
		return fmt.Errorf("mlp_only_layers has %d entries for %d layers", len(f.DenseLayers), f.Layers)
	}
	if f.NormEps < 0 {
		return fmt.Errorf("%s is negative", f.spelling("rms_norm_eps"))
	}
	return nil
}
