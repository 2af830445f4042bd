package workload

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/job/placement"
	"lockstep/model/roofline"
	"lockstep/runner/generate"
	"lockstep/source/batchfile"
	"lockstep/source/prefix"
)

// generator is a decoder that answers chat and completion requests.
type generator struct {
	opened
	model *generate.Model
}

func (m Models) generateOptions(f Folder) generate.Options {
	o := m.Answers
	o.Name, o.Tokenizer = f.Name, f.Tokenizer
	return o
}

func (m Models) openGenerator(f Folder) (Workload, error) {
	model, err := generate.OpenModel(f.Dir, m.generateOptions(f), f.Ranks)
	if err != nil {
		return nil, err
	}
	if err := m.checkWeightType(model.Folder.Stored); err != nil {
		return nil, errors.Join(err, model.Close())
	}
	return &generator{opened{Models: m, closeFiles: sync.OnceValue(model.Close)}, model}, nil
}

func (g *generator) Describe(ctx context.Context) (Description, error) {
	digests, err := g.model.Digests(ctx)
	d := g.describe("generate", digests, "generation-config", &g.model.Model,
		batchfile.Setting{Name: "seed", Value: strconv.FormatInt(g.Answers.Seed, 10)})
	d.Facts, d.Key = []any{"defaults", g.model.Defaults()}, prefix.AffinityKey
	if c := g.model.Folder.Config; c.LongRoPE.LongestContext > c.Context {
		d.Facts = append(d.Facts, "context", fmt.Sprintf("%d; --max-model-len may raise it to %d", c.Context, c.LongRoPE.LongestContext))
	}
	d.Dated, d.Task = g.model.Dated(), g.model.Task()
	return d, err
}

func (g *generator) ReplicaSize(l placement.Layout) int { return l.ReplicaSize(g.need()) }

func (g *generator) need() placement.Need {
	limits := g.Limits
	if !limits.OwnMemory {
		limits.MaxSeqs = 1 // a host's cache takes memory only as it is used, so a little is enough
	}
	n := placement.Need{
		MostRanks: g.model.MostRanks(), Fewest: limits.OwnMemory,
		Bytes: func(ranks int) int { return g.model.Footprint(ranks, limits, g.Hardware.Widened) },
	}
	if limits.OwnMemory {
		n.Throughput = func(ranks, memory int, nvlink bool) float64 {
			return g.model.Throughput(ranks, memory, limits, g.Hardware.Widened, roofline.Typical(nvlink))
		}
	}
	return n
}

func (g *generator) open(host collective.Group, part placement.Part) (Backend, error) {
	return g.openBackend(host, part, g.model.Folder, Sizes{g.Limits.MaxBatchedTokens, g.Limits.MaxDraws(), g.model.MaxModelLen(),
		func(rank int) device.Shapes { return g.model.Shapes(rank, host.Size(), g.Limits) }})
}

func (g *generator) Start(_ context.Context, s Site) (*Instance, error) {
	b, err := g.open(s.Group, s.Part)
	if err != nil {
		return nil, err
	}
	r, err := generate.New(g.model, b.Device, b.Group, g.Limits)
	if err != nil {
		return nil, err
	}
	return &Instance{
		Runner: r, Group: b.Group, Slots: min(cmp.Or(g.Limits.BusySeqs, g.Limits.MaxSeqs), r.MaxSeqs()),
		Facts: g.facts(r),
		Stats: r.Stats,
	}, g.closeFiles()
}

func (g *generator) facts(r *generate.Runner) []any {
	facts := slices.Concat([]any{"device", g.backend.Device.Name()}, weightFacts(g.model.Folder.Config, r.WeightBytes()), []any{"kv_tokens", r.KVTokens()})
	if r.StateSlots() > 0 {
		facts = append(facts, "state_slots", r.StateSlots(), "max_num_seqs", r.MaxSeqs())
	}
	return facts
}
