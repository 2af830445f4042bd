package launcher

import (
	"cmp"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/launcher/internal/meeting"
	"lockstep/launcher/internal/wire"
	"lockstep/launcher/stopsignal"
)

// obey carries out the coordinator's orders.
func (s *supervisor) obey() {
	for _, order := range s.line.Orders.Take() {
		switch o := order.Kind.(type) {
		case *wire.Order_Start:
			s.start(o.Start)
		case *wire.Order_Stop:
			s.onStop(o.Stop)
		case *wire.Order_Note:
			fields := make([]any, len(o.Note.Fields))
			for i, f := range o.Note.Fields {
				fields[i] = f
			}
			s.Logger.Log(hclog.Level(o.Note.Level), o.Note.Text, fields...)
		case *wire.Order_Outcome:
			s.outcome = o.Outcome
		}
	}
}

func (s *supervisor) local(ranks []int32) (local []int) {
	for _, rank := range ranks {
		local = append(local, int(rank)-s.first)
	}
	return local
}

func (s *supervisor) start(o *wire.Start) {
	place := o.Place
	s.first = int(place.FirstRank)
	a := attempt{
		RunID: o.RunId, Node: int(place.Node), Nodes: int(place.Nodes),
		FirstRank: s.first, WorldSize: int(place.WorldSize), FirstLocal: int(place.FirstLocalRank), LocalSize: int(place.LocalSize),
		MasterAddr: cmp.Or(s.MasterAddr, place.MasterAddress), MasterPort: int(o.MasterPort),
		Restart: int(o.Attempt), MaxRestarts: s.MaxRestarts,
	}
	if s.Native {
		a.Ticket = &meeting.Ticket{Address: s.line.Address, Job: s.plan.Job, Host: place.Address, Secret: o.Secret, Attempt: a.Restart}
	}
	ranks := s.local(o.Ranks)
	if s.err == nil && s.events != nil {
		if err := s.keeper.start(a, ranks...); err != nil {
			s.fault(err)
		}
	}
	if s.err != nil || s.events == nil {
		s.writeOff(ranks)
		return
	}
	for _, local := range ranks {
		s.ranks[local] = supervised{alive: true}
		if s.Observer != nil {
			s.Observer.Started(s.first+local, a.Nodes, o.Renewed)
		}
	}
}

func (s *supervisor) onStop(o *wire.Stop) {
	s.keeper.Poll()
	sig := syscall.Signal(o.Signal)
	if sig == stopsignal.HostLost {
		s.tellOfLoss()
		return
	}
	ranks := slices.DeleteFunc(s.local(o.Ranks), func(local int) bool {
		return !s.ranks[local].alive || sig != syscall.SIGKILL && !s.ranks[local].deadline.IsZero()
	})
	if sig == syscall.SIGKILL {
		s.kill(ranks, time.Duration(o.Waited))
	} else {
		s.stop(ranks, sig)
	}
}

// stop signals ranks. The grace period of each runs from the first time.
func (s *supervisor) stop(ranks []int, sig syscall.Signal) {
	deadline := time.Now().Add(s.Grace)
	for _, local := range ranks {
		r := &s.ranks[local]
		r.deadline = cmp.Or(r.deadline, deadline)
	}
	if len(ranks) > 0 {
		s.keeper.Signal(sig, ranks...)
	}
	s.killAt = nil
	var earliest time.Time
	for _, r := range s.ranks {
		if !r.deadline.IsZero() && !r.killed && (s.killAt == nil || r.deadline.Before(earliest)) {
			earliest, s.killAt = r.deadline, time.After(time.Until(r.deadline))
		}
	}
}

// kill says so, if the ranks had time to stop.
func (s *supervisor) kill(ranks []int, waited time.Duration) {
	var late []int
	for _, local := range ranks {
		if waited > 0 && !s.ranks[local].killed {
			late = append(late, s.first+local)
		}
		s.ranks[local].killed = true
	}
	s.stop(ranks, syscall.SIGKILL) // first, since a stalled console blocks the log
	for _, rank := range late {
		s.Logger.Warn(fmt.Sprintf("rank %d did not stop within %v; killing it", rank, waited))
	}
}
