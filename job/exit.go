package job

import (
	"context"
	"errors"

	"lockstep/collective"
	"lockstep/internal/permanent"
	"lockstep/source/batchfile"
	"lockstep/source/worker"
)

// This file decides how ranks end. Its functions have no clock and do no I/O: the
// owner and the guests gather the facts, and carry out the answers. Throughout, err is what ended a rank's work.

// interrupted is true after a signal, and after the owner has ended the job.
func interrupted(err error) bool { return errors.Is(err, collective.ErrInterrupted) }

// bySignal is true of an interruption that did not come from the owner.
func bySignal(err error) bool { return interrupted(err) && !errors.Is(err, errOver) }

// firstCause returns the first error, unless that is none or a mere interruption.
func firstCause(first, second error) error {
	if second != nil && (first == nil || interrupted(first) || errors.Is(first, context.Canceled)) {
		return second
	}
	return first
}

// rootCause replaces err with the reason for which the rank was halted, if err is only an echo of that.
func rootCause(err, halted error) error {
	if halted != nil && (errors.Is(err, context.Canceled) || errors.Is(err, halted) || interrupted(err)) {
		return halted
	}
	return err
}

// failureCode is the exit code for an error that is no interruption.
func failureCode(err error) int {
	if errors.Is(err, permanent.ErrUsage) {
		return ExitUsage
	}
	return ExitError
}

// isFinal says whether the owner's code ends the job. If it does not, a restart follows, and
// the guests are not told: they wait to be stopped, so that none is taken for the cause.
func isFinal(code int, err error) bool { return code != ExitError || isPermanent(err) }

// batchCode is the exit code of a Batch. counts matter only if err is nil.
func batchCode(err error, counts batchfile.Counts, allowed Allowance) int {
	switch {
	case interrupted(err):
		return ExitInterrupted
	case err != nil:
		return failureCode(err)
	case counts.Failed == 0, allowed.Covers(counts.Failed, counts.Total):
		return ExitOK
	}
	return ExitSomeFailed
}

// guestWait is how long a guest waits for the owner's verdict.
type guestWait int

const (
	waitNot     guestWait = iota // its replica alone has failed, and exits to be restarted
	waitEcho                     // echoGrace: the owner may have had the same signal
	waitCutOff                   // cutOffGrace: the owner has stopped, or is out of reach
	waitForEver                  // the owner is sure to give one
)

func waitForVerdict(err error) guestWait {
	switch {
	case err == nil, isPermanent(err):
		return waitForEver
	case bySignal(err):
		return waitEcho
	case interrupted(err), errors.Is(err, worker.ErrCutOff):
		return waitCutOff
	}
	return waitNot
}

// codeWithoutVerdict is the exit code of a guest that has waited in vain.
func codeWithoutVerdict(err error, signalled bool) int {
	if signalled || bySignal(err) {
		return ExitInterrupted
	}
	return ExitError
}

// workerEnd is what the owner of a Worker does once its ranks have stopped working.
type workerEnd int

const (
	endInterrupted  workerEnd = iota // exit with ExitInterrupted
	endRejectModel                   // start again, and ask the server for another model
	endFailed                        // exit with failureCode
	endExitOrReload                  // do as the last order says
)

// endOfWorker takes whether the owner has had a signal, and whether the server chose the model.
func endOfWorker(err error, signalled, assigned bool) workerEnd {
	switch {
	case bySignal(err):
		return endInterrupted
	case isPermanent(err) && assigned && !isRemote(err):
		return endRejectModel
	case isPermanent(err):
		return endFailed
	case err != nil && !interrupted(err):
		return endFailed
	case signalled:
		return endInterrupted
	}
	return endExitOrReload
}

// stopsOtherReplicas says whether the owner of a Worker must tell the other replicas
// to stop. After a signal it need not, since they have their own, and their grace.
func stopsOtherReplicas(err error, signalled bool) bool {
	return err != nil && (!interrupted(err) || !signalled)
}

// leavesForGood is false for a replica of a Worker that will be restarted.
func leavesForGood(err error) bool { return err == nil || interrupted(err) || isPermanent(err) }
