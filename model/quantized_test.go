package model_test

import (
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/device/cpu"
	"lockstep/model"
	"lockstep/model/checkpoint"
	"lockstep/model/modeltest"
	"lockstep/test/fixture"
)

func eachQuantized(t *testing.T, test func(t *testing.T, dir string)) {
	for _, dir := range modeltest.Quantized() {
		t.Run(filepath.Base(dir), func(t *testing.T) { test(t, dir) })
	}
}

func TestQuantizedCheckpointsMatchTransformers(t *testing.T) {
	eachQuantized(t, func(t *testing.T, dir string) {
		setups := []setup{{}}
		if !testing.Short() {
			for ranks := 2; ranks <= 4; ranks++ {
				setups = append(setups, setup{ranks: ranks, Options: modeltest.Options{Split: model.ByInput}})
			}
			for _, kernels := range cpu.Kernels() {
				setups = append(setups, setup{cpu: cpu.Options{Kernels: kernels}})
			}
		}
		for _, s := range setups {
			if err := s.run(t, dir).Match16(); err != nil {
				t.Errorf("%+v: %v", s, err)
			}
			s.cpu.Float32 = true
			if err := s.run(t, dir).MatchFloat32(); err != nil {
				t.Errorf("%+v: %v", s, err)
			}
		}
	})
}

func TestQuantizedCheckpointsGiveTheSameBitsAtAnySplit(t *testing.T) {
	if testing.Short() {
		t.Skip("runs every checkpoint a dozen times")
	}
	eachQuantized(t, sameBitsAtAnySplit)
}

// weightBytes returns the estimate of a checkpoint's weights, and what all ranks hold of them.
func (s setup) weightBytes(t *testing.T, dir string) (estimate, held int) {
	stored, err := find(t, dir)
	fixture.Must(t, err)
	var sum atomic.Int64
	fixture.Must(t, s.onRanks(t, func(d device.Device, g collective.Group) error {
		m, err := model.Load(stored, d, g, model.Options{MaxRows: 1, MaxDraws: 1, LogitRows: 1, Split: s.Split})
		if err == nil {
			sum.Add(int64(m.WeightBytes()))
		}
		return err
	}))
	return stored.Bytes(), int(sum.Load())
}

// The margins are for padding, which weighs much in tiny matrices. Codes of twice the width would exceed them.
func TestQuantizedWeightsStayAtTheirStoredWidth(t *testing.T) {
	eachQuantized(t, func(t *testing.T, dir string) {
		file, err := os.Stat(filepath.Join(dir, checkpoint.SingleFile))
		fixture.Must(t, err)
		for _, float32 := range []bool{false, true} {
			estimate, held := setup{cpu: cpu.Options{Float32: float32}}.weightBytes(t, dir)
			if estimate > int(file.Size())*13/10 || held < estimate || held > estimate*5/4 {
				t.Errorf("float32 %v: a file of %d bytes is estimated at %d, and takes %d", float32, file.Size(), estimate, held)
			}
		}
	})
}

func TestQuantizedWeightsStayNarrowWhereRanksCutGroups(t *testing.T) {
	for _, name := range []string{"ct-w4a16", "gptq", "fp8-block-ue8m0"} {
		for _, split := range []model.Split{model.ByOutput, model.ByInput} {
			s := setup{ranks: 3, Options: modeltest.Options{Split: split}}
			if estimate, held := s.weightBytes(t, fixture.Dir("quantized/"+name)); held > estimate*3/2 {
				t.Errorf("%s, split %v: the estimate is %d bytes, and the ranks hold %d", name, split, estimate, held)
			}
		}
	}
}
