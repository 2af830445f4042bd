package worker

import (
	"context"
	"slices"

	"lockstep/runner"
)

// poolDesk seats workers as members of a Pool.
type poolDesk struct{ *Pool }

type poolSeat struct {
	member *Member
	unhook func() bool
}

func (p poolDesk) Seat(_ context.Context, a Arrival, line *Line) (Seat, error) {
	return poolSeat{p.join(a.Profile, line), context.AfterFunc(p.stopping, func() { line.Order(Orders{Stop: true}) })}, nil
}

func (s poolSeat) Fetch(ctx context.Context, limit int) ([]runner.Subtask, error) {
	return s.member.Fetch(ctx, limit)
}

func (s poolSeat) Report(results []runner.Result) error { return s.member.Report(results) }

func (s poolSeat) Heard(v Vitals) { s.Used(v.Usage) }

func (s poolSeat) Used(u runner.Usage) { s.member.used(u) }

func (s poolSeat) Leave(_ context.Context, lost []Lease) error {
	return s.member.leave(func(l Lease) bool { return slices.Contains(lost, l) })
}

func (s poolSeat) Vacate() {
	s.unhook()
	_ = s.member.leave(func(Lease) bool { return true }) // a failure stops the pool
}
