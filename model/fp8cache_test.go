package model_test

import (
	"path/filepath"
	"slices"
	"testing"

	"lockstep/device/cpu"
	"lockstep/model/modeltest"
	"lockstep/test/fixture"
)

func eachFP8Cache(t *testing.T, test func(t *testing.T, dir string)) {
	for _, dir := range modeltest.FP8CacheCheckpoints() {
		t.Run(filepath.Base(dir), func(t *testing.T) { test(t, dir) })
	}
}

func TestFP8CacheMatchesTransformers(t *testing.T) {
	eachFP8Cache(t, func(t *testing.T, dir string) {
		for _, kernels := range cpu.Kernels() {
			if err := (setup{cpu: cpu.Options{Float32: true, Kernels: kernels}}).run(t, dir).MatchFloat32(); err != nil {
				t.Errorf("%s: %v", kernels, err)
			}
		}
		fixture.Must(t, setup{}.run(t, dir).Match16())
	})
}

func TestFP8CacheGivesTheSameBitsAtAnySplit(t *testing.T) {
	eachFP8Cache(t, func(t *testing.T, dir string) {
		for _, float32 := range []bool{false, true} {
			want := setup{cpu: cpu.Options{Float32: float32}}.run(t, dir)
			for _, s := range []setup{
				{ranks: 2, Options: modeltest.Options{Chunk: 13}},
				{ranks: 4, Options: modeltest.Options{Chunk: 40}},
				{cpu: cpu.Options{Threads: 3}},
				{Options: modeltest.Options{Chunk: 1, Alone: true}},
			} {
				s.cpu.Float32 = float32
				if !slices.Equal(s.run(t, dir).Logprobs, want.Logprobs) {
					t.Errorf("%+v differs from one rank", s)
				}
			}
		}
	})
}

func TestFP8CacheReferencesCatchMistakes(t *testing.T) {
	unrounded := fixture.Copy(t, "fp8-cache/unscaled", "reference.json", map[string]any{"fp8_cache": false})
	if exact.run(t, unrounded).Match16() == nil {
		t.Error("a float32 cache matches too, within the bound for 16 bits")
	}
	for _, pair := range [][2]string{
		{"model.layers.0.self_attn.k_scale", "model.layers.0.self_attn.v_scale"},
		{"model.layers.2.self_attn.k_scale", "model.layers.3.self_attn.k_scale"},
		{"model.layers.0.self_attn.v_scale", "model.layers.1.self_attn.v_scale"}, // each is the first of its cache group
	} {
		dir := fixture.Copy(t, "fp8-cache/scaled-groups", "config.json", nil)
		editWeights(t, dir, func(entries map[string]any, data []byte) []byte {
			entries[pair[0]], entries[pair[1]] = entries[pair[1]], entries[pair[0]]
			return data
		})
		if exact.run(t, dir).MatchFloat32() == nil {
			t.Errorf("it still matches with %s and %s exchanged", pair[0], pair[1])
		}
	}
}
