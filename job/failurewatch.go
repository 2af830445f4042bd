package job

import (
	"fmt"
	"strings"
	"sync/atomic"

	"lockstep/runner"
	"lockstep/runner/handler"
)

// maxErrorsWithoutSuccess is how many of a handler's errors end a job that has never had a success.
const maxErrorsWithoutSuccess = 100

// failureWatch watches the failures of requests that ran. It keeps the first for the verdict
// to quote, and stops a job whose handler seems to fail on every line.
type failureWatch struct {
	files
	allowed Allowance
	halt    func(error)

	first         atomic.Pointer[runner.Failure]
	handlerErrors atomic.Int64
}

func (w *failureWatch) Report(results []runner.Result) error {
	var handlerError *runner.Failure
	for _, r := range results {
		if r.Failure == nil || !ranToItsEnd(r) {
			continue
		}
		w.first.CompareAndSwap(nil, r.Failure)
		if r.Failure.Code == handler.CodeError || r.Failure.Code == runner.CodeOutputMissing {
			handlerError = r.Failure
			w.handlerErrors.Add(1)
		}
	}
	err := w.files.Report(results)
	if err == nil && handlerError != nil {
		w.haltIfAllFail(handlerError)
	}
	return err
}

func (w *failureWatch) haltIfAllFail(latest *runner.Failure) {
	failed, c := int(w.handlerErrors.Load()), w.Counts()
	if failed < maxErrorsWithoutSuccess || c.Kept+c.Succeeded > 0 || c.Pending+c.Running == 0 || w.allowed.Covers(failed, c.Total) {
		return
	}
	w.halt(permanentFailure(fmt.Sprintf("the handler has failed on %d lines and succeeded on none, so the job is stopped; the latest error is %s; "+
		"mend the handler, or allow more failures with --max-failures", failed, headline(latest))))
}

// headline is a failure without its traceback.
func headline(f *runner.Failure) string {
	cause, _, _ := strings.Cut(f.Message, "\n")
	return fmt.Sprintf("%s: %.300s", f.Code, cause)
}
