package model_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/model"
	"lockstep/model/modeltest"
	"lockstep/test/fixture"
)

func TestReferencesCatchMisreadMixtures(t *testing.T) {
	for _, c := range []struct {
		name, key string
		value     any
	}{
		{"gpt-oss", "num_experts_per_tok", 2}, {"gpt-oss", "sliding_window", 10}, {"gpt-oss", "layer_types", nil},
		{"gpt-oss", "rope_parameters", map[string]any{"rope_type": "yarn", "rope_theta": 300, "factor": 4, "original_max_position_embeddings": 32}},
		{"gpt-oss-mxfp4", "rope_parameters", map[string]any{"rope_type": "default"}}, {"gpt-oss-mxfp4", "rope_theta", 10000},
		{"glm4-moe", "topk_group", 4}, {"glm4-moe", "n_group", 3}, {"glm4-moe", "routed_scaling_factor", 1},
		{"glm4-moe", "norm_topk_prob", false}, {"glm4-moe", "partial_rotary_factor", 1}, {"glm4-moe-fused", "norm_topk_prob", true},
	} {
		if exact.run(t, changed(t, c.name, map[string]any{c.key: c.value})).MatchFloat32() == nil {
			t.Errorf("%s still matches with %s %v", c.name, c.key, c.value)
		}
	}

	zero := eachByte(func(byte) byte { return 0 })
	for _, m := range []misreading{
		{"the ups for the gates", "gpt-oss", `gate_up_proj$`, roll(2)},
		{"the ups' biases for the gates'", "gpt-oss", `gate_up_proj_bias$`, roll(1)},
		{"a row for each output", "gpt-oss", `down_proj$`, transposeSquares},
		{"the next expert's biases", "gpt-oss", `down_proj_bias$`, roll(0)},
		{"no bias in the router", "gpt-oss", `router\.bias$`, zero},
		{"the next head's sink", "gpt-oss", `sinks$`, roll(0)},
		{"the ups for the gates", "gpt-oss-mxfp4", `gate_up_proj_(blocks|scales|bias)$`, roll(1)},
		{"the high nibble first", "gpt-oss-mxfp4", packedCodes, eachByte(swapNibbles)},
		{"no choice bias", "glm4-moe", `correction_bias$`, zero},
		{"no shared expert", "glm4-moe", `shared_experts\.down_proj`, zero},
		{"a router in bf16", "glm4-moe-fused", `\.gate\.weight$`, eachFloat(func(v float32) float32 { return rounded(v, device.BF16) })},
	} {
		if exact.run(t, m.apply(t, "../families/"+m.folders)).MatchFloat32() == nil {
			t.Errorf("%s still matches with %s", m.folders, m.name)
		}
	}
}

// To lower every bias alike changes no choice. It would change shares that held the biases, and would
// let in the experts of other groups if those only had their scores set to 0.
func TestAChoiceBiasHasNoPartInTheShares(t *testing.T) {
	lowered := misreading{tensors: `correction_bias$`, edit: eachFloat(func(v float32) float32 { return v - 2 })}
	fixture.Must(t, exact.run(t, lowered.apply(t, "../families/glm4-moe")).MatchFloat32())
}

func eachFloat(change func(float32) float32) func([]storedTensor) {
	return func(tensors []storedTensor) {
		for _, t := range tensors {
			values := device.View[float32](slices.Clone(t.data))
			for i, v := range values {
				values[i] = change(v)
			}
			copy(t.data, device.Raw(values))
		}
	}
}

func rounded(v float32, t device.DType) float32 {
	values, data := []float32{v}, make([]byte, t.Size())
	device.Narrow(data, values, t)
	device.Widen(values, data, t)
	return values[0]
}

// transposeSquares transposes each expert's square matrix of 16-bit numbers.
func transposeSquares(tensors []storedTensor) {
	for _, t := range tensors {
		n := t.Shape[1]
		for square := range slices.Chunk(t.data, 2*n*n) {
			for i, b := range slices.Clone(square) {
				row, col := i/2/n, i/2%n
				square[2*(col*n+row)+i%2] = b
			}
		}
	}
}

func TestUnsupportedMixturesAreRefusedByName(t *testing.T) {
	for _, c := range []struct {
		name, key string
		value     any
		want      string // beside the key, if it is empty
	}{
		{"gpt-oss", "swiglu_limit", 5, ""}, {"gpt-oss", "swiglu_alpha", 1, ""}, {"gpt-oss", "num_local_experts", 0, ""},
		{"gpt-oss", "intermediate_size", 22, "gate_up_proj"}, {"gpt-oss", "attention_bias", false, "k_proj.bias"},
		{"glm4-moe", "n_group", 5, ""}, {"glm4-moe", "n_group", 12, ""}, {"glm4-moe", "n_group", 33, ""},
		{"glm4-moe", "topk_group", 5, ""}, {"glm4-moe", "num_experts_per_tok", 7, "topk_group"}, {"glm4-moe", "n_routed_experts", 0, ""},
		{"glm4-moe", "n_shared_experts", 0, ""}, {"glm4-moe", "routed_scaling_factor", 0, ""}, {"glm4-moe", "scoring_func", "softmax", ""},
		{"glm4-moe", "topk_method", "greedy", ""}, {"glm4-moe", "use_qk_norm", false, "k_norm.weight"},
		{"glm4-moe", "first_k_dense_replace", 2, "layers.1.mlp.gate_proj"},
	} {
		if c.want == "" {
			c.want = c.key
		}
		dir := changed(t, c.name, map[string]any{c.key: c.value})
		if _, err := find(t, dir); !strings.Contains(strings.ReplaceAll(fmt.Sprint(err), dir, ""), c.want) {
			t.Errorf("%s with %s %v: got %v, want an error with %s", c.name, c.key, c.value, err, c.want)
		}
	}
}

func TestAFloat32RouterLeavesTheModelInItsOwnType(t *testing.T) {
	stored, err := find(t, modeltest.Dir("glm4-moe-fused"))
	fixture.Must(t, err)
	if got := stored.WeightType(); got != device.F16 {
		t.Errorf("the weights count as %s", got)
	}
}

// routerSpy is a device that notes its routers.
type routerSpy struct {
	device.Device
	specs *[]device.RouterSpec
}

func (d routerSpy) NewRouter(spec device.RouterSpec) (device.Router, error) {
	*d.specs = append(*d.specs, spec)
	return d.Device.NewRouter(spec)
}

func TestRanksHoldWholeExpertsOnlyWhereSlicesWouldCutGroups(t *testing.T) {
	for _, c := range []struct {
		name  string
		split model.Split
		held  []int // by each rank; 0 is a slice of every expert
	}{
		{"gpt-oss-mxfp4", model.ByInput, []int{3, 2, 2}}, {"gpt-oss-mxfp4", model.ByInput, []int{0, 0}},
		{"gpt-oss-mxfp4", model.ByOutput, []int{0, 0, 0}}, {"gpt-oss", model.ByInput, []int{0, 0, 0}},
	} {
		fixture.Must(t, setup{ranks: len(c.held), cpu: exact.cpu}.onRanks(t, func(d device.Device, g collective.Group) error {
			var specs []device.RouterSpec
			result, err := modeltest.Run(modeltest.Dir(c.name), routerSpy{d, &specs}, g, modeltest.Options{Split: c.split})
			if err != nil {
				return err
			}
			if got := specs[0].Held; got != c.held[g.Rank()] {
				t.Errorf("%+v: rank %d holds %d", c, g.Rank(), got)
			}
			return result.MatchFloat32()
		}))
	}
}
