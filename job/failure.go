package job

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"syscall"
	"time"

	"lockstep/collective"
	"lockstep/job/workload"
	"lockstep/model/hub"
	"lockstep/source/batchfile"
	"lockstep/source/feed"
	"lockstep/source/lease"
)

// lastWordTimeout bounds what a rank tells the coordinator on its way out.
const lastWordTimeout = 5 * time.Second

// hopeless is a failure that no restart would mend.
type hopeless struct {
	Code    int
	Message string
	Server  bool // is its cause, so that another model would fare no better
}

func (h *hopeless) Error() string { return h.Message }

func refuse(format string, args ...any) error {
	return &hopeless{Code: ExitUsage, Message: fmt.Sprintf(format, args...)}
}

func lasts(message string) *hopeless { return &hopeless{Code: ExitError, Message: message} }

// lasting are the failures of storage that wait for a person.
var lasting = []error{syscall.ENOSPC, syscall.EDQUOT, syscall.EFBIG, syscall.EROFS, fs.ErrPermission, lease.ErrLost, batchfile.ErrInputChanged}

// asHopeless returns nil for a failure that is worth a restart.
func asHopeless(err error) *hopeless {
	if h, ok := errors.AsType[*hopeless](err); ok {
		return h
	}
	if e, ok := errors.AsType[*feed.Error](err); ok {
		h := &hopeless{Code: ExitError, Message: err.Error(), Server: true}
		if e.Refused {
			h.Code = ExitUsage
		}
		return h
	}
	marked, isMarked := errors.AsType[*workload.Error](err)
	switch {
	case isMarked && marked.Usage, errors.Is(err, batchfile.ErrRefused), errors.Is(err, hub.ErrBadName):
		return &hopeless{Code: ExitUsage, Message: err.Error()}
	case isMarked, slices.ContainsFunc(lasting, func(e error) bool { return errors.Is(err, e) }):
		return lasts(err.Error())
	}
	return nil
}

func interrupted(err error) bool { return errors.Is(err, collective.ErrInterrupted) }

// graver returns the first error, unless that is none or a mere interruption.
func graver(first, second error) error {
	if second != nil && (first == nil || interrupted(first) || errors.Is(first, context.Canceled)) {
		return second
	}
	return first
}

// tell makes a call of the coordinator that must outlive m.ctx. Its error is of
// no use: a rank's agent notices a lost coordinator, and names it.
func (m *member) tell(call func(context.Context) error) {
	ctx, cancel := context.WithTimeout(context.Background(), lastWordTimeout)
	defer cancel()
	_ = call(ctx)
}

// giveUpIf stops the restarts if err is hopeless, and has the owner end the job with it.
// A rank calls it before it aborts its group, across which only the text of an error passes.
func (m *member) giveUpIf(err error) {
	h := asHopeless(err)
	if h == nil {
		return
	}
	m.gaveUp.Do(func() {
		m.tell(m.Agent.GiveUp)
		if !m.owns() {
			h = &hopeless{h.Code, fmt.Sprintf("rank %d on %s: %s", m.Rank, m.hostname, h.Message), h.Server}
			m.tell(func(ctx context.Context) error { return fatalNote.post(ctx, m.Agent, h) })
		}
	})
}

func (m *member) blame(rank int, reason string) {
	m.tell(func(ctx context.Context) error { return m.Agent.Blame(ctx, rank, reason) })
}

func (m *member) blameSilence(rank int) {
	m.blame(rank, fmt.Sprintf("%v: rank %d has had no heartbeat from it for %v", collective.ErrFrozen, m.Rank, m.Patience))
}

// explain turns the error that ended this rank's work into its cause, with ranks
// numbered as in the world, and tells the coordinator what follows from that.
func (m *member) explain(err error) (explained error) {
	if err == nil || errors.Is(err, m.explained) {
		return err
	}
	defer func() { m.explained = explained }()
	if cause := context.Cause(m.ctx); cause != nil && (errors.Is(err, context.Canceled) || errors.Is(err, cause) || interrupted(err)) {
		err = cause
	}
	m.giveUpIf(err)
	if m.g != nil {
		m.g.Abort(err)
	}
	failure, ok := errors.AsType[*collective.Error](err)
	if !ok {
		return err
	}
	culprit := m.first + failure.Rank
	if culprit != m.Rank && (errors.Is(err, collective.ErrFrozen) || errors.Is(err, collective.ErrLost)) {
		m.blame(culprit, failure.Cause.Error())
	}
	return &collective.Error{Rank: culprit, Cause: failure.Cause}
}
