package model_test

import (
	"cmp"
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"testing"

	"lockstep/device"
	"lockstep/test/fixture"
)

// restore stores the tensors whose names match in another way. change may alter a tensor's shape and bytes, and gives its type.
func restore(t *testing.T, dir, pattern string, change func(tensor *storedTensor, dtype string) string) {
	editWeights(t, dir, func(entries map[string]any, data []byte) (rewritten []byte) {
		delete(entries, "__metadata__")
		matched := false
		for _, name := range slices.Sorted(maps.Keys(entries)) {
			var tensor storedTensor
			entry, err := json.Marshal(entries[name])
			fixture.Must(t, cmp.Or(err, json.Unmarshal(entry, &tensor)))
			tensor.data = data[tensor.Offsets[0]:tensor.Offsets[1]]
			dtype := entries[name].(map[string]any)["dtype"].(string)
			if regexp.MustCompile(pattern).MatchString(name) {
				dtype, matched = change(&tensor, dtype), true
			}
			entries[name] = map[string]any{"dtype": dtype, "shape": tensor.Shape, "data_offsets": []int{len(rewritten), len(rewritten) + len(tensor.data)}}
			rewritten = append(rewritten, tensor.data...)
		}
		if !matched {
			t.Fatalf("no tensor matches %s", pattern)
		}
		return rewritten
	})
}

func TestSmallLayersMayBeStoredInFloat32(t *testing.T) {
	for _, pattern := range []string{`mlp\.gate\.`, `shared_expert_gate`, `in_proj_a`, `block_inject`, `index_qk`, `experts\.1\.up_proj`} {
		dir := changed(t, "qwen4-moe", nil)
		restore(t, dir, pattern, func(tensor *storedTensor, _ string) string {
			values := make([]float32, len(tensor.data)/2)
			device.Widen(values, tensor.data, device.BF16)
			tensor.data = device.Raw(values)
			return "F32"
		})
		if err := cmp.Or(exact.run(t, dir).MatchFloat32(), setup{ranks: 2}.run(t, dir).Match16()); err != nil {
			t.Errorf("with %s in float32: %v", pattern, err)
		}
	}
}

// Qwen3-VL has its experts so.
func TestFusedExpertsInFP8MayHaveARowForEachInput(t *testing.T) {
	dir := fixture.Copy(t, "quantized/fp8-block-fused-square", "config.json", nil)
	restore(t, dir, `experts\.`, func(tensor *storedTensor, dtype string) string {
		experts, rows, cols := tensor.Shape[0], tensor.Shape[1], tensor.Shape[2]
		for matrix := range slices.Chunk(tensor.data, len(tensor.data)/experts) {
			regroup(rows, cols)([]storedTensor{{data: matrix}})
		}
		tensor.Shape = []int{experts, cols, rows}
		return dtype
	})
	for ranks := 1; ranks <= 3; ranks++ {
		fixture.Must(t, setup{ranks: ranks, cpu: exact.cpu}.run(t, dir).MatchFloat32())
	}
}
