package workload

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"lockstep/device"
	"lockstep/model/checkpoint"
	"lockstep/model/modeldir"
	"lockstep/runner/generate"
	"lockstep/source/batchfile"
	"lockstep/test/fixture"
)

func asking(method string, fp8Cache bool) Models {
	return Models{Answers: generate.Options{Options: modeldir.Options{Quantization: modeldir.Quantization{Method: method, FP8Cache: fp8Cache}}}}
}

func TestAMethodMustMatchTheCheckpoint(t *testing.T) {
	methods := strings.Fields("int8 fp8 fbgemm_fp8 compressed-tensors awq gptq moe_wna16 mxfp4 modelopt")
	for model, matching := range map[string]string{
		"fp8-block": "fp8", "ct-fp8-channel": "fp8 compressed-tensors", "ct-w8a8": "int8 compressed-tensors", "ct-mixed": "compressed-tensors",
		"awq": "awq moe_wna16", "gptq": "gptq moe_wna16", "mxfp4-qwen3-moe": "mxfp4", "modelopt-nvfp4": "modelopt",
	} {
		dir := withTokenizer(t, "quantized/"+model)
		plain := settingsOf(t, Models{}, dir)
		for _, method := range methods {
			engine := asking(method, false)
			if !slices.Contains(strings.Fields(matching), method) {
				wantRefusal(t, engine.Check(Folder{Dir: dir, Ranks: 1}), dir, "--quantization "+method+" does not match")
			} else if got := settingsOf(t, engine, dir); !slices.Equal(got, plain) {
				t.Errorf("%s on %s: got %v, want %v", method, model, got, plain)
			}
		}
	}
}

func TestQuantizationIsASettingOfItsOwn(t *testing.T) {
	for _, model := range []string{decoder, encoder} {
		dir := withTokenizer(t, model)
		for _, code := range []string{"int8", "fp8"} {
			want := append(settingsOf(t, Models{}, dir), batchfile.Setting{Name: "quantization", Value: code})
			if got := settingsOf(t, asking(code, false), dir); !slices.Equal(got, want) {
				t.Errorf("%s: got %v, want %v", model, got, want)
			}
		}
		wantRefusal(t, asking("awq", false).Check(Folder{Dir: dir, Ranks: 1}), dir, "this one is not quantised")
	}
}

func TestAnEmbedderRefusesACacheType(t *testing.T) {
	dir := fixture.Dir(encoder)
	wantRefusal(t, asking("", true).Check(Folder{Dir: dir, Ranks: 1}), dir, "--kv-cache-dtype")
}

func TestAWeightTypeIsThatOfTheUnquantizedWeights(t *testing.T) {
	dir := withTokenizer(t, "quantized/ct-w4a16")
	settingsOf(t, Models{WeightType: device.BF16}, dir)
	weights, err := checkpoint.Open(dir)
	fixture.Must(t, err)
	defer weights.Close()
	err = Models{WeightType: device.F16}.CheckTensors(Folder{Dir: dir, Ranks: 1}, weights)
	wantRefusal(t, err, dir, "leaves unquantised are bfloat16")
}

func TestHeadersAloneGiveWhatTheFilesDo(t *testing.T) {
	configs, err := filepath.Glob(fixture.Dir("*/*/config.json"))
	fixture.Must(t, err)
	for _, config := range configs {
		f := Folder{Dir: withTokenizer(t, strings.TrimPrefix(filepath.Dir(config), fixture.Dir(""))), Ranks: 1}
		files, err := checkpoint.Open(f.Dir)
		fixture.Must(t, err)
		headers, err := checkpoint.OpenHeaders(f.Dir, func(file string) (io.ReaderAt, int64, error) {
			data, err := os.ReadFile(filepath.Join(f.Dir, file))
			return bytes.NewReader(data), int64(len(data)), err
		})
		fixture.Must(t, err)
		for _, engine := range []Models{{}, asking("int8", false), asking("fp8", true)} {
			want, wantErr := engine.Needs(f, files)
			got, err := engine.Needs(f, headers)
			if !slices.Equal(got.Facts, want.Facts) || fmt.Sprint(err) != fmt.Sprint(wantErr) || err != nil && engine.Answers.Quantization.Method == "" {
				t.Errorf("%s: got %v and %v, want %v and %v", config, got.Facts, err, want.Facts, wantErr)
			}
		}
		fixture.Must(t, files.Close())
	}
}

// The tensors of each tiny checkpoint say what its config alone should have led one to expect.
func TestAConfigAloneGivesAboutTheSizeOfTheWeights(t *testing.T) {
	configs, err := filepath.Glob(fixture.Dir("*/*/config.json"))
	fixture.Must(t, err)
	for _, config := range configs {
		f := Folder{Dir: filepath.Dir(config), Ranks: 1}
		files, err := checkpoint.Open(f.Dir)
		fixture.Must(t, err)
		want, err := Models{}.Needs(f, files)
		fixture.Must(t, errors.Join(err, files.Close()))
		// The config does not say how wide the scales are, which in matrices this small is much.
		got, err := Models{}.Needs(f, checkpoint.Assume(f.Dir))
		if ratio := float64(got.Weights) / float64(want.Weights); err != nil || ratio < 0.85 || ratio > 1.15 {
			t.Errorf("%s: got %d bytes and %v, want %d", config, got.Weights, err, want.Weights)
		}
	}
}

func TestPlanningCountsQuantizedBytes(t *testing.T) {
	footprint := func(q modeldir.Quantization, limits generate.Limits) int {
		m, err := generate.OpenModel(fixture.Dir(decoder), generate.Options{Options: modeldir.Options{Quantization: q}}, 1)
		fixture.Must(t, err)
		defer m.Close()
		return m.Footprint(1, limits, generate.Widened{})
	}
	useful := generate.Limits{MaxSeqs: 8, KVShare: 1}
	least := generate.Limits{MaxSeqs: 8, KVShare: 1, KVBytes: 1}
	weights := footprint(modeldir.Quantization{}, least) - 1
	cache := footprint(modeldir.Quantization{}, useful) - weights
	if got := footprint(modeldir.Quantization{FP8Cache: true}, useful) - weights; got != cache/2 {
		t.Errorf("an FP8 cache takes %d bytes, and a 16-bit one %d", got, cache)
	}
	if got := footprint(modeldir.Quantization{Method: "int8"}, least); got < weights/2 || got > weights*2/3 {
		t.Errorf("int8 weights take %d bytes, and bf16 ones %d", got, weights)
	}
}
