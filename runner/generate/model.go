package generate

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"lockstep/model"
	"lockstep/model/modeldir"
	"lockstep/model/modelfile"
	"lockstep/runner"
	"lockstep/runner/shell"
	"lockstep/text/chat"
	"lockstep/text/openai"
)

// Options is what a job chooses about a model's answers.
type Options struct {
	modeldir.Options
	// Name is the model's name in responses.
	Name string
	// Seed, with a subtask's id, seeds a request that has no seed.
	Seed int64
	// NeutralDefaults leaves out the sampling defaults of generation_config.json.
	NeutralDefaults bool
	// ChatTemplate, unless it is empty, is a file that replaces the tokenizer's template.
	ChatTemplate string
}

// Model is a model folder, checked and opened, with no weight read yet.
type Model struct {
	shell.Model
	options  Options
	config   *model.Config // the folder's
	defaults defaults
	format1  defaults // as readDefaults says
}

// Check refuses a model that cannot run on that many ranks. It needs no weights in dir.
func Check(dir string, o Options, ranks int) error {
	_, err := describe(dir, o, ranks)
	return modeldir.Refuse(err)
}

func describe(dir string, o Options, ranks int) (*Model, error) {
	folder, err := modeldir.Read(dir, ranks, o.Options)
	if err != nil {
		return nil, err
	}
	// A model's own template may be broken, which fails only chat requests. One that was asked for may not.
	if o.ChatTemplate != "" {
		if err := modelfile.Check(o.ChatTemplate); err != nil {
			return nil, fmt.Errorf("--chat-template takes a file: %w", err)
		}
		if _, err := chat.Load(folder.Tokenizer, o.ChatTemplate); err != nil {
			return nil, fmt.Errorf("--chat-template: %w", err)
		}
	}
	return NewModel(folder, o)
}

// NewModel describes the model of a folder that has been read.
func NewModel(folder *modeldir.Folder, o Options) (m *Model, err error) {
	m = &Model{Model: shell.NewModel(folder, cmp.Or(o.MaxModelLen, folder.Config.Context)), options: o, config: &folder.Config}
	m.defaults, m.format1, err = readDefaults(folder.Dir, o.NeutralDefaults)
	return m, err
}

// OpenModel opens a Hugging Face model folder to run on that many ranks.
func OpenModel(dir string, o Options, ranks int) (*Model, error) {
	m, err := describe(dir, o, ranks)
	if err != nil {
		return nil, modeldir.Refuse(err)
	}
	if err := m.Folder.Open(model.Find); err != nil {
		return nil, err
	}
	return m, nil
}

// Defaults describes the sampling of a request that sets none.
func (m *Model) Defaults() string { return m.defaults.String() }

// Dated reports whether the chat template can print the date.
func (m *Model) Dated() bool {
	t, err := chat.Load(m.Folder.Tokenizer, m.options.ChatTemplate)
	return err == nil && t.Dated()
}

// Task is a chat, or a completion if there is no template.
func (m *Model) Task() runner.Task {
	_, err := chat.Load(m.Folder.Tokenizer, m.options.ChatTemplate)
	if errors.Is(err, chat.ErrNoTemplate) {
		return runner.Task{URL: openai.CompletionsURL}
	}
	return runner.Task{URL: openai.ChatURL, Unusable: err}
}

// Digests identifies, in hex, the parts of a model that decide its answers. None depends on a path.
type Digests = modeldir.Digests

// Digests reads the weights only if they have changed since it last did.
func (m *Model) Digests(ctx context.Context) (Digests, error) {
	digests, err := m.Folder.Digests(ctx, chat.FingerprintIn(m.Folder.Tokenizer, m.options.ChatTemplate), m.defaults.identity())
	if was := m.format1.identity().Digest(); was != digests.Defaults {
		digests.Format1Defaults = was
	}
	return digests, err
}
