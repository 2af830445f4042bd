package model_test

import (
	"testing"

	"lockstep/model"
	"lockstep/model/modeltest"
	"lockstep/test/fixture"
)

func TestReferencesCatchMisreadKeysOfLlamaLikes(t *testing.T) {
	for _, c := range []struct {
		name, key string
		value     any
	}{
		{"phi3", "sliding_window", 26}, {"phi3", "max_position_embeddings", 1024}, {"phi3-long", "original_max_position_embeddings", 128},
		{"smollm3", "no_rope_layers", []int{1, 1, 1}}, {"smollm3", "use_sliding_window", false},
		{"granite", "embedding_multiplier", 1}, {"granite", "residual_multiplier", 1}, {"granite", "logits_scaling", 1},
		{"granite", "attention_multiplier", 0.4}, {"granite", "rms_norm_eps", 0.008},
		{"olmo3", "rope_scaling", nil}, {"olmo3", "sliding_window", 11},
	} {
		if exact.run(t, changed(t, c.name, map[string]any{c.key: c.value})).MatchFloat32() == nil {
			t.Errorf("%s still matches with %s %v", c.name, c.key, c.value)
		}
	}
}

func TestLongRoPEStaysShortUnlessAskedForMore(t *testing.T) {
	c, err := model.ReadConfig(modeltest.Dir("phi3"))
	fixture.Must(t, err)
	for asked, want := range map[int]int{0: 128, 128: 128, 129: 512, 513: 512} {
		if got := c.Extend(asked).Context; got != want {
			t.Errorf("asked for %d tokens, the context is %d, want %d", asked, got, want)
		}
	}
}

func TestGranite4IsRefusedWithMambaOrExperts(t *testing.T) {
	for key, value := range map[string]any{"layer_types": []string{"mamba", "attention"}, "num_local_experts": 4, "position_embedding_type": "nope"} {
		keyChange{"granite4", key, value}.wantRefusal(t)
	}
}
