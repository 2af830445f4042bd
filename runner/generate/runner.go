// Package generate is the runner.Runner that answers chat and completion
// requests with a sharded decoder.
//
// Every rank runs the same scheduler over the same admitted work, so a plan
// need not be sent; the digest of each tick proves that they agree. A bad
// request fails alone. Only a device or the group can fail a tick.
package generate

import (
	"cmp"
	"sync"

	"github.com/zeebo/xxh3"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/model"
	"lockstep/model/modeldir"
	"lockstep/runner"
	"lockstep/runner/schedule"
)

// Stats is a Runner's work so far, and its present load.
type Stats = schedule.Stats

// Runner implements runner.Runner.
type Runner struct {
	model     *Model
	front     *front
	limits    schedule.Limits
	d         device.Device
	g         collective.Group
	decoder   *model.Decoder
	cache     device.Cache
	scheduler *schedule.Scheduler
	overlap   bool
	drops     drops

	inFlight, spare flight
	emit            runner.Emit // of the Step in hand
	digest          uint64      // likewise
	event           []byte

	mu    sync.Mutex
	stats Stats
}

var _ runner.Runner = (*Runner)(nil)

// flight is a pass whose picks are yet to be committed.
type flight struct {
	plan  *schedule.Plan // nil if there is none
	fence device.Fence
	picks []byte
}

// New loads this rank's shard of m onto d. Every rank calls it.
func New(m *Model, d device.Device, g collective.Group, l Limits) (*Runner, error) {
	l = l.Or(CPULimits)
	r := &Runner{model: m, d: d, g: g, overlap: l.Overlap, drops: drops{expected: map[uint64]bool{}}, limits: schedule.Limits{
		Sequences: l.MaxSeqs, Hopeful: l.HopefulSeqs, Rows: l.MaxBatchedTokens, Draws: l.MaxDraws(),
		PageSize: d.PageSize(), Reserve: l.PrefixTokens / d.PageSize(),
	}}
	loadFront := func() (err error) {
		r.front, err = newFront(m)
		return err
	}
	if err := modeldir.Load(g, func() error { return r.load(m, l) }, loadFront); err != nil {
		return nil, err
	}
	r.scheduler = schedule.New(r.limits, r.tell)
	r.stats = r.scheduler.Stats()
	return r, nil
}

func (r *Runner) load(m *Model, l Limits) (err error) {
	if err := m.folder.CheckFit(r.d, r.g, l.Headroom+m.buffers(l), l.OwnMemory); err != nil {
		return err
	}
	o := model.Options{MaxRows: r.limits.Rows, MaxDraws: r.limits.Draws, LogitRows: min(l.LogitRows, l.MaxSeqs)}
	if l.ReduceProjections {
		o.Split = model.ByInput
	}
	if r.decoder, err = model.Load(m.folder.Stored, r.d, r.g, o); err != nil {
		return err
	}
	r.inFlight.picks, r.spare.picks = make([]byte, device.PickShape(o.MaxDraws).Bytes()), make([]byte, device.PickShape(o.MaxDraws).Bytes())
	if r.limits.Pages, err = r.agreePages(l, m.options.MaxModelLen); err != nil {
		return err
	}
	r.cache, err = r.d.NewCache(r.decoder.CacheSpec(), r.limits.Pages)
	return err
}

// WeightBytes is the memory that this rank's weights take.
func (r *Runner) WeightBytes() int { return r.decoder.WeightBytes() }

// KVTokens is the number of positions that the KV cache holds.
func (r *Runner) KVTokens() int { return r.limits.Pages * r.limits.PageSize }

// Stats may be called from any goroutine.
func (r *Runner) Stats() Stats {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.stats
}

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
func (r *Runner) Busy() bool { return r.scheduler.Busy() || r.inFlight.plan != nil }

// mostHeld is the share of the running sequences that may sit a pass out, waiting for
// their masks, before it is cheaper to let the device idle while the host plans.
const mostHeld = 1.0 / 8

// Step implements runner.Runner. It enqueues the next pass before it waits for
// the one before, so that a device never idles while the host plans.
func (r *Runner) Step(emit runner.Emit) (digest uint64, err error) {
	r.emit, r.digest = emit, 0
	if err := r.applyDrops(); err != nil {
		return 0, err
	}
	if held := r.scheduler.Held(); held > mostHeld || held > 0 && !r.overlap {
		if err := r.land(&r.inFlight); err != nil {
			return 0, err
		}
	}

	r.inFlight, r.spare = r.spare, r.inFlight
	if plan := r.scheduler.Next(); len(plan.Tokens) > 0 {
		r.d.Read(r.inFlight.picks, r.decoder.Forward(&plan.Batch, r.cache))
		r.inFlight.plan, r.inFlight.fence = plan, r.d.Fence()
		r.digest ^= xxh3.Hash(device.Raw(plan.Tokens))
	}
	if err := r.land(&r.spare); err != nil {
		return 0, err
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	r.stats = r.scheduler.Stats()
	return r.digest, nil
}

// land waits for a pass, if there is one, and commits its picks.
func (r *Runner) land(f *flight) error {
	if f.plan == nil {
		return r.g.Err()
	}
	// After a failure the picks may be anything.
	if err := cmp.Or(r.d.Wait(f.fence), r.g.Err()); err != nil {
		return err
	}
	picks := device.Picks(f.picks)[:len(f.plan.Draws)]
	for i := range picks {
		r.digest = r.digest*31 + uint64(picks[i].Token)
	}
	r.scheduler.Commit(f.plan, picks)
	f.plan = nil
	return nil
}

func (r *Runner) tell(e schedule.Event) {
	r.event = appendEvent(r.event[:0], e)
	r.emit(e.Key, r.event)
}
