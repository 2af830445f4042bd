// Package generate is the runner.Runner that answers chat and completion
// requests with a sharded decoder.
//
// Every rank runs the same scheduler over the same admitted work, so a plan
// need not be sent; the digest of each tick proves that they agree. A bad
// request fails alone. Only a device or the group can fail a tick.
package generate

import (
	"github.com/zeebo/xxh3"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/model"
	"lockstep/model/modeldir"
	"lockstep/runner"
	"lockstep/runner/schedule"
	"lockstep/runner/shell"
)

// Stats is a Runner's work so far, and its present load.
type Stats = shell.Stats

// Runner implements runner.Runner.
type Runner struct {
	shell.Runner[*schedule.Plan]

	model     *Model
	front     *front
	limits    schedule.Limits
	decoder   *model.Decoder
	caches    []device.Cache // by cache group
	scheduler *schedule.Scheduler
	overlap   bool
	drops     drops

	emit   runner.Emit // of the Step in hand
	digest uint64      // likewise
	event  []byte
}

var _ runner.Runner = (*Runner)(nil)

// New loads this rank's shard of m onto d. Every rank calls it.
func New(m *Model, d device.Device, g collective.Group, l Limits) (*Runner, error) {
	return newRunner(m, d, g, l, func(r *Runner) (err error) {
		r.front, err = newFront(m)
		return err
	})
}

func newRunner(m *Model, d device.Device, g collective.Group, l Limits, loadFront func(*Runner) error) (*Runner, error) {
	l = l.Or(CPULimits)
	r := &Runner{model: m, overlap: l.Overlap, drops: drops{expected: map[uint64]bool{}}, limits: schedule.Limits{
		Sequences: l.MaxSeqs, AvoidPreemption: l.AvoidPreemption, Rows: l.MaxBatchedTokens, Draws: l.MaxDraws(),
		PageSize: d.PageSize(), Reserve: l.PrefixTokens / d.PageSize(),
	}}
	r.Device, r.Group = d, g
	if err := modeldir.Load(g, func() error { return r.load(m, l) }, func() error { return loadFront(r) }); err != nil {
		return nil, err
	}
	r.scheduler = schedule.New(r.limits, r.tell)
	r.SetStats(r.scheduler.Stats())
	return r, nil
}

func (r *Runner) load(m *Model, l Limits) (err error) {
	o := l.loadOptions()
	if err := m.Folder.CheckFit(r.Device, r.Group, o, l.Headroom, l.OwnMemory); err != nil {
		return err
	}
	if r.decoder, err = model.Load(m.Folder.Stored, r.Device, r.Group, o); err != nil {
		return err
	}
	r.AllocOutputs(device.PickShape(o.MaxDraws).Bytes())
	return r.allocCaches(l)
}

// WeightBytes is the memory that this rank's weights take.
func (r *Runner) WeightBytes() int { return r.decoder.WeightBytes() }

// MaxSeqs is how many sequences may run at once. The memory for recurrent state can hold it below Limits.MaxSeqs.
func (r *Runner) MaxSeqs() int { return r.limits.Sequences }

// StateSlots is how many recurrent states there is room for, with snapshots. It is 0 for a model that has none.
func (r *Runner) StateSlots() int { return r.limits.Slots() }

// Capacity implements runner.Runner. It allows as many waiting as running.
func (r *Runner) Capacity() int { return 2 * r.limits.Sequences }

// OnStart implements runner.Queuer.
func (r *Runner) OnStart(started func(key uint64)) { r.scheduler.Started = started }

// Open implements runner.Runner.
func (r *Runner) Open(s runner.Subtask) ([]byte, runner.Collector, *runner.Failure) {
	request, w, failure := r.front.prepare(s)
	if failure != nil {
		return nil, nil, failure
	}
	if w.Endings != nil {
		return w.encode(), newRating(newAnswer(r, s, request, w), w.Endings), nil
	}
	return w.encode(), newAnswer(r, s, request, w), nil
}

// Admit implements runner.Runner.
func (r *Runner) Admit(key uint64, data []byte) error {
	w, err := decodeWork(data)
	if err != nil {
		return err
	}
	if w.NewGuide, err = r.guides(w); err != nil {
		return err
	}
	if w.dropsChoices {
		r.drops.expected[key] = true
	}
	r.scheduler.Add(key, w.Request)
	return nil
}

// Abort implements runner.Runner.
func (r *Runner) Abort(key uint64) {
	delete(r.drops.expected, key)
	r.scheduler.Abort(key)
}

// Busy implements runner.Runner.
func (r *Runner) Busy() bool { return r.scheduler.Busy() || r.InFlight() }

// mostHeld is the share of the running sequences that may sit a pass out, waiting for
// their masks, before it is cheaper to let the device idle while the host plans.
const mostHeld = 1.0 / 8

// Step implements runner.Runner.
func (r *Runner) Step(emit runner.Emit) (digest uint64, err error) {
	r.emit, r.digest = emit, 0
	if err := r.applyDrops(); err != nil {
		return 0, err
	}
	if held := r.scheduler.Held(); held > mostHeld || held > 0 && !r.overlap {
		if err := r.commit(&r.Newer); err != nil {
			return 0, err
		}
	}

	r.Turn()
	if plan := r.scheduler.Next(); len(plan.Tokens) > 0 {
		r.Newer.Pass = plan
		r.Launch(r.decoder.Forward(&plan.Batch, r.caches))
		r.digest ^= xxh3.Hash(device.Raw(plan.Tokens))
	}
	if err := r.commit(&r.Older); err != nil {
		return 0, err
	}
	r.SetStats(r.scheduler.Stats())
	return r.digest, nil
}

// commit waits for a pass, if it is in flight, and gives the scheduler its picks.
func (r *Runner) commit(f *shell.Flight[*schedule.Plan]) error {
	if arrived, err := r.Await(f); !arrived {
		return err
	}
	picks := device.Picks(f.Output)[:len(f.Pass.Draws)]
	for i := range picks {
		r.digest = r.digest*31 + uint64(picks[i].Token)
	}
	r.scheduler.Commit(f.Pass, picks)
	return nil
}

func (r *Runner) tell(e schedule.Event) {
	r.event = appendEvent(r.event[:0], e)
	r.emit(e.Key, r.event)
}
