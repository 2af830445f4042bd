package model_test

import (
	"testing"

	"lockstep/test/fixture"
)

func TestEncoderReferencesCatchMisreadKeys(t *testing.T) {
	for _, c := range []keyChange{
		{"modernbert", "local_attention", 19}, {"modernbert", "local_attention", 22}, {"modernbert", "global_attn_every_n_layers", 2},
		{"modernbert", "global_rope_theta", 50}, {"modernbert", "local_rope_theta", 700}, {"modernbert", "local_rope_theta", nil},
		{"modernbert", "norm_eps", 1e-5}, {"modernbert", "hidden_activation", "gelu_pytorch_tanh"}, {"modernbert", "hidden_activation", "silu"},
		{"modernbert-biases", "local_attention", 12}, {"modernbert-biases", "layer_types", nil}, {"modernbert-biases", "rope_parameters", nil},
		{"gemma3-bidirectional", "sliding_window", 23}, {"gemma3-bidirectional", "sliding_window", 26},
		{"gemma3-bidirectional", "use_bidirectional_attention", false},
		{"mpnet", "layer_norm_eps", 1e-12}, {"mpnet", "hidden_act", "gelu_new"},
	} {
		c.wantOtherAnswers(t)
	}
}

func TestEncodersIgnoreWhatTransformersIgnores(t *testing.T) {
	for _, c := range []keyChange{
		{"modernbert", "local_attention", 21}, {"modernbert", "sliding_window", 10}, {"modernbert", "position_embedding_type", "sans_pos"},
		{"gemma3-bidirectional", "sliding_window", 25}, {"mpnet", "pad_token_id", 0},
	} {
		fixture.Must(t, exact.run(t, changed(t, c.name, map[string]any{c.key: c.value})).MatchFloat32())
	}
}

func TestUnsupportedEncodersAreRefusedByName(t *testing.T) {
	for _, c := range []keyChange{
		{"modernbert", "local_attention", -1}, {"modernbert", "sliding_window", 20}, {"modernbert", "global_attn_every_n_layers", 0},
		{"modernbert", "hidden_activation", "relu"}, {"modernbert", "is_causal", true}, {"modernbert", "norm_bias", "yes"},
		{"modernbert", "rope_scaling", map[string]any{"rope_type": "linear", "factor": 2}},
		{"gemma3-bidirectional", "use_bidirectional_attention", "all"},
		{"mpnet", "relative_attention_num_buckets", 64}, {"mpnet", "max_position_embeddings", 2},
	} {
		c.wantRefusal(t)
	}
}
