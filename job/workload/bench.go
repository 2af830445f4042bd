package workload

import (
	"errors"
	"fmt"

	"lockstep/collective"
	"lockstep/job/placement"
	"lockstep/model"
	"lockstep/model/checkpoint"
	"lockstep/model/modeldir"
	"lockstep/model/roofline"
	"lockstep/runner/generate"
)

// Bench times a decoder of which it has only the config. Its weights are noise.
type Bench struct {
	generator
	runner *generate.Runner
	shard  roofline.Shard
	seed   uint64
	// Machine is what a GPU was measured to do. It is zero on a CPU.
	Machine roofline.Machine
}

// Figure is the outcome of one load.
type Figure struct {
	roofline.Load
	generate.Timing
	Share float64 `json:"share_of_roofline,omitzero"` // on a GPU
}

// OpenBench reads the config in dir, to run these loads on that many ranks. It takes nothing that needs closing.
func (m Models) OpenBench(dir string, ranks int, loads []roofline.Load) (*Bench, error) {
	folder, err := modeldir.ReadConfig(dir, ranks, m.Answers.Options)
	if err != nil {
		return nil, err
	}
	b := &Bench{generator: generator{opened: opened{Models: m, closeFiles: func() error { return nil }}}}
	if b.model, err = generate.NewModel(folder, m.Answers); err != nil {
		return nil, err
	}
	if folder.Stored, err = model.Find(folder.Config, checkpoint.Assume(dir)); err != nil {
		return nil, err
	}
	if folder.Stored.TableBytes() > 0 {
		return nil, errors.New("a model with tables of n-grams cannot be timed without its weights")
	}
	for _, l := range loads {
		if l.Input+l.Output > b.model.MaxModelLen() {
			return nil, fmt.Errorf("a request of %d tokens in and %d out exceeds the model's context of %d", l.Input, l.Output, b.model.MaxModelLen())
		}
	}
	b.shard = b.model.Shard(ranks, m.Limits, m.Hardware.Widened)
	return b, m.checkWeightType(folder.Stored)
}

// Load measures this rank's device, makes its weights and warms it up. It returns names and values, for the log. Every rank calls it, and then Close.
func (b *Bench) Load(host collective.Group, part placement.Part) (facts []any, err error) {
	backend, err := b.open(host, part)
	if err == nil && backend.Measure != nil {
		b.Machine, err = backend.Measure()
	}
	if err == nil {
		b.runner, err = generate.NewBench(b.model, backend.Device, backend.Group, b.Limits)
	}
	// The libraries load their kernels on first use.
	for _, requests := range []int{1, 20} {
		if err == nil {
			_, err = b.Time(roofline.Load{Requests: requests, Input: 1, Output: min(3, b.model.MaxModelLen()-1)})
		}
	}
	if err != nil {
		return nil, err
	}
	return b.facts(b.runner), nil
}

// Time runs a load. Every rank calls it.
func (b *Bench) Time(l roofline.Load) (f Figure, err error) {
	b.seed++
	f.Load = l
	if f.Timing, err = b.runner.Time(l, b.seed); err == nil && b.Machine.Bandwidth > 0 {
		f.Share = b.shard.Seconds(b.Machine, l, b.runner.AtOnce(l)) / f.Seconds
	}
	return f, err
}
