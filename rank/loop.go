// Package rank is the loop that every rank runs, whatever the source, runner,
// device or launcher.
//
// The lead, rank N-1, alone talks to the Source. Each tick it broadcasts the
// new work and the aborts; every rank steps its Runner; and a barrier carries
// each rank's outcome. Only then does the lead act on the tick's output.
//
// Any failure, on any rank, aborts the group. The lead then reports all that it
// holds and has not finished as failed, with the reason.
package rank

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"lockstep/collective"
	"lockstep/runner"
)

// Lead is the number of the rank that owns the Source.
func Lead(g collective.Host) int { return g.Size() - 1 }

// IsLead reports whether this rank owns the Source.
func IsLead(g collective.Host) bool { return g.Rank() == Lead(g) }

// Run ticks until the source is drained and every result is reported. Every
// rank calls it; source is used on the lead only. When ctx ends on any rank,
// the group is interrupted. An error is the group's first failure or, on the
// lead, a failure to report, which nothing may hide.
func Run(ctx context.Context, g collective.Group, r runner.Runner, source Source) error {
	return RunObserved(ctx, g, r, source, unobserved{})
}

// RunObserved is Run, and tells o what this rank does.
func RunObserved(ctx context.Context, g collective.Group, r runner.Runner, source Source, o Observer) error {
	defer context.AfterFunc(ctx, func() { g.Abort(Interruption(ctx)) })()

	if _, blocking := r.(runner.Blocking); blocking {
		defer Attend(g)()
	}
	l := &loop{g: g, r: r, observer: o, words: make([]uint64, g.Size()), busy: make([]uint32, g.Size()), emit: func(uint64, []byte) {}}
	if IsLead(g) {
		l.lead = startLead(g, r, source, o)
		l.emit = l.lead.emit
	}
	var err error
	for more := true; more && err == nil; {
		more, err = l.tick()
	}
	if err != nil {
		g.Abort(err)
		err = g.Err()
	}
	if l.lead != nil {
		err = cmp.Or(l.lead.wait(), err)
	}
	return err
}

// Interruption is the cause with which to abort a group once ctx has ended.
func Interruption(ctx context.Context) error {
	return fmt.Errorf("%w: %w", collective.ErrInterrupted, context.Cause(ctx))
}

// Attend keeps this rank from being taken for stuck, until stop is called. It is for waits
// on another process, whose work the group cannot see. A frozen rank is still blamed.
func Attend(g collective.Host) (stop func()) {
	ctx, stop := context.WithCancel(context.Background())
	if w := g.Watch(); w != nil {
		go func() {
			for tick := time.Tick(w.Timeout() / 8); ; {
				w.Attend()
				select {
				case <-tick:
				case <-ctx.Done():
					return
				}
			}
		}()
	}
	return stop
}

type loop struct {
	g     collective.Group
	r     runner.Runner
	lead  *lead // nil on the other ranks
	emit  runner.Emit
	plan  plan
	words []uint64 // of a tick's barrier: each rank's busy time, above its digest
	busy  []uint32

	observer Observer
}

func (l *loop) tick() (more bool, err error) {
	p, busy := &l.plan, l.r.Busy()
	if l.lead != nil {
		l.lead.next(p, busy)
	}
	if err := p.announce(l.g); err != nil {
		return false, err
	}
	if !busy {
		l.observer.Lap(Idle)
	}
	if len(p.work) > 0 {
		if err := l.g.BroadcastBytes(p.work, Lead(l.g)); err != nil {
			return false, err
		}
	}
	l.observer.Lap(Broadcast)
	for key, work := range p.work.all {
		if err := l.r.Admit(key, work); err != nil {
			return false, err
		}
	}
	for _, key := range p.aborts {
		l.r.Abort(key)
	}
	if p.stop {
		return false, nil
	}

	digest, err := l.r.Step(l.emit)
	if err != nil {
		return false, err
	}
	l.observer.Lap(Compute)
	if err := l.g.Exchange(uint64(l.observer.Busy())<<32|uint64(uint32(digest^digest>>32)), l.words); err != nil {
		return false, err
	}
	for other, theirs := range l.words {
		l.busy[other] = uint32(theirs >> 32)
		if uint32(theirs) != uint32(l.words[Lead(l.g)]) {
			return false, fmt.Errorf("rank %d and the lead disagree about a tick; check that all ranks run the same program with the same flags", other)
		}
	}
	l.observer.Ticked(l.busy)
	if l.lead != nil {
		l.lead.publish()
	}
	l.observer.Lap(Compute)
	return true, nil
}
