package model

import "cmp"

// family is how Transformers reads one model_type.
type family struct {
	class    string            // its architectures are class + "Model" and class + one of layout.heads
	defaults string            // JSON, for the keys that config.json may leave out
	keys     map[string]string // its own spellings of configFile's keys
	layout   layout

	attentionBias, mlpBias bool // whether the keys of these names count
	qkvBias                bool // whatever they say
	headNorms              bool
	windows                windowRule
	paddedPositions        bool // positions count from after the padding token's id
	experts                *expertNames
	mixedLayers            bool // keys choose the layers with experts, their width and the renormalising
}

// spelling is the family's name for one of configFile's keys.
func (f *family) spelling(key string) string { return cmp.Or(f.keys[key], key) }

// windowRule says which layers have config.json's sliding_window.
type windowRule uint8

const (
	noWindows windowRule = iota
	allWindows
	windowsByType    // those that layer_types names, or all
	switchedWindows  // all, if use_sliding_window
	switchedByLayers // if use_sliding_window: those that layer_types names, or those from max_window_layers on
)

func families() map[string]family {
	const (
		mistral = `{"max_position_embeddings": 131072, "sliding_window": 4096}`
		qwen    = `{"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28`
		bert    = `{"max_position_embeddings": 512, "hidden_act": "gelu", "rms_norm_eps": 1e-12, "type_vocab_size": 2, "pad_token_id": 1}`
	)
	bertKeys := map[string]string{"rms_norm_eps": "layer_norm_eps"}
	return map[string]family{
		"llama":     {class: "Llama", defaults: `{"max_position_embeddings": 2048}`, layout: llamaLayout(), attentionBias: true, mlpBias: true},
		"mistral":   {class: "Mistral", defaults: mistral, layout: llamaLayout(), windows: windowsByType},
		"ministral": {class: "Ministral", defaults: mistral, layout: llamaLayout(), windows: windowsByType},
		"mixtral": {
			class: "Mixtral", defaults: `{"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2}`,
			keys: map[string]string{"num_experts": "num_local_experts"}, layout: llamaLayout(), windows: allWindows,
			experts: &expertNames{"block_sparse_moe.", "w1", "w3", "w2"},
		},
		"qwen2": {class: "Qwen2", defaults: qwen + `}`, layout: llamaLayout(), qkvBias: true, windows: switchedByLayers},
		"qwen3": {
			class: "Qwen3", defaults: qwen + `, "head_dim": 128}`, layout: llamaLayout(),
			attentionBias: true, headNorms: true, windows: switchedByLayers,
		},
		"qwen3_moe": {
			class: "Qwen3Moe", defaults: qwen + `, "num_experts_per_tok": 8, "decoder_sparse_step": 1}`,
			keys: map[string]string{"num_experts": "num_local_experts"}, layout: llamaLayout(),
			attentionBias: true, headNorms: true, windows: switchedWindows,
			experts: &expertNames{"mlp.", "gate_proj", "up_proj", "down_proj"}, mixedLayers: true,
		},
		"gpt2": {
			class: "GPT2", defaults: `{"max_position_embeddings": 1024, "hidden_act": "gelu_new", "rms_norm_eps": 1e-5, "tie_word_embeddings": true}`,
			keys: map[string]string{
				"num_hidden_layers": "n_layer", "hidden_size": "n_embd", "intermediate_size": "n_inner", "num_attention_heads": "n_head",
				"max_position_embeddings": "n_positions", "hidden_act": "activation_function", "rms_norm_eps": "layer_norm_epsilon",
			},
			layout: gpt2Layout(),
		},
		"bert":        {class: "Bert", defaults: bert, keys: bertKeys, layout: bertLayout("bert.")},
		"roberta":     {class: "Roberta", defaults: bert, keys: bertKeys, layout: bertLayout("roberta."), paddedPositions: true},
		"xlm-roberta": {class: "XLMRoberta", defaults: bert, keys: bertKeys, layout: bertLayout("roberta."), paddedPositions: true},
		"distilbert": {
			class: "DistilBert", defaults: bert, layout: distilBERTLayout(),
			keys: map[string]string{
				"num_hidden_layers": "n_layers", "hidden_size": "dim", "intermediate_size": "hidden_dim",
				"num_attention_heads": "n_heads", "hidden_act": "activation",
			},
		},
	}
}

// layout is the modules of a checkpoint. An empty name is a module that it lacks.
type layout struct {
	heads  []string // of the classes that save it
	prefix string   // of every module but the head, unless the bare model was saved

	// classic models learn their positions, centre their norms, give every module a bias and have no gate.
	classic bool
	// encoder models attend both ways, and put each norm after its block and not before.
	encoder bool
	// conv1D matrices have a row for each input, and q holds k and v too.
	conv1D bool

	embedding, positions, tokenTypes string
	outerNorm                        string // after the last layer, or in an encoder before the first
	layers                           string // followed by a number, a dot, and one of these:
	q, k, v, out, attentionNorm      string
	gate, up, down, mlpNorm          string
}

// expertNames is how a family stores experts one by one: block + "experts.N." + a module.
type expertNames struct{ block, gate, up, down string }

func llamaLayout() layout {
	return layout{
		heads: []string{"ForCausalLM"}, prefix: "model.", embedding: "embed_tokens", outerNorm: "norm", layers: "layers.",
		q: "self_attn.q_proj", k: "self_attn.k_proj", v: "self_attn.v_proj", out: "self_attn.o_proj", attentionNorm: "input_layernorm",
		gate: "mlp.gate_proj", up: "mlp.up_proj", down: "mlp.down_proj", mlpNorm: "post_attention_layernorm",
	}
}

func gpt2Layout() layout {
	return layout{
		heads: []string{"LMHeadModel"}, prefix: "transformer.", classic: true, conv1D: true,
		embedding: "wte", positions: "wpe", outerNorm: "ln_f", layers: "h.",
		q: "attn.c_attn", out: "attn.c_proj", attentionNorm: "ln_1", up: "mlp.c_fc", down: "mlp.c_proj", mlpNorm: "ln_2",
	}
}

func bertLayout(prefix string) layout {
	return layout{
		heads: []string{"ForMaskedLM", "ForPreTraining"}, prefix: prefix, classic: true, encoder: true,
		embedding: "embeddings.word_embeddings", positions: "embeddings.position_embeddings", tokenTypes: "embeddings.token_type_embeddings",
		outerNorm: "embeddings.LayerNorm", layers: "encoder.layer.",
		q: "attention.self.query", k: "attention.self.key", v: "attention.self.value", out: "attention.output.dense",
		attentionNorm: "attention.output.LayerNorm", up: "intermediate.dense", down: "output.dense", mlpNorm: "output.LayerNorm",
	}
}

func distilBERTLayout() layout {
	l := bertLayout("distilbert.")
	l.tokenTypes, l.layers = "", "transformer.layer."
	l.q, l.k, l.v, l.out, l.attentionNorm = "attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin", "sa_layer_norm"
	l.up, l.down, l.mlpNorm = "ffn.lin1", "ffn.lin2", "output_layer_norm"
	return l
}
