package launcher

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"lockstep/launcher/internal/keeper"
	"lockstep/launcher/internal/meeting"
	"lockstep/launcher/internal/wire"
	"lockstep/launcher/stopsignal"
)

// supervisor is an agent's loop. It reports signals and the ends of ranks to the
// coordinator, and has the keeper carry out its orders. By itself it only
// forwards signals, keeps the grace period, and stops the ranks if it is left alone.
type supervisor struct {
	Config
	plan    plan
	keeper  *starter
	events  <-chan keeper.Event // nil once the keeper has been waited for
	signals <-chan os.Signal
	line    *meeting.Line

	first  int // the world rank of local rank 0
	ranks  []supervised
	killAt <-chan time.Time // the earliest deadline

	received  syscall.Signal
	err       error // why the job ends, if the reason lies with this agent
	keeperErr error
	outcome   *wire.Outcome
}

type supervised struct {
	alive    bool
	deadline time.Time // set once it has been asked to stop
	killed   bool
}

func (s *supervisor) run(ctx context.Context) error {
	if err := s.meet(ctx); err != nil {
		s.dismissKeeper()
		return errors.Join(err, s.keeperErr)
	}
	if hub := s.line.Hub; hub != nil {
		defer hub.Close()
		go coordinate(s.Config, hub, s.plan)
	}
	if s.received != 0 {
		s.reportSignal()
	}
	s.watch(ctx)
	s.line.Close()
	s.dismissKeeper()
	if s.keeperErr != nil {
		return errors.Join(s.keeperErr, s.result())
	}
	return s.result()
}

// meet sets line, unless a signal comes first.
func (s *supervisor) meet(ctx context.Context) (err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var line *meeting.Line
	met := make(chan struct{})
	go func() {
		defer close(met)
		line, err = s.plan.meet(ctx, s.Config)
	}()
	for {
		select {
		case sig := <-s.signals:
			s.onSignal(sig)
			if s.received != 0 {
				cancel()
			}
		case <-met:
			s.line = line
			if err != nil && s.received != 0 {
				return &SignalError{Signal: s.received}
			}
			return err
		}
	}
}

// watch returns when the job has an outcome, and the ranks have ended.
func (s *supervisor) watch(ctx context.Context) {
	cancelled := ctx.Done()
	for s.outcome == nil || len(s.live()) > 0 {
		select {
		case sig := <-s.signals:
			s.onSignal(sig)
		case e, ok := <-s.events:
			for len(s.signals) > 0 { // the same signal may have reached the rank directly
				s.onSignal(<-s.signals)
			}
			if ok {
				s.onEvent(e)
			} else {
				s.onKeeperDeath()
			}
		case <-s.line.Orders.Ready():
			s.obey()
		case why := <-s.line.Lost:
			s.obey()
			if s.outcome == nil {
				s.onLost(why)
			}
		case <-cancelled:
			cancelled = nil
			s.fault(context.Cause(ctx))
		case <-s.killAt:
			overdue := func(r supervised) bool { return !r.deadline.IsZero() && time.Until(r.deadline) <= 0 }
			s.kill(s.where(overdue), s.Grace)
		}
	}
}

// where lists the local ranks that are alive and match.
func (s *supervisor) where(match func(supervised) bool) (ranks []int) {
	for local, r := range s.ranks {
		if r.alive && match(r) {
			ranks = append(ranks, local)
		}
	}
	return ranks
}

func (s *supervisor) live() []int { return s.where(func(supervised) bool { return true }) }

// forwarded is what ranks get when an agent gets sig.
func forwarded(cfg Config, sig syscall.Signal) syscall.Signal { return cmp.Or(cfg.StopSignal, sig) }

func (s *supervisor) onSignal(received os.Signal) {
	switch sig := received.(syscall.Signal); sig {
	case syscall.SIGTSTP:
		// The kernel discards TSTP sent to a process group that has no shell to
		// resume it, as the ranks' have not.
		s.keeper.Signal(syscall.SIGSTOP)
		_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
	case syscall.SIGCONT:
		s.keeper.Signal(sig)
	default:
		if s.received == 0 {
			s.received = sig
			s.Logger.Debug("forwarding a signal to the ranks", "signal", signalName(sig), "grace", s.Grace)
			if s.line != nil {
				s.reportSignal()
			}
		}
		s.stop(s.live(), forwarded(s.Config, sig))
	}
}

func (s *supervisor) reportSignal() {
	s.line.Send(&wire.Report{Kind: &wire.Report_Signal{Signal: int32(s.received)}})
}

// fault has the coordinator end the job.
func (s *supervisor) fault(err error) {
	s.err = cmp.Or(s.err, err)
	s.line.Send(&wire.Report{Kind: &wire.Report_Fault{Fault: strings.ToValidUTF8(err.Error(), "?")}})
}

func (s *supervisor) onEvent(e keeper.Event) {
	switch {
	case e.Polled:
		s.reportDying(e.Dying)
	case e.StartErr != "":
		s.fault(fmt.Errorf("start rank %d: %s: %s", s.first+e.Rank, s.Program, e.StartErr))
		s.writeOff([]int{e.Rank})
	default:
		end := &wire.End{Pid: int32(e.PID), Asked: len(e.Sent) > 0, Stderr: lastLines(e.Tail), Record: strings.ToValidUTF8(e.Record, "\uFFFD")}
		if e.Status.Signaled() {
			end.Signal, end.Stopped = int32(e.Status.Signal()), slices.Contains(e.Sent, e.Status.Signal())
		} else {
			end.Code = int32(e.Status.ExitStatus())
		}
		s.reportEnd(e.Rank, end)
	}
}

func (s *supervisor) reportEnd(local int, end *wire.End) {
	s.ranks[local] = supervised{}
	end.Rank, end.Host = int32(s.first+local), s.plan.host()
	if s.Observer != nil {
		end.Fault = s.Observer.Ended(int(end.Rank))
	}
	// No rank is blamed for a verdict, so nothing else would tell of the fault.
	if code := int(end.Code); end.Fault != "" && slices.Contains(s.Verdicts, code) && !slices.Contains(s.Final, code) {
		defer s.Logger.Error(rankError(end).Error())
	}
	s.line.Send(&wire.Report{Kind: &wire.Report_End{End: end}})
}

func (s *supervisor) reportDying(ranks []int) {
	dying := &wire.Dying{}
	for _, local := range ranks {
		dying.Ranks = append(dying.Ranks, int32(s.first+local))
	}
	s.line.Send(&wire.Report{Kind: &wire.Report_Dying{Dying: dying}})
}

// writeOff reports the end of ranks that a fault, or the signal that killed the keeper, kept from running.
func (s *supervisor) writeOff(ranks []int) {
	for _, local := range ranks {
		end := &wire.End{Signal: int32(s.received), Asked: true, Stopped: true}
		if s.err != nil {
			end.Signal, end.Reason = int32(syscall.SIGKILL), "its launcher failed"
		}
		s.reportEnd(local, end)
	}
}

// dismissKeeper says whether a stop signal killed the keeper, as one that is sent to
// every process can before the keeper catches it. That counts as a signal to this agent.
func (s *supervisor) dismissKeeper() (signalled bool) {
	if s.events == nil {
		return false
	}
	s.events, s.keeperErr = nil, s.keeper.wait(s.received != 0 || s.outcome.GetSignal() != 0)
	death, died := errors.AsType[keeper.Death](s.keeperErr)
	if !died || !slices.Contains(s.stopSignals(), os.Signal(death.Signal())) {
		return false
	}
	s.keeperErr = nil
	s.onSignal(death.Signal())
	return true
}

func (s *supervisor) onKeeperDeath() {
	if !s.dismissKeeper() {
		s.fault(cmp.Or(s.keeperErr, errors.New("the keeper of the ranks ended unasked; run the job again")))
		s.err, s.keeperErr = cmp.Or(s.keeperErr, s.err), nil
	}
	s.writeOff(s.live())
}

func (s *supervisor) onLost(why error) {
	s.outcome = &wire.Outcome{Lost: true, Error: fmt.Sprintf("lost %s: %v", s.line.Peer, why)}
	defer s.tellOfLoss()
	if s.received != 0 {
		s.outcome = &wire.Outcome{Signal: int32(s.received)}
		return
	}
	s.Logger.Error(s.outcome.Error)
	s.stop(s.live(), syscall.SIGTERM)
}

// tellOfLoss keeps ranks that are stopping from waiting for peers that cannot answer.
func (s *supervisor) tellOfLoss() {
	if s.Native {
		s.keeper.Signal(stopsignal.HostLost)
	}
}

// result is the outcome as an error. It is the same on all agents.
func (s *supervisor) result() error {
	o := s.outcome
	var cause *RankError
	if o.Cause != nil {
		cause = rankError(o.Cause)
		cause.Remote = cause.Rank < s.first || cause.Rank >= s.first+s.NProc
	}
	switch sig := syscall.Signal(o.Signal); {
	case o.Lost:
		return &LostError{o.Error}
	case o.Error != "":
		return cmp.Or(s.err, errors.New(o.Error))
	case sig != 0:
		if cause != nil && cause.Signal == sig {
			cause.Stopped = true // even if the rank got it first, as under Slurm
		}
		return &SignalError{Signal: sig, Rank: cause, Finished: o.Finished}
	case cause != nil:
		return cause
	}
	return nil
}
