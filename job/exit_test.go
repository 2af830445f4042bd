package job

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"syscall"
	"testing"

	"lockstep/collective"
	"lockstep/internal/permanent"
	"lockstep/model/hub"
	"lockstep/model/modeldir"
	"lockstep/source/batchfile"
	"lockstep/source/feed"
	"lockstep/source/lease"
	"lockstep/source/worker"
)

// The ways in which a rank's work can end.
var (
	errSignal     = fmt.Errorf("%w by SIGTERM", collective.ErrInterrupted)
	errCrash      = &collective.Error{Rank: 1, Cause: collective.ErrLost}
	errCutOff     = fmt.Errorf("fetch: %w", worker.ErrCutOff)
	errBadFlag    = refuse("a bad flag")
	errNoMemory   = permanentFailure("the model does not fit")
	errDiskFull   = &fs.PathError{Op: "write", Path: "out", Err: syscall.ENOSPC}
	errBadToken   = feed.Refused(errors.New("a wrong token"))
	errServerAway = feed.Fatal(false, errors.Join(worker.ErrCutOff, worker.ErrSilent))
)

func TestTheEndOfABatch(t *testing.T) {
	for _, c := range []struct {
		err   error
		code  int
		final bool
	}{
		{nil, ExitOK, true},
		{errSignal, ExitInterrupted, true},
		{&collective.Error{Rank: 1, Cause: errSignal}, ExitInterrupted, true},
		{errCrash, ExitError, false},
		{syscall.EIO, ExitError, false},
		{errBadFlag, ExitUsage, true},
		{&collective.Error{Rank: 1, Cause: errBadFlag}, ExitUsage, true},
		{permanent.Mark(errBadFlag), ExitUsage, true},
		{fmt.Errorf("%w: x/y/z", hub.ErrBadName), ExitUsage, true},
		{modeldir.Refuse(syscall.EIO), ExitUsage, true},
		{fmt.Errorf("%w; or lower a flag", modeldir.TooLarge("it does not fit")), ExitError, true},
		{errNoMemory, ExitError, true},
		{errDiskFull, ExitError, true},
		{syscall.EACCES, ExitError, true},
		{fmt.Errorf("append: %w", lease.ErrLost), ExitError, true},
		{fmt.Errorf("%w: in.jsonl", batchfile.ErrInputChanged), ExitError, true},
	} {
		code := batchCode(c.err, batchfile.Counts{}, Allowance{})
		if final := isFinal(code, c.err); code != c.code || final != c.final {
			t.Errorf("%v: got code %d and final %v, want %d and %v", c.err, code, final, c.code, c.final)
		}
	}
}

func TestFailedRequestsCountAgainstTheAllowance(t *testing.T) {
	for _, c := range []struct {
		allowed             string
		failed, total, code int
	}{
		{"0", 0, 200, ExitOK},
		{"0", 1, 200, ExitSomeFailed},
		{"2", 2, 200, ExitOK},
		{"2", 3, 200, ExitSomeFailed},
		{"0.5%", 1, 200, ExitOK},
		{"0.5%", 2, 200, ExitSomeFailed},
		{"0.5%", 0, 0, ExitOK},
	} {
		var allowed Allowance
		if err := allowed.Set(c.allowed); err != nil {
			t.Fatal(err)
		}
		code := batchCode(nil, batchfile.Counts{Failed: c.failed, Total: c.total}, allowed)
		if code != c.code || !isFinal(code, nil) {
			t.Errorf("%+v: got code %d, which must also be final", c, code)
		}
	}
}

func TestTheEndOfAGuest(t *testing.T) {
	for _, c := range []struct {
		err     error
		wait    guestWait
		code    int // if neither a verdict nor a signal comes
		forGood bool
	}{
		{nil, waitForEver, ExitError, true},
		{errBadFlag, waitForEver, ExitError, true},
		{errDiskFull, waitForEver, ExitError, true},
		{errServerAway, waitForEver, ExitError, true},
		{errSignal, waitEcho, ExitInterrupted, true},
		{errOver, waitCutOff, ExitError, true},
		{errCutOff, waitCutOff, ExitError, false},
		{errCrash, waitNot, ExitError, false},
	} {
		if got := waitForVerdict(c.err); got != c.wait {
			t.Errorf("%v: got wait %d, want %d", c.err, got, c.wait)
		}
		if got := codeWithoutVerdict(c.err, false); got != c.code {
			t.Errorf("%v: got code %d, want %d", c.err, got, c.code)
		}
		if got := codeWithoutVerdict(c.err, true); got != ExitInterrupted {
			t.Errorf("%v: got code %d after a signal", c.err, got)
		}
		if got := leavesForGood(c.err); got != c.forGood {
			t.Errorf("%v: leaves for good is %v", c.err, got)
		}
	}
}

func TestTheEndOfAWorker(t *testing.T) {
	for _, c := range []struct {
		err                 error
		signalled, assigned bool
		end                 workerEnd
		stopsOthers         bool
	}{
		{end: endExitOrReload},
		{signalled: true, end: endInterrupted},
		{err: errOver, end: endExitOrReload, stopsOthers: true},
		{err: errOver, signalled: true, end: endInterrupted},
		{err: errSignal, end: endInterrupted, stopsOthers: true}, // another rank of the replica had the signal
		{err: errSignal, signalled: true, end: endInterrupted},
		{err: errCrash, assigned: true, end: endFailed, stopsOthers: true},
		{err: errCrash, signalled: true, end: endFailed, stopsOthers: true},
		{err: errNoMemory, end: endFailed, stopsOthers: true},
		{err: errNoMemory, signalled: true, end: endFailed, stopsOthers: true},
		{err: errNoMemory, assigned: true, end: endRejectModel, stopsOthers: true},
		{err: errBadFlag, assigned: true, end: endRejectModel, stopsOthers: true},
		{err: errBadToken, assigned: true, end: endFailed, stopsOthers: true},
		{err: errServerAway, assigned: true, end: endFailed, stopsOthers: true},
	} {
		end := endOfWorker(c.err, c.signalled, c.assigned)
		stopsOthers := stopsOtherReplicas(c.err, c.signalled)
		if end != c.end || stopsOthers != c.stopsOthers {
			t.Errorf("%+v: got end %d and stopsOthers %v", c, end, stopsOthers)
		}
	}
}

func TestTheCauseWinsOverItsEchoes(t *testing.T) {
	for _, c := range []struct {
		name      string
		got, want error
	}{
		{"no error", firstCause(nil, nil), nil},
		{"only a second", firstCause(nil, errDiskFull), errDiskFull},
		{"only a signal", firstCause(errSignal, nil), errSignal},
		{"a signal, then a failure", firstCause(errSignal, errDiskFull), errDiskFull},
		{"a cancel, then a failure", firstCause(context.Canceled, errDiskFull), errDiskFull},
		{"two failures", firstCause(errCrash, errDiskFull), errCrash},
		{"not halted", rootCause(context.Canceled, nil), context.Canceled},
		{"cancelled by the halt", rootCause(context.Canceled, errBadFlag), errBadFlag},
		{"aborted by the halt", rootCause(&collective.Error{Cause: errBadFlag}, errBadFlag), errBadFlag},
		{"interrupted by the halt", rootCause(errSignal, errOver), errOver},
		{"failed before the halt", rootCause(errCrash, errSignal), errCrash},
	} {
		if !errors.Is(c.got, c.want) || !errors.Is(c.want, c.got) {
			t.Errorf("%s: got %v, want %v", c.name, c.got, c.want)
		}
	}
}

func TestAGuestsFailureKeepsItsMeaningAtTheOwner(t *testing.T) {
	for _, c := range []struct {
		err    error
		code   int
		remote bool
	}{
		{errBadFlag, ExitUsage, false},
		{errNoMemory, ExitError, false},
		{errDiskFull, ExitError, false},
		{errBadToken, ExitUsage, true},
		{errServerAway, ExitError, true},
	} {
		text, err := json.Marshal(reportFatal("rank 1 on a", c.err))
		var report fatalReport
		if err := errors.Join(err, json.Unmarshal(text, &report)); err != nil {
			t.Fatal(err)
		}
		got := report.err()
		if !isPermanent(got) || failureCode(got) != c.code || isRemote(got) != c.remote || got.Error() != "rank 1 on a: "+c.err.Error() {
			t.Errorf("%v arrived as %s", c.err, text)
		}
	}
}

// A guest has the owner killed on worker.ErrSilent.
func TestASilentServerIsNotTakenForASilentOwner(t *testing.T) {
	if errors.Is(errServerAway, worker.ErrSilent) {
		t.Error("the server's error shows its cause")
	}
}
