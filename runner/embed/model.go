package embed

import (
	"cmp"
	"context"
	"errors"

	"lockstep/device"
	"lockstep/model"
	"lockstep/model/modeldir"
	"lockstep/model/sentence"
	"lockstep/runner"
	"lockstep/runner/shell"
	"lockstep/text/openai"
)

// Options is what a job chooses about a model's answers.
type Options struct {
	modeldir.Options // in which MaxModelLen defaults to the model's max_seq_length, and no FP8 cache can be asked for
	// Name is the model's name in responses.
	Name string
}

// Model is a model folder, checked and opened, with no weight read yet.
type Model struct {
	shell.Model
	options Options
	recipe  *sentence.Recipe
}

// Takes reports whether the model in dir embeds: it cannot generate, or it has sentence-transformers' pooling.
func Takes(dir string) bool {
	config, err := model.ReadConfig(dir)
	return err == nil && config.Headless || sentence.Pools(dir)
}

// Check refuses a model that cannot run on that many ranks. It needs no weights in dir.
func Check(dir string, o Options, ranks int) error {
	_, err := describe(dir, o, ranks)
	return err
}

func describe(dir string, o Options, ranks int) (*Model, error) {
	if o.Quantization.FP8Cache {
		return nil, modeldir.Refuse(errors.New("--kv-cache-dtype fp8 is for models that generate, and this one embeds, which keeps no KV cache; leave the flag out"))
	}
	folder, err := modeldir.Read(dir, ranks, o.Options)
	if err != nil {
		return nil, modeldir.Refuse(err)
	}
	return NewModel(folder, o)
}

// NewModel describes the model of a folder that has been read.
func NewModel(folder *modeldir.Folder, o Options) (*Model, error) {
	c := &folder.Config
	recipe, err := sentence.Read(folder.Dir, c.Hidden, !c.Bidirectional)
	if err != nil {
		return nil, modeldir.Refuse(err)
	}
	maxLen := min(cmp.Or(o.MaxModelLen, recipe.MaxTokens, c.Context), c.Context)
	return &Model{Model: shell.NewModel(folder, maxLen), options: o, recipe: recipe}, nil
}

// OpenModel opens a Hugging Face model folder to run on that many ranks.
func OpenModel(dir string, o Options, ranks int) (*Model, error) {
	m, err := describe(dir, o, ranks)
	if err != nil {
		return nil, err
	}
	if err := m.Folder.Open(model.FindEmbedder); err != nil {
		return nil, err
	}
	return m, nil
}

// Dimensions is the length of a whole embedding.
func (m *Model) Dimensions() int {
	return min(cmp.Or(m.recipe.Dimensions, m.Folder.Config.Hidden), m.Folder.Config.Hidden)
}

// Task is what the model makes of a table's row.
func (m *Model) Task() runner.Task { return runner.Task{URL: openai.EmbeddingsURL} }

// Recipe describes how hidden states become an embedding.
func (m *Model) Recipe() string { return m.recipe.String() }

// Digests identifies the parts of the model that decide its answers. Defaults stands for the Recipe.
func (m *Model) Digests(ctx context.Context) (modeldir.Digests, error) {
	return m.Folder.Digests(ctx, "", m.recipe.Identity())
}

// Limits sizes a Runner. On a CPU only ReduceProjections changes an answer.
type Limits struct {
	MaxSeqs          int // inputs in a pass; at most MaxBatchedTokens
	MaxBatchedTokens int // in a pass, unless it has only one input
	Headroom         int // bytes to leave free
	// OwnMemory says that each rank brings memory of its own, so that more ranks hold a larger model.
	OwnMemory bool
	// ReduceProjections shards the output and down projections by input.
	ReduceProjections bool
	// Overlap says that the device runs a pass while the host plans the next.
	Overlap bool
}

// MaxRows is the most tokens in a pass, which takes an input whole.
func (m *Model) MaxRows(l Limits) int { return max(l.MaxBatchedTokens, m.MaxModelLen()) }

// Footprint estimates, before any device is open, the memory that each of that many ranks needs.
func (m *Model) Footprint(ranks int, l Limits, float32Weights bool) int {
	need := m.Folder.Stored.Shard(ranks, m.loadOptions(l), float32Weights).Bytes(l.OwnMemory) + l.Headroom
	return need + need/16 // more than the share that New leaves free
}

func (m *Model) loadOptions(l Limits) model.Options {
	return shell.LoadOptions(m.MaxRows(l), l.MaxSeqs, l.ReduceProjections)
}

// Shapes is what a rank will ask of its device.
func (m *Model) Shapes(rank, ranks int, l Limits) device.Shapes {
	return m.Folder.Stored.Shapes(rank, ranks, m.loadOptions(l))
}
