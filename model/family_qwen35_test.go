package model_test

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"lockstep/device"
	"lockstep/model"
	"lockstep/model/modeltest"
	"lockstep/test/fixture"
)

// regroup reads each tensor as a grid of equal pieces with that many rows, and transposes the grid.
func regroup(rows, cols int) func([]storedTensor) {
	return func(tensors []storedTensor) {
		for _, t := range tensors {
			pieces := slices.Collect(slices.Chunk(slices.Clone(t.data), len(t.data)/(rows*cols)))
			for i, piece := range pieces {
				copy(t.data[(i%cols*rows+i/cols)*len(piece):], piece)
			}
		}
	}
}

// shift adds to each number of vectors in float32 or bfloat16.
func shift(by float32) func([]storedTensor) {
	return func(tensors []storedTensor) {
		for _, t := range tensors {
			values, dtype := make([]float32, t.Shape[0]), device.BF16
			if len(t.data) == 4*len(values) {
				dtype = device.F32
			}
			device.Widen(values, t.data, dtype)
			for i := range values {
				values[i] += by
			}
			device.Narrow(t.data, values, dtype)
		}
	}
}

func TestReferencesCatchMisreadQwen35Weights(t *testing.T) {
	for _, m := range []misreading{
		{"all queries before all gates", "qwen3-5", `q_proj`, regroup(2, 4)},
		{"an output norm that scales by 1+w", "qwen3-5", `linear_attn\.norm`, shift(1)},
		{"layer norms that scale by w", "qwen3-5", `layernorm`, shift(-1)},
		{"norms of queries and keys that scale by w", "qwen3-5", `[qk]_norm`, shift(-1)},
		{"the convolution's taps out of turn", "qwen3-5", `conv1d`, roll(2)},
		{"steps for betas", "qwen3-5", `\.0\.linear_attn\.in_proj_[ab]\.`, exchange},
		{"another head's rate of decay", "qwen3-5", `A_log`, roll(0)},
		{"another head's bias of the step", "qwen3-5", `dt_bias`, roll(0)},
		{"a state that fades a hundredth faster", "qwen3-5-text", `A_log`, shift(0.01)},
		{"fused experts with all gates before all ups", "qwen3-5-moe", `gate_up_proj`, regroup(6, 2)},
		{"another gate of the shared expert", "qwen3-5-moe", `shared_expert_gate`, roll(1)},
		{"all betas before all steps", "qwen3-next", `in_proj_ba`, regroup(2, 2)},
	} {
		if exact.run(t, m.apply(t, filepath.Join("..", "families", m.folders))).MatchFloat32() == nil {
			t.Errorf("%s still matches with %s", m.folders, m.name)
		}
	}
}

func TestReferencesCatchMisreadQwen35Keys(t *testing.T) {
	for _, c := range []keyChange{
		{"qwen3-next", "partial_rotary_factor", 1}, {"qwen3-next", "partial_rotary_factor", 0.5}, {"qwen3-next", "rope_theta", 10000},
		{"qwen3-next", "norm_topk_prob", false}, {"qwen3-5-text", "rms_norm_eps", 1e-6},
	} {
		c.wantOtherAnswers(t)
	}
}

func TestUnsupportedQwen35ConfigsAreRefusedByName(t *testing.T) {
	for _, c := range []struct {
		key   string
		value any
	}{
		{"linear_key_head_dim", 48}, {"linear_value_head_dim", 256}, {"linear_value_head_dim", "wide"}, {"linear_conv_kernel_dim", 5},
		{"linear_num_key_heads", 0}, {"linear_num_value_heads", 7}, {"output_gate_type", "sigmoid"}, {"output_gate_type", "relu"},
		{"attn_output_gate", false}, {"is_causal", false}, {"hidden_act", "gelu"}, {"shared_expert_intermediate_size", 0},
		{"layer_types", []string{"linear_attention", "linear_attention"}}, {"layer_types", []string{"sliding_attention", "full_attention"}},
	} {
		if _, err := model.ReadConfig(changed(t, "qwen3-next", map[string]any{c.key: c.value})); !strings.Contains(fmt.Sprint(err), c.key) {
			t.Errorf("%s %v: got %v", c.key, c.value, err)
		}
	}
	for key, value := range map[string]any{"norm_topk_prob": false, "decoder_sparse_step": 2, "mlp_only_layers": []int{1}} {
		changes := map[string]any{"model_type": "qwen3_5_moe_text", "architectures": nil, "mlp_only_layers": nil}
		changes[key] = value
		if _, err := model.ReadConfig(changed(t, "qwen3-next", changes)); !strings.Contains(fmt.Sprint(err), key) {
			t.Errorf("Qwen3.5 with %s %v: got %v", key, value, err)
		}
	}
}

func TestRanksMayNotExceedLinearHeads(t *testing.T) {
	c, err := model.ReadConfig(modeltest.Dir("qwen3-5-text"))
	fixture.Must(t, err)
	c.Heads = 8
	fixture.Must(t, c.CheckRanks(4))
	if err := c.CheckRanks(5); !strings.Contains(fmt.Sprint(err), "4 linear attention heads") {
		t.Errorf("got %v", err)
	}
}
