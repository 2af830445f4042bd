package shell

import (
	"lockstep/model"
	"lockstep/model/modeldir"
)

// Model is a checked model folder, with no weight read yet. A runner's own Model embeds it.
type Model struct {
	Folder *modeldir.Folder
	maxLen int
}

// NewModel returns a Model for sequences of at most maxLen tokens.
func NewModel(folder *modeldir.Folder, maxLen int) Model {
	return Model{Folder: folder, maxLen: maxLen}
}

// Close releases the files. A runner made from the model does not need them.
func (m *Model) Close() error { return m.Folder.Close() }

// MaxModelLen is the most tokens in a sequence: a prompt with its output, or an input to embed.
func (m *Model) MaxModelLen() int { return m.maxLen }

// MostRanks is the largest group that can run the model.
func (m *Model) MostRanks() int { return m.Folder.Config.Heads }

// LoadOptions returns the options for passes of that many rows and draws.
// reduceProjections shards the output and down projections by input.
func LoadOptions(rows, draws int, reduceProjections bool) model.Options {
	o := model.Options{MaxRows: rows, MaxDraws: draws}
	if reduceProjections {
		o.Split = model.ByInput
	}
	return o
}
