package pool

import (
	"context"
	"slices"

	"lockstep/runner"
	"lockstep/source/feed"
	"lockstep/source/worker"
)

// session is a member in another process.
type session struct {
	member *Member
	unhook func() bool
}

// Open implements worker.Dispatcher.
func (p *Pool) Open(_ context.Context, a worker.Arrival, notifier *worker.Notifier) (worker.Session, error) {
	member := p.join(a.Profile, notifier)
	unhook := context.AfterFunc(p.stopping, func() { notifier.Order(feed.Orders{Stop: true}) })
	return session{member, unhook}, nil
}

func (s session) Fetch(ctx context.Context, limit int) ([]runner.Subtask, error) {
	return s.member.Fetch(ctx, limit)
}

func (s session) Report(results []runner.Result) error { return s.member.Report(results) }

func (s session) Heard(v worker.Vitals) { s.Used(v.Usage) }

func (s session) Used(u runner.Usage) { s.member.used(u) }

func (s session) Leave(_ context.Context, lost []worker.Lease) error {
	return s.member.leave(func(l worker.Lease) bool { return slices.Contains(lost, l) })
}

func (s session) Close() {
	s.unhook()
	_ = s.member.leave(func(worker.Lease) bool { return true }) // a failure stops the pool
}
