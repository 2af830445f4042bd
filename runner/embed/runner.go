// Package embed is the runner.Runner that answers embedding requests with a
// sharded encoder or decoder.
//
// Every rank packs the same admitted inputs into the same passes, with no
// padding. Only the lead reads the pooled rows, and it normalises and formats them
// beside the tick. A bad request fails alone. Only a device or the group can fail a tick.
package embed

import (
	"cmp"
	"errors"
	"fmt"
	"sync"

	"github.com/zeebo/xxh3"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/model"
	"lockstep/model/modeldir"
	"lockstep/runner"
	"lockstep/runner/schedule"
)

// Stats is a Runner's work so far, and its present load. Only PromptTokens, Running and Waiting apply.
type Stats = schedule.Stats

// Runner implements runner.Runner.
type Runner struct {
	model    *Model
	checker  *Checker // on the lead
	limits   Limits
	d        device.Device
	g        collective.Group
	embedder *model.Embedder
	pooling  device.Pooling
	rowBytes int
	queue    queue

	inFlight, spare flight

	mu    sync.Mutex
	stats Stats
}

var _ runner.Runner = (*Runner)(nil)

// flight is a pass whose rows are yet to be emitted. It has no inputs if there is none.
type flight struct {
	pass
	fence device.Fence
	rows  []byte // on the lead
}

// New loads this rank's shard of m onto d, which must take passes of m.MaxRows(l) tokens. Every rank calls it.
func New(m *Model, d device.Device, g collective.Group, l Limits) (*Runner, error) {
	if l.MaxSeqs < 1 || l.MaxSeqs > l.MaxBatchedTokens {
		return nil, errors.New("embed: MaxSeqs must be from 1 to MaxBatchedTokens")
	}
	r := &Runner{model: m, limits: l, d: d, g: g, pooling: m.recipe.Pooling(), rowBytes: m.folder.Config.Hidden * device.F32.Size()}
	if err := modeldir.Load(g, r.load, r.loadLead); err != nil {
		return nil, err
	}
	return r, g.Exchange(0, make([]uint64, g.Size()))
}

func (r *Runner) load() (err error) {
	m, l := r.model, r.limits
	err = m.folder.CheckFit(r.d, r.g, l.Headroom+m.buffers(l), l.OwnMemory)
	if errors.As(err, new(modeldir.MemoryError)) && m.MaxModelLen() > l.MaxBatchedTokens {
		return fmt.Errorf("%w; or lower --max-model-len, since an input of %d tokens takes %s", err, m.MaxModelLen(), modeldir.IBytes(m.buffers(l)))
	} else if err != nil {
		return err
	}
	o := model.Options{MaxRows: m.MaxRows(l), MaxDraws: l.MaxSeqs}
	if l.ReduceProjections {
		o.Split = model.ByInput
	}
	r.embedder, err = model.LoadEmbedder(m.folder.Stored, r.d, r.g, o)
	return err
}

func (r *Runner) loadLead() (err error) {
	r.inFlight.rows, r.spare.rows = make([]byte, r.limits.MaxSeqs*r.rowBytes), make([]byte, r.limits.MaxSeqs*r.rowBytes)
	r.checker, err = newChecker(r.model)
	return err
}

// WeightBytes is the memory that this rank's weights take.
func (r *Runner) WeightBytes() int { return r.embedder.WeightBytes() }

// Stats may be called from any goroutine.
func (r *Runner) Stats() Stats {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.stats
}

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
	a := &answer{model: r.model, lengths: make([]int, len(inputs)), dimensions: request.Dimensions, response: request.Respond()}
	for i, ids := range inputs {
		a.lengths[i] = len(ids)
	}
	return encodeWork(s.Precedence(len(inputs)), inputs), a, nil
}

// OpensConcurrently implements runner.ConcurrentOpener.
func (*Runner) OpensConcurrently() {}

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
func (r *Runner) Busy() bool { return r.queue.waiting+len(r.inFlight.inputs) > 0 }

// Step implements runner.Runner. With Overlap it enqueues the next pass before it
// waits for the one before, so that a device never idles while the host plans.
func (r *Runner) Step(emit runner.Emit) (digest uint64, err error) {
	r.inFlight, r.spare = r.spare, r.inFlight
	next, due := &r.inFlight, &r.spare
	r.queue.fill(&next.pass, r.limits.MaxSeqs, r.limits.MaxBatchedTokens)
	r.count(0)
	if len(next.inputs) > 0 {
		if pooled := r.embedder.Embed(next.inputs, r.pooling); next.rows != nil {
			r.d.Read(next.rows, pooled)
		}
		next.fence = r.d.Fence()
	}
	for _, ids := range next.inputs {
		digest = xxh3.HashSeed(device.Raw(ids), digest)
	}
	if !r.limits.Overlap {
		due = next
	}
	return digest, r.land(due, emit)
}

// land waits for a pass, if there is one, and emits its rows.
func (r *Runner) land(f *flight, emit runner.Emit) error {
	if len(f.inputs) == 0 {
		return r.g.Err()
	}
	// After a failure the rows may be anything.
	if err := cmp.Or(r.d.Wait(f.fence), r.g.Err()); err != nil {
		return err
	}
	if rows := f.rows; rows != nil {
		for _, run := range f.runs {
			emit(run.key, rows[:run.count*r.rowBytes])
			rows = rows[run.count*r.rowBytes:]
		}
	}
	tokens := f.tokens
	f.reset()
	r.count(tokens)
	return nil
}

// count adds finished tokens to the stats, and renews the load.
func (r *Runner) count(tokens int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stats.PromptTokens += tokens
	r.stats.Running, r.stats.Waiting = len(r.inFlight.inputs)+len(r.spare.inputs), r.queue.waiting
}
