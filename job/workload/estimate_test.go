package workload

import (
	"math"
	"slices"
	"testing"

	"lockstep/job/placement"
	"lockstep/model/modeldir"
	"lockstep/model/preset"
	"lockstep/model/roofline"
	"lockstep/runner/generate"
	"lockstep/test/fixture"
)

func openPreset(t *testing.T, name string, q modeldir.Quantization, maxModelLen int) *Bench {
	dir := t.TempDir()
	fixture.Must(t, preset.Write(name, dir))
	answers := generate.Options{Options: modeldir.Options{Quantization: q, MaxModelLen: maxModelLen}}
	b, err := Models{Answers: answers, Limits: generate.GPULimits}.OpenBench(dir, 1, nil)
	fixture.Must(t, err)
	return b
}

// The sizes are those of the published checkpoints, without Qwen3.5's vision tower and MTP head.
func TestPresetsHaveThePublishedSizes(t *testing.T) {
	gigabytes := map[string]float64{
		"llama-3.1-8b": 16.06, "llama-3.1-8b-int4": 5.7, "llama-3.1-70b": 141.1, "mixtral-8x7b": 93.4,
		"qwen3-30b-a3b": 61.1, "qwen3.5-35b-a3b": 69.3, "gpt-oss-20b": 13.8,
	}
	for _, name := range preset.Names() {
		if got := float64(openPreset(t, name, modeldir.Quantization{}, 0).model.Folder.Stored.Bytes()) / 1e9; math.Abs(got/gigabytes[name]-1) > 0.01 {
			t.Errorf("%s has %.2f GB, want %v", name, got, gigabytes[name])
		}
	}
}

// The rates were worked out by hand, from 13.96 GFLOP a token, 1.05 a pick, 0.524 MFLOP a query-key pair, and 65,536 numbers a position.
func TestTheRooflineOfLlamaOnAnH100(t *testing.T) {
	for q, rates := range map[modeldir.Quantization][3]float64{{}: {21_700, 9_640, 2_410}, {Method: "fp8", FP8Cache: true}: {39_300, 18_400, 4_390}} {
		shard := openPreset(t, "llama-3.1-8b", q, 0).shard
		for i, l := range []roofline.Load{{Input: 128, Output: 128}, {Input: 1000, Output: 1000}, {Input: 2048, Output: 128}} {
			l.Requests = 3000
			if got := float64(l.Requests*l.Output) / shard.Seconds(roofline.Typical(true), l, 300); math.Abs(got/rates[i]-1) > 0.01 {
				t.Errorf("%+v, %+v: %.0f tokens a second, want %v", q, l, got, rates[i])
			}
		}
	}
}

func TestReplicasOfEightH100s(t *testing.T) {
	for _, c := range []struct {
		name, quantization string
		linked             int
		want               int
	}{
		{"llama-3.1-8b", "", 8, 1},
		{"gpt-oss-20b", "", 8, 1},
		// One GPU holds it, with room for about 100 requests. Each step reads all the experts either way.
		{"qwen3-30b-a3b", "", 8, 2},
		{"llama-3.1-70b", "", 8, 4},
		// Two hold it in FP8, and between bridged pairs the all-reduces of four would cost more than a larger cache gains.
		{"llama-3.1-70b", "fp8", 2, 2},
	} {
		layout := slices.Repeat(placement.Layout{{DeviceMemory: 79 << 30, NVLinked: c.linked}}, 8)
		if got := openPreset(t, c.name, modeldir.Quantization{Method: c.quantization}, 4096).ReplicaSize(layout); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}
