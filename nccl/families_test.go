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

func TestFamiliesMatchTransformers(t *testing.T) {
	for _, c := range []struct {
		layout  string
		float32 bool
		chunk   int
	}{{"a", false, 0}, {"aa", false, 23}, {"a", true, 23}, {"aa", true, 0}} {
		t.Run(fmt.Sprintf("ranks=%d,float32=%v", len(c.layout), c.float32), func(t *testing.T) {
			o := cuda.Options{Float32: c.float32, MaxRows: modeltest.MaxRows, MaxDraws: modeltest.MaxDraws, MaxContext: modeltest.MaxContext}
			match := modeltest.Result.Match16
			if c.float32 {
				match = modeltest.Result.MatchFloat32
			}
			onDevices(t, o, c.layout, 0, nil, func(m member, _ collectivetest.Child) (wrong error) {
				for _, dir := range modeltest.Checkpoints() {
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
