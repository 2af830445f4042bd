package model_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/internal/permanent"
	"lockstep/model"
	"lockstep/model/checkpoint"
	"lockstep/model/modeltest"
	"lockstep/test/fixture"
)

func copyQuantized(t *testing.T, folder string, changes map[string]any) string {
	return fixture.Copy(t, filepath.Join("quantized", folder), "config.json", changes)
}

func expectError(t *testing.T, err error, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(fmt.Sprint(err), phrase) {
			t.Errorf("got %v, want an error with %q", err, phrases)
			return
		}
	}
}

func TestMissingMisshapenAndUnreadScalesAreRefusedByName(t *testing.T) {
	needed := regexp.MustCompile(scales + "|" + fusedScales + "|" + zeroPoints + `|\.weight_(scale_2|global_scale)$`)
	eachQuantized(t, func(t *testing.T, dir string) {
		ckpt, err := checkpoint.Open(dir)
		fixture.Must(t, err)
		defer ckpt.Close()
		seen := map[string]bool{} // one tensor of each kind is enough
		for _, name := range ckpt.Names() {
			kind := needed.FindString(name)
			if kind == "" || seen[kind] {
				continue
			}
			seen[kind] = true
			for _, spoil := range []func(entries map[string]any){
				func(entries map[string]any) {
					entries["score.weight"] = entries[name] // a name that may be left unread
					delete(entries, name)
				},
				func(entries map[string]any) {
					entry := entries[name].(map[string]any)
					entry["shape"] = append([]any{1, 1, 1}, entry["shape"].([]any)...)
				},
				func(entries map[string]any) {
					entries[name+"_3"] = map[string]any{"dtype": "F32", "shape": []int{0}, "data_offsets": []int{0, 0}}
				},
			} {
				spoilt := copyQuantized(t, filepath.Base(dir), nil)
				editWeights(t, spoilt, func(entries map[string]any, data []byte) []byte {
					spoil(entries)
					return data
				})
				_, err := find(t, spoilt)
				// A missing scale is called by its usual spelling, which the checkpoint may not have used.
				expectError(t, err, name[:len(name)-len(kind)], "config belongs to these weights")
			}
		}
		if len(seen) == 0 {
			t.Error("it has no scale")
		}
	})
}

func TestConfigsThatDisagreeWithTheTensorsAreRefused(t *testing.T) {
	type object = map[string]any
	for _, c := range []struct {
		folder   string
		settings object
		want     string
	}{
		{"quantized/fp8-block", nil, "no quantization_config says"},
		{"quantized/awq", nil, "no quantization_config says"},
		{"quantized/fp8-tensor", object{"quant_method": "fp8", "modules_to_not_convert": []string{"down_proj"}}, "says that model.layers.0.mlp.down_proj is"},
		{"quantized/fp8-tensor", object{"quant_method": "fp8", "weight_block_size": []int{16, 16}}, "has shape"},
		{"quantized/ct-w8a8", object{"quant_method": "fbgemm_fp8"}, "has type I8"},
		{"quantized/awq", object{"quant_method": "gptq", "bits": 4, "group_size": 32}, "qweight has shape"},
		{"quantized/gptq-gpt2", object{"quant_method": "fp8"}, "holds a Conv1D"},
		{"quantized/mxfp4-qwen3-moe", object{"quant_algo": "NVFP4", "ignore": []string{"*self_attn*"}}, "holds fused experts"},
		{"families/qwen3", object{"quant_method": "fp8"}, "if it was never quantised"},
	} {
		dir := fixture.Copy(t, c.folder, "config.json", object{"quantization_config": c.settings})
		sideFiles, err := filepath.Glob(filepath.Join(dir, "quant*_config.json"))
		fixture.Must(t, err)
		for _, file := range sideFiles {
			fixture.Must(t, os.Remove(file))
		}
		_, err = find(t, dir)
		expectError(t, err, c.want)
	}
}

// fill repeats some bytes over the tensors.
func fill(bytes ...byte) func([]storedTensor) {
	return func(tensors []storedTensor) {
		for _, t := range tensors {
			copy(t.data, slices.Repeat(bytes, len(t.data)))
		}
	}
}

func TestImpossibleValuesAreRefusedAsTheyLoad(t *testing.T) {
	const module = "model.layers.0.mlp.down_proj."
	for _, c := range []struct {
		folder, leaf string
		edit         func([]storedTensor)
		want         string
	}{
		{"gptq", "g_idx", roll(0), "act-order is not supported"},
		{"gptq", "qzeros", fill(0x88), "zero point of 9"},
		{"gptq", "scales", fill(0x00, 0x7c), "a scale of +Inf"},
		{"fp8-block", "weight_scale_inv", fill(0xff), "a scale of NaN"},
		{"modelopt-nvfp4", "weight_scale", fill(0x7f), "a scale of NaN"},
		{"modelopt-nvfp4", "weight_scale_2", fill(0), "no usable scale"},
		{"ct-nvfp4", "weight_global_scale", fill(0), "no usable scale"},
		{"ct-mxfp4", "weight_scale", fill(0xff), "a scale of NaN"},
		{"ct-w4a16", "weight_shape", roll(0), "describes these weights"},
		{"ct-w4a8-bytes", "weight", fill(8), "more than the 4 bits"},
	} {
		dir := misreading{name: c.want, tensors: regexp.QuoteMeta(module+c.leaf) + "$", edit: c.edit}.apply(t, c.folder)
		err := exact.onRanks(t, func(d device.Device, g collective.Group) error {
			_, err := modeltest.Run(dir, d, g, modeltest.Options{})
			return err
		})
		expectError(t, err, module+c.leaf, c.want)
		if !permanent.Is(err) {
			t.Errorf("a restart would be tried after %v", err)
		}
	}
}

func TestACheckpointIsNeverQuantizedTwice(t *testing.T) {
	c, err := model.ReadConfig(fixture.Dir("quantized/awq"))
	fixture.Must(t, err)
	c.Precision.Weights = device.Int8
	_, err = model.Find(c, nil)
	expectError(t, err, "already quantised by awq")
}
