//go:build cuda

package nccl_test

import (
	"errors"
	"flag"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"lockstep/collective"
	"lockstep/collective/collectivetest"
	"lockstep/device"
	"lockstep/device/cuda"
	"lockstep/model/modeltest"
)

var everySplit = flag.Bool("every-split", false, "run every checkpoint at every split, and not at one each")

// alone is a group of one on a GPU that is also in a larger group.
type alone struct {
	collective.Group
	d device.Device
}

func (g alone) Alloc(s device.Shape, _ collective.Use) (device.Tensor, error) { return g.d.Alloc(s) }

func TestDeterministicGPUsGiveTheSameBitsAtAnySplit(t *testing.T) {
	all := slices.Concat(modeltest.Checkpoints(), modeltest.Quantized(), modeltest.FP8CacheCheckpoints())
	for i, split := range modeltest.Splits {
		var dirs []string
		for j, dir := range all {
			if *everySplit || j%len(modeltest.Splits) == i {
				dirs = append(dirs, dir)
			}
		}
		t.Run(fmt.Sprintf("%+v", split), func(t *testing.T) { wantSameBits(t, true, split, dirs) })
	}
}

// Without the option the same comparison must fail, or it would show nothing.
func TestOtherGPUsRoundByTheSplit(t *testing.T) {
	wantSameBits(t, false, modeltest.Splits[0], []string{modeltest.Dir("qwen3")})
}

func wantSameBits(t *testing.T, deterministic bool, split modeltest.Split, dirs []string) {
	o := cuda.Options{Deterministic: deterministic, MaxRows: modeltest.MaxRows, MaxDraws: modeltest.MaxDraws, MaxContext: modeltest.MaxContext}
	onDevices(t, o, strings.Repeat("a", min(split.Ranks, maxRanks)), 0, nil, func(m member, _ collectivetest.Child) (wrong error) {
		results := make([]modeltest.Result, len(dirs))
		for i, dir := range dirs {
			var err error
			if results[i], err = modeltest.Run(dir, m.d, m.Group, split.Options); err != nil {
				return fmt.Errorf("%s: %w", filepath.Base(dir), err)
			}
		}
		// Every rank has every result, so they share out the comparisons.
		for i := m.Rank(); i < len(dirs); i += m.Size() {
			want, err := modeltest.Run(dirs[i], m.d, alone{collective.Single(), m.d}, modeltest.Options{})
			if err == nil && results[i].SameBits(want) != deterministic {
				err = fmt.Errorf("equal bits are %v", !deterministic)
			}
			if err = errors.Join(err, want.Match16()); err != nil {
				wrong = errors.Join(wrong, fmt.Errorf("%s: %w", filepath.Base(dirs[i]), err))
			}
		}
		return wrong
	})
}
