// Package embed is the runner.Runner that embeds, classifies and scores text with a
// sharded encoder or decoder.
//
// Every rank packs the same admitted inputs into the same passes, with no
// padding. Only the lead reads the pooled rows, and it normalises and formats them
// beside the tick. A bad request fails alone. Only a device or the group can fail a tick.
package embed

import (
	"errors"
	"fmt"

	"github.com/zeebo/xxh3"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/model"
	"lockstep/model/modeldir"
	"lockstep/runner"
	"lockstep/runner/shell"
	"lockstep/text/openai"
)

// Stats is a Runner's work so far, and its present load. Only PromptTokens, Running and Waiting apply.
type Stats = shell.Stats

// Runner implements runner.Runner.
type Runner struct {
	shell.Runner[pass] // only the lead reads the outputs

	model    *Model
	checker  *Checker // on the lead
	limits   Limits
	embedder *model.Embedder
	pooling  device.Pooling
	rowBytes int
	queue    queue
}

var _ runner.Runner = (*Runner)(nil)

// New loads this rank's shard of m onto d, which must take passes of m.MaxRows(l) tokens. Every rank calls it.
func New(m *Model, d device.Device, g collective.Group, l Limits) (*Runner, error) {
	if l.MaxSeqs < 1 || l.MaxSeqs > l.MaxBatchedTokens {
		return nil, errors.New("embed: MaxSeqs must be from 1 to MaxBatchedTokens")
	}
	r := &Runner{model: m, limits: l, pooling: m.recipe.Pooling(), rowBytes: m.Folder.Config.OutputWidth() * device.F32.Size()}
	r.Device, r.Group = d, g
	if err := modeldir.Load(g, r.load, r.loadLead); err != nil {
		return nil, err
	}
	return r, g.Exchange(0, make([]uint64, g.Size()))
}

func (r *Runner) load() (err error) {
	m, l := r.model, r.limits
	o := m.loadOptions(l)
	err = m.Folder.CheckFit(r.Device, r.Group, o, l.Headroom, l.OwnMemory)
	if errors.As(err, new(modeldir.MemoryError)) && m.MaxModelLen() > l.MaxBatchedTokens {
		buffers := m.Folder.Stored.Shard(r.Group.Size(), o, false).Buffers
		return fmt.Errorf("%w; or lower --max-model-len, since an input of %d tokens takes %s", err, m.MaxModelLen(), modeldir.IBytes(buffers))
	} else if err != nil {
		return err
	}
	r.embedder, err = model.LoadEmbedder(m.Folder.Stored, r.Device, r.Group, o)
	return err
}

func (r *Runner) loadLead() (err error) {
	r.AllocOutputs(r.limits.MaxSeqs * r.rowBytes)
	r.checker, err = newChecker(r.model)
	return err
}

// WeightBytes is the memory that this rank's weights take.
func (r *Runner) WeightBytes() int { return r.embedder.WeightBytes() }

// Capacity implements runner.Runner. It allows for two passes in flight and one waiting.
func (r *Runner) Capacity() int { return 3 * r.limits.MaxSeqs }

// OnStart implements runner.Queuer.
func (r *Runner) OnStart(started func(key uint64)) { r.queue.started = started }

// Open implements runner.Runner.
func (r *Runner) Open(s runner.Subtask) ([]byte, runner.Collector, *runner.Failure) {
	request, inputs, failure := r.checker.prepare(s)
	if failure != nil {
		return nil, nil, failure
	}
	ids, lengths, tokens := make([][]int32, len(inputs)), make([]int, len(inputs)), 0
	for i, in := range inputs {
		if r.model.Folder.Config.ReadsTokenTypes() && !r.model.recipe.OneTokenType {
			model.MarkSecond(in.ids, in.second)
		}
		ids[i], lengths[i], tokens = in.ids, len(in.ids), tokens+len(in.ids)
	}
	work := encodeWork(s.Precedence(len(ids)), ids)
	if request.URL != openai.EmbeddingsURL {
		return work, &scores{model: r.model, request: request, inputs: len(ids), tokens: tokens}, nil
	}
	return work, &answer{model: r.model, lengths: lengths, tokens: tokens, dimensions: request.Dimensions, response: request.Respond()}, nil
}

// Admit implements runner.Runner.
func (r *Runner) Admit(key uint64, work []byte) error {
	request, err := decodeWork(key, work)
	if err == nil {
		r.queue.add(request)
	}
	return err
}

// Abort implements runner.Runner. Inputs in flight finish, and the lead drops their rows.
func (r *Runner) Abort(key uint64) { r.queue.drop(key) }

// Busy implements runner.Runner.
func (r *Runner) Busy() bool { return r.queue.waiting > 0 || r.InFlight() }

// Step implements runner.Runner. Without Overlap it waits for the pass that it has just enqueued.
func (r *Runner) Step(emit runner.Emit) (digest uint64, err error) {
	r.Turn()
	next := &r.Newer.Pass
	r.queue.fill(next, r.limits.MaxSeqs, r.limits.MaxBatchedTokens)
	r.count(0)
	if len(next.inputs) > 0 {
		r.Launch(r.embedder.Embed(next.inputs, r.pooling))
	}
	for _, ids := range next.inputs {
		digest = xxh3.HashSeed(device.Raw(ids), digest)
	}
	if r.limits.Overlap {
		return digest, r.finish(&r.Older, emit)
	}
	return digest, r.finish(&r.Newer, emit)
}

// finish waits for a pass, if it is in flight, and emits its rows.
func (r *Runner) finish(f *shell.Flight[pass], emit runner.Emit) error {
	if arrived, err := r.Await(f); !arrived {
		return err
	}
	if rows := f.Output; rows != nil {
		for _, run := range f.Pass.runs {
			emit(run.key, rows[:run.count*r.rowBytes])
			rows = rows[run.count*r.rowBytes:]
		}
	}
	tokens := f.Pass.tokens
	f.Pass.reset()
	r.count(tokens)
	return nil
}

// count adds finished tokens to the stats, and renews the load.
func (r *Runner) count(tokens int) {
	stats := r.Stats()
	stats.PromptTokens += tokens
	stats.Running = len(r.Newer.Pass.inputs) + len(r.Older.Pass.inputs)
	stats.Waiting = r.queue.waiting
	r.SetStats(stats)
}
