package workload

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"

	"lockstep/job/placement"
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
	d.Dated = g.model.Dated()
	return d, err
}

func (g *generator) ReplicaSize(l placement.Layout) int { return l.ReplicaSize(g.need()) }

func (g *generator) need() placement.Need {
	limits := g.Limits
	if !limits.OwnMemory {
		limits.MaxSeqs = 1 // a host's cache takes memory only as it is used, so a little is enough
	}
	return placement.Need{
		MostRanks: g.model.MostRanks(), Fewest: limits.OwnMemory,
		Bytes: func(ranks int) int {
			return g.model.Footprint(ranks, limits, g.Hardware.WideWeights, g.Hardware.WideCache)
		},
	}
}

func (g *generator) Start(_ context.Context, s Site) (*Instance, error) {
	if err := g.model.Folder.CheckTables(s.Group.Size(), s.Part.Memory); err != nil {
		return nil, err
	}
	b, err := g.Hardware.Open(s.Group, s.Part, Sizes{g.Limits.MaxBatchedTokens, g.Limits.MaxDraws(), g.model.MaxModelLen()})
	if err != nil {
		return nil, err
	}
	g.backend = b
	if g.model.Folder.Config.Experts.Count > 0 {
		if err := b.checkAlike(); err != nil {
			return nil, err
		}
	}
	r, err := generate.New(g.model, b.Device, b.Group, g.Limits)
	if err != nil {
		return nil, err
	}
	facts := slices.Concat([]any{"device", b.Device.Name()}, weightFacts(g.model.Folder.Config, r.WeightBytes()), []any{"kv_tokens", r.KVTokens()})
	if r.StateSlots() > 0 {
		facts = append(facts, "state_slots", r.StateSlots(), "max_num_seqs", r.MaxSeqs())
	}
	return &Instance{
		Runner: r, Group: b.Group, Slots: min(cmp.Or(g.Limits.OvercommitSeqs, g.Limits.MaxSeqs), r.MaxSeqs()),
		Facts: facts,
		Stats: r.Stats,
	}, g.closeFiles()
}
