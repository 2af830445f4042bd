package workload

import (
	"lockstep/job/placement"
	"lockstep/model"
	"lockstep/model/checkpoint"
	"lockstep/model/modeldir"
	"lockstep/runner/embed"
	"lockstep/runner/generate"
)

// Needs is the memory that a model would take on the Hardware of a Models, under its Limits.
type Needs struct {
	placement.Need
	Weights     int   // the bytes of all of them, at their stored width
	Tables      int   // those of them that stay in the host's memory, even beside a GPU
	MaxModelLen int   // that the estimate allows for
	Facts       []any // names and values, for the log
}

// Needs checks a model's tensors, of which it reads only the headers, and needs no tokenizer.
func (m Models) Needs(f Folder, headers *checkpoint.Checkpoint) (n Needs, err error) {
	folder, err := modeldir.ReadConfig(f.Dir, f.Ranks, m.Answers.Options)
	if err != nil {
		return n, modeldir.Refuse(err)
	}
	measure := m.generatorNeeds
	if embed.Takes(f.Dir) {
		measure = m.embedderNeeds
	}
	if n, err = measure(folder, headers); err != nil {
		return n, modeldir.Refuse(err)
	}
	n.Weights, n.Tables = folder.Stored.Bytes(), folder.Stored.TableBytes()
	n.Facts = weightFacts(folder.Config, n.Weights)
	return n, m.checkWeightType(folder.Stored)
}

func (m Models) generatorNeeds(folder *modeldir.Folder, headers *checkpoint.Checkpoint) (_ Needs, err error) {
	g := generator{opened: opened{Models: m}}
	if g.model, err = generate.NewModel(folder, m.Answers); err != nil {
		return Needs{}, err
	}
	folder.Stored, err = model.Find(folder.Config, headers)
	return Needs{Need: g.need(), MaxModelLen: g.model.MaxModelLen()}, err
}

func (m Models) embedderNeeds(folder *modeldir.Folder, headers *checkpoint.Checkpoint) (_ Needs, err error) {
	e := embedder{opened: opened{Models: m}, limits: embedLimits(m.Limits)}
	if e.model, err = embed.NewModel(folder, m.embedOptions(Folder{})); err != nil {
		return Needs{}, err
	}
	folder.Stored, err = model.FindEmbedder(folder.Config, headers)
	return Needs{Need: e.need(), MaxModelLen: e.model.MaxModelLen()}, err
}
