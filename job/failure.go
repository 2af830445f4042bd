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
	"lockstep/internal/permanent"
)

// lastWordTimeout bounds what a rank tells the coordinator on its way out.
const lastWordTimeout = 5 * time.Second

// refuse says that what the user asked for can never run.
func refuse(format string, args ...any) error {
	return permanent.Usage(fmt.Errorf(format, args...))
}

// permanentFailure ends the job with ExitError. It takes text, so that nothing in the cause can give it another meaning.
func permanentFailure(message string) error { return permanent.Mark(errors.New(message)) }

// storageFaults wait for a person. They come from the system, which cannot mark them.
var storageFaults = []error{syscall.ENOSPC, syscall.EDQUOT, syscall.EFBIG, syscall.EROFS, fs.ErrPermission}

// isPermanent is false for a failure that is worth a restart, and for nil.
func isPermanent(err error) bool {
	return permanent.Is(err) || slices.ContainsFunc(storageFaults, func(fault error) bool { return errors.Is(err, fault) })
}

// isRemote says whether a worker's server is the cause of a permanent failure.
func isRemote(err error) bool {
	marked, ok := errors.AsType[*permanent.Error](err)
	return ok && marked.Remote
}

// fatalReport is a guest's permanent failure, on its way to the owner.
type fatalReport struct {
	Message       string
	Usage, Remote bool
}

func reportFatal(where string, err error) fatalReport {
	return fatalReport{Message: where + ": " + err.Error(), Usage: errors.Is(err, permanent.ErrUsage), Remote: isRemote(err)}
}

func (r fatalReport) err() error {
	return &permanent.Error{Err: errors.New(r.Message), Usage: r.Usage, Remote: r.Remote}
}

// tell makes a call of the coordinator that must outlive m.ctx. Its error is of
// no use: a rank's agent notices a lost coordinator, and names it.
func (m *member) tell(call func(context.Context) error) {
	ctx, cancel := context.WithTimeout(context.Background(), lastWordTimeout)
	defer cancel()
	_ = call(ctx)
}

// giveUpIf stops the restarts if err is permanent, and has the owner end the job with it.
// A rank calls it before it aborts its group, across which only the text of an error passes.
func (m *member) giveUpIf(err error) {
	if !isPermanent(err) {
		return
	}
	m.gaveUp.Do(func() {
		m.tell(m.Agent.GiveUp)
		if !m.owns() {
			report := reportFatal(fmt.Sprintf("rank %d on %s", m.Rank, m.hostname), err)
			m.tell(func(ctx context.Context) error { return fatalKey.put(ctx, m.Agent, report) })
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
	err = rootCause(err, context.Cause(m.ctx))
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
