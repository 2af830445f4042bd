package metrics

import (
	"math"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/internal/spin"
	"lockstep/observe/progress"
	"lockstep/observe/trace"
	"lockstep/rank"
	"lockstep/runner"
	"lockstep/runner/schedule"
	"lockstep/text/openai"
)

// trackEvery is how often the counts of a file are copied.
const trackEvery = 250 * time.Millisecond

// Recorder writes one rank's page.
type Recorder struct {
	page     *page
	ring     *trace.Ring // may be nil
	byFile   bool
	device   func() time.Duration // how long the rank has waited for its GPU
	observer atomic.Pointer[observer]
}

// NewRecorder finds the ledger of this process's launcher, if that has one. The
// Recorder works even if there is an error, but nobody else can read it then.
func NewRecorder(rank int) (*Recorder, error) {
	r, name := &Recorder{page: new(page), device: func() time.Duration { return 0 }}, os.Getenv(variable)
	if name == "" {
		return r, nil
	}
	_ = os.Unsetenv(variable) // a job that a handler starts is no part of this one
	l, err := fetchLedger(name)
	if err == nil {
		r.page, r.ring = l.claim(rank)
	}
	return r, err
}

// Place gives the first rank of this one's replica, and the UUID of its GPU if it has one.
func (r *Recorder) Place(replica int, gpu string) {
	r.page.gpu.store(gpu)
	r.page.replica.Store(int64(replica) + 1)
}

// TimeDevice keeps the waits for a device out of the rank's busy time, if it has any. They include
// NCCL's waits for other ranks, which would make each rank seem as busy as the slowest.
func (r *Recorder) TimeDevice(d device.Device) {
	if timed, ok := d.(interface{ Waited() time.Duration }); ok {
		r.device = timed.Waited
	}
}

// CountByFile leaves the count of requests by status to the rank that calls Track. A file
// knows what a lead cannot: its bad lines, and what was stored just before a crash.
func (r *Recorder) CountByFile() { r.byFile = true }

// Track copies a file's counts now, regularly, and when stop is called.
func (r *Recorder) Track(file func() progress.Snapshot) (stop func()) {
	p := r.page
	update := func() {
		s := file()
		if !p.owns.Load() {
			p.kept.Store(int64(s.Kept))
		}
		for reason, n := range [len(finishReasons)]int{s.Stopped, s.Cut} {
			if !p.owns.Load() {
				p.keptFinishes[reason].Store(int64(n))
			}
			raise(&p.finishes[reason], int64(n)-p.keptFinishes[reason].Load())
		}
		// A restart keeps the successes, and meets the failures again.
		raise(&p.requests[succeeded], int64(s.Kept+s.Done)-p.kept.Load())
		raise(&p.requests[failed], int64(s.Failed))
		p.total.Store(int64(s.Total))
		p.remaining.Store(int64(s.Unfinished()))
		p.owns.Store(true)
		p.counts.Store(true)
	}
	update()
	stopping := make(chan struct{})
	var tracking sync.WaitGroup
	tracking.Go(func() {
		for tick, more := time.Tick(trackEvery), true; more; update() {
			select {
			case <-tick:
			case <-stopping:
				more = false
			}
		}
	})
	return func() {
		close(stopping)
		tracking.Wait()
	}
}

// Observe is for a rank loop on g that is about to start. stats may be nil.
func (r *Recorder) Observe(g collective.Host, stats func() schedule.Stats) rank.Observer {
	o := &observer{Recorder: r, self: g.Rank(), watch: g.Watch(), lap: spin.Now(), busy: make([]atomic.Int64, g.Size())}
	o.waited, o.polled = o.watch.Waited(), r.device()
	if rank.IsLead(g) {
		o.stats = stats
		r.page.leads.Store(true)
		r.page.hasCache.Store(stats != nil && stats().Pages > 0)
		if !r.byFile {
			r.page.counts.Store(true)
		}
	}
	r.observer.Store(o)
	return o
}

// Pace covers this rank's replica since it was loaded. Any goroutine may call it.
func (r *Recorder) Pace() (p runner.Pace) {
	if o := r.observer.Load(); o != nil {
		for i := range o.busy {
			p.Busy = append(p.Busy, o.busy[i].Load())
		}
		p.First, p.Results, p.Active = int(r.page.replica.Load())-1, o.results.Load(), o.active.Load()
	}
	return p
}

// observer implements rank.Observer.
type observer struct {
	*Recorder
	self  int
	watch *collective.Watch
	stats func() schedule.Stats // on a lead that runs a model

	// Only the loop touches these.
	lap, waited, polled time.Duration // the clock, the watch and the device at the last lap
	untold              time.Duration // of its own work
	counted             schedule.Counts

	busy            []atomic.Int64 // of each rank
	active, results atomic.Int64
}

func (o *observer) Now() time.Duration { return spin.Now() }

// Lap puts all of a phase's waits at its end: a pass has hundreds, and to time each would cost too much.
func (o *observer) Lap(p rank.Phase) {
	now, waited, polled := spin.Now(), o.watch.Waited(), o.device()
	own, alone := now, now
	if p != rank.Idle {
		alone = max(now-(waited-o.waited), o.lap)
		own = max(alone-(polled-o.polled), o.lap)
		o.untold += own - o.lap
		o.active.Add(int64(now - o.lap))
	}
	o.span(p, o.lap, own)
	o.span(rank.Device, own, alone)
	o.span(rank.Wait, alone, now)
	o.lap, o.waited, o.polled = now, waited, polled
}

func (o *observer) Spent(p rank.Phase, since time.Duration) { o.span(p, since, spin.Now()) }

func (o *observer) span(p rank.Phase, start, end time.Duration) {
	if end > start {
		if o.page.phases[p].Add(int64(end - start)); o.ring != nil {
			o.ring.Add(p, start, end)
		}
	}
}

func (o *observer) Busy() uint32 {
	told := min(o.untold/time.Microsecond, math.MaxUint32)
	o.untold -= told * time.Microsecond
	return uint32(told)
}

func (o *observer) Ticked(busy []uint32) {
	p := o.page
	var all int64
	for r, micros := range busy {
		o.busy[r].Add(1000 * int64(micros))
		all += 1000 * int64(micros)
	}
	if others := int64(len(busy) - 1); others > 0 {
		all = (all - 1000*int64(busy[o.self])) / others
	}
	p.peers.Add(all)
	if p.ticks.Add(1); o.stats == nil {
		return
	}
	s := o.stats()
	p.prompt.Add(int64(s.PromptTokens - o.counted.PromptTokens))
	p.cached.Add(int64(s.CachedTokens - o.counted.CachedTokens))
	p.output.Add(int64(s.OutputTokens - o.counted.OutputTokens))
	p.preemptions.Add(int64(s.Preemptions - o.counted.Preemptions))
	p.pagesInUse.Store(int64(s.PagesInUse))
	p.pages.Store(int64(s.Pages))
	o.counted = s.Counts
}

func (o *observer) Fetched(n int) { o.page.held.Add(int64(n)) }

func (o *observer) Started() { o.page.running.Add(1) }

func (o *observer) Ended(m rank.Milestones, failure *runner.Failure) {
	p := o.page
	if p.held.Add(-1); m.Started == 0 {
		return
	}
	if p.running.Add(-1); failure != nil {
		return
	}
	now := spin.Now()
	for i, d := range [len(latencies)]time.Duration{m.Started - m.Fetched, m.First - m.Fetched, m.First - m.Started, now - m.First, now - m.Fetched} {
		p.latencies[i].observe(d)
	}
}

// countFinish is for a model's answer that no file counts.
func (o *observer) countFinish(output []byte) {
	if o.byFile || o.stats == nil {
		return
	}
	if reason := slices.Index(finishReasons[:], openai.FinishReason(output)); reason >= 0 {
		o.page.finishes[reason].Add(1)
	}
}

func (o *observer) Reported(results []runner.Result) {
	for _, r := range results {
		status := failed
		switch {
		case r.Failure == nil:
			status = succeeded
			o.countFinish(r.Output)
		case r.Failure.Code == runner.CodeCancelled:
			status = cancelled
		case r.Failure.Code == runner.CodeInterrupted, r.Failure.Code == runner.CodeRankFailed:
			o.page.returned.Add(1)
			continue
		}
		o.results.Add(1)
		if o.page.results.Add(1); !o.byFile {
			o.page.requests[status].Add(1)
		}
	}
}
