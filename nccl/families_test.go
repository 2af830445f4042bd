//go:build cuda

package nccl_test

import (
	"errors"
	"fmt"
	"path/filepath"
	"testing"

	"lockstep/collective/collectivetest"
	"lockstep/device/cuda"
	"lockstep/model"
	"lockstep/model/modeltest"
)

// modelRun is a way to run checkpoints. Its layout has a letter for each rank.
type modelRun struct {
	layout  string
	float32 bool
	chunk   int
}

func TestFamiliesMatchTransformers(t *testing.T) {
	matchTransformers(t, modeltest.Checkpoints(), []modelRun{{"a", false, 0}, {"aa", false, 23}, {"a", true, 23}, {"aa", true, 0}})
}

// Three ranks cut the groups that share a scale.
func TestQuantizedCheckpointsMatchTransformers(t *testing.T) {
	matchTransformers(t, modeltest.Quantized(), []modelRun{{"a", false, 0}, {"aa", false, 23}, {"a", true, 23}, {"aaa", true, 0}})
}

func TestFP8CacheMatchesTransformers(t *testing.T) {
	matchTransformers(t, modeltest.FP8CacheCheckpoints(), []modelRun{{"aa", false, 23}, {"aa", true, 23}})
}

func matchTransformers(t *testing.T, dirs []string, runs []modelRun) {
	for _, c := range runs {
		t.Run(fmt.Sprintf("ranks=%d,float32=%v", len(c.layout), c.float32), func(t *testing.T) {
			o := cuda.Options{Float32: c.float32, MaxRows: modeltest.MaxRows, MaxDraws: modeltest.MaxDraws, MaxContext: modeltest.MaxContext}
			match := modeltest.Result.Match16
			if c.float32 {
				match = modeltest.Result.MatchFloat32
			}
			onDevices(t, o, c.layout, 0, nil, func(m member, _ collectivetest.Child) (wrong error) {
				for _, dir := range dirs {
					result, err := modeltest.Run(dir, m.d, m.Group, modeltest.Options{Split: model.ByInput, Chunk: c.chunk})
					if err != nil {
						return fmt.Errorf("%s: %w", filepath.Base(dir), err)
					}
					if err := match(result); err != nil {
						wrong = errors.Join(wrong, fmt.Errorf("%s: %w", filepath.Base(dir), err))
					}
				}
				return wrong
			})
		})
	}
}
