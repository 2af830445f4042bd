package workload

import (
	"context"
	"errors"
	"sync"

	"lockstep/device"
	"lockstep/job/placement"
	"lockstep/runner/embed"
	"lockstep/runner/generate"
)

// embedder is a model that embeds, classifies or scores.
type embedder struct {
	opened
	model  *embed.Model
	limits embed.Limits
}

func (m Models) embedOptions(f Folder) embed.Options {
	return embed.Options{Name: f.Name, ChatTemplate: m.Answers.ChatTemplate, Options: m.generateOptions(f).Options}
}

func (m Models) openEmbedder(f Folder) (Workload, error) {
	model, err := embed.OpenModel(f.Dir, m.embedOptions(f), f.Ranks)
	if err != nil {
		return nil, err
	}
	if err := m.checkWeightType(model.Folder.Stored); err != nil {
		return nil, errors.Join(err, model.Close())
	}
	return &embedder{opened{Models: m, closeFiles: sync.OnceValue(model.Close)}, model, embedLimits(m.Limits)}, nil
}

func embedLimits(l generate.Limits) embed.Limits {
	return embed.Limits{
		MaxSeqs: min(l.MaxSeqs, l.MaxBatchedTokens), MaxBatchedTokens: l.MaxBatchedTokens, Headroom: l.Headroom,
		OwnMemory: l.OwnMemory, ReduceProjections: l.ReduceProjections, Overlap: l.Overlap,
	}
}

func (e *embedder) Describe(ctx context.Context) (Description, error) {
	digests, err := e.model.Digests(ctx)
	d := e.describe("embed", digests, "pooling", &e.model.Model)
	d.Task = e.model.Task()
	d.Facts = append(e.model.Facts(), "max_tokens", e.model.MaxModelLen())
	return d, err
}

func (e *embedder) ReplicaSize(l placement.Layout) int { return l.ReplicaSize(e.need()) }

// need asks for the fewest ranks that hold the model, even on a CPU, since whole passes need no collectives.
func (e *embedder) need() placement.Need {
	return placement.Need{
		MostRanks: e.model.MostRanks(), Fewest: true,
		Bytes: func(ranks int) int { return e.model.Footprint(ranks, e.limits, e.Hardware.Widened.Weights) },
	}
}

func (e *embedder) Start(_ context.Context, s Site) (*Instance, error) {
	b, err := e.openBackend(s.Group, s.Part, e.model.Folder, Sizes{e.model.MaxRows(e.limits), e.limits.MaxSeqs, e.model.MaxModelLen(),
		func(rank int) device.Shapes { return e.model.Shapes(rank, s.Group.Size(), e.limits) }})
	if err != nil {
		return nil, err
	}
	r, err := embed.New(e.model, b.Device, b.Group, e.limits)
	if err != nil {
		return nil, err
	}
	return &Instance{
		Runner: r, Group: b.Group, Slots: e.limits.MaxSeqs,
		Facts: append([]any{"device", b.Device.Name()}, weightFacts(e.model.Folder.Config, r.WeightBytes())...),
		Stats: r.Stats,
	}, e.closeFiles()
}
