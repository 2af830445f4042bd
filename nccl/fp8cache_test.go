//go:build cuda

package nccl_test

import (
	"fmt"
	"path/filepath"
	"testing"

	"lockstep/collective/collectivetest"
	"lockstep/device/cuda"
	"lockstep/model"
	"lockstep/model/modeltest"
)

func TestFP8CacheMatchesTransformers(t *testing.T) {
	for float32, match := range map[bool]func(modeltest.Result) error{false: modeltest.Result.Match16, true: modeltest.Result.MatchFloat32} {
		t.Run(fmt.Sprint("float32=", float32), func(t *testing.T) {
			o := cuda.Options{Float32: float32, MaxRows: modeltest.MaxRows, MaxDraws: modeltest.MaxDraws, MaxContext: modeltest.MaxContext}
			onDevices(t, o, "aa", 0, nil, func(m member, _ collectivetest.Child) error {
				for _, dir := range modeltest.FP8CacheCheckpoints() {
					result, err := modeltest.Run(dir, m.d, m.Group, modeltest.Options{Split: model.ByInput, Chunk: 23})
					if err == nil {
						err = match(result)
					}
					if err != nil {
						return fmt.Errorf("%s: %w", filepath.Base(dir), err)
					}
				}
				return nil
			})
		})
	}
}
