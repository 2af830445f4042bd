package worker

import (
	"fmt"

	"github.com/dustin/go-humanize"

	"lockstep/runner"
)

const (
	// MaxOutputBytes bounds an output that a server stores. Its databases refuse a row of 1 GB.
	MaxOutputBytes = 256 << 20
	// MessageBytes ends the answer to a fetch, or a report, so that one message stays small. The subtask that passes it is the last.
	MessageBytes = 16 << 20
	// mostPoolOutputBytes leaves room in a message for the results that go with the output.
	mostPoolOutputBytes = mostBytesSent - 4*MessageBytes
	// mostFailureBytes bounds each text of a failure.
	mostFailureBytes = 64 << 10
)

// CodeResultTooLarge is the failure of a subtask whose output cannot be delivered or stored.
const CodeResultTooLarge = "result_too_large"

// Bounded returns a result that can be delivered and stored. Any other would be sent for ever, ahead of
// all of its worker's later results. An output of over limit bytes becomes a failure, and a failure is cut short.
func Bounded(r runner.Result, limit int) runner.Result {
	switch f := r.Failure; {
	case f != nil:
		cut := func(text string) string { return text[:min(len(text), mostFailureBytes)] }
		r.Output = nil
		r.Failure = &runner.Failure{Code: cut(f.Code), Message: cut(f.Message), Param: cut(f.Param), Invalid: f.Invalid}
	case len(r.Output) > limit:
		r.Failure = &runner.Failure{Code: CodeResultTooLarge, Invalid: true, Message: fmt.Sprintf(
			"the result takes %s, and the limit is %s; ask for less in one request", humanize.IBytes(uint64(len(r.Output))), humanize.IBytes(uint64(limit)))}
		r.Output = nil
	}
	return r
}
