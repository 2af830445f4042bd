package embed

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"lockstep/device"
	"lockstep/model"
	"lockstep/model/modeldir"
	"lockstep/model/modelfile"
	"lockstep/model/sentence"
	"lockstep/runner"
	"lockstep/runner/shell"
	"lockstep/text/chat"
	"lockstep/text/openai"
)

// Options is what a job chooses about a model's answers.
type Options struct {
	modeldir.Options // in which MaxModelLen defaults to the model's max_seq_length, and no FP8 cache can be asked for
	// Name is the model's name in responses.
	Name string
	// ChatTemplate, unless it is empty, is a file whose template lays out the pairs that the model scores.
	ChatTemplate string
}

// Model is a model folder, checked and opened, with no weight read yet.
type Model struct {
	shell.Model
	options Options
	recipe  *sentence.Recipe
}

// Takes reports whether the model in dir is for this runner: it cannot generate, or sentence-transformers' modules pool or score it.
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
	recipe, err := sentence.Read(folder.Dir, c)
	if err != nil {
		return nil, modeldir.Refuse(err)
	}
	maxLen := min(cmp.Or(o.MaxModelLen, recipe.MaxTokens, c.Context), c.Context)
	m := &Model{Model: shell.NewModel(folder, maxLen), options: o, recipe: recipe}
	return m, modeldir.Refuse(m.checkTemplate())
}

func (m *Model) checkTemplate() error {
	file := m.options.ChatTemplate
	if file == "" {
		return nil
	}
	if !m.scoresPairs() {
		_, does := m.endpoints()
		return fmt.Errorf("--chat-template is for models that generate or rerank, and this one %s; leave the flag out", does)
	}
	if err := modelfile.Check(file); err != nil {
		return fmt.Errorf("--chat-template takes a file: %w", err)
	}
	return nil
}

func (m *Model) scoresPairs() bool {
	head := &m.Folder.Config.Head
	return len(head.Labels) == 1 || len(head.Tokens) > 0
}

// templated reports whether pairs go through a chat template, if there is one.
func (m *Model) templated() bool {
	return m.scoresPairs() && (m.recipe.Template || m.options.ChatTemplate != "")
}

// endpoints lists the urls that the model answers, the one for a table's rows first, and says what it does.
func (m *Model) endpoints() (urls []string, does string) {
	switch head := &m.Folder.Config.Head; {
	case len(head.Tokens) > 0:
		return []string{openai.ScoreURL, openai.RerankURL}, "scores pairs of texts"
	case len(head.Labels) == 1:
		return []string{openai.ScoreURL, openai.RerankURL, openai.ClassifyURL}, "gives one score"
	case len(head.Labels) > 1:
		return []string{openai.ClassifyURL}, "classifies text"
	}
	return []string{openai.EmbeddingsURL}, "embeds text"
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
	width := m.Folder.Config.OutputWidth()
	return min(cmp.Or(m.recipe.Dimensions, width), width)
}

// Task is what the model makes of a table's row.
func (m *Model) Task() runner.Task {
	urls, _ := m.endpoints()
	if urls[0] == openai.ClassifyURL {
		return runner.Task{URL: urls[0], Labels: m.Folder.Config.Head.Labels}
	}
	_, err := m.loadTemplate()
	return runner.Task{URL: urls[0], Unusable: err}
}

// Facts tells the log, in names and values, how hidden states become an answer.
func (m *Model) Facts() []any {
	switch head := &m.Folder.Config.Head; {
	case m.scoresPairs():
		return []any{"score", m.recipe.String(), "activation", m.recipe.Activation}
	case head.Scores():
		return []any{"classifier", m.recipe.String(), "labels", len(head.Labels)}
	case len(head.Dense) > 0:
		return []any{"embedding", m.recipe.String(), "dense_modules", len(head.Dense), "dimensions", m.Dimensions()}
	}
	return []any{"embedding", m.recipe.String(), "dimensions", m.Dimensions()}
}

// Digests identifies the parts of the model that decide its answers. Defaults stands for the Recipe.
func (m *Model) Digests(ctx context.Context) (modeldir.Digests, error) {
	template := ""
	if m.templated() {
		template = chat.FingerprintIn(m.Folder.Tokenizer, m.options.ChatTemplate)
	}
	return m.Folder.Digests(ctx, template, m.recipe.Identity())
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
