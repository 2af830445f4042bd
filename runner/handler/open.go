package handler

import (
	"slices"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/hashicorp/go-hclog"

	"lockstep/runner"
)

// failureMark starts what Step emits for a failure. Anything else is an output, and JSON never starts so.
const failureMark = '!'

// Open implements runner.Runner. A payload is any JSON object.
func (r *Runner) Open(s runner.Subtask) ([]byte, runner.Collector, *runner.Failure) {
	t, c := subtask{s.ID, s.Payload, s.Inputs, s.Outputs}, &collector{log: r.o.Log}
	if t.Params.Kind() != '{' {
		return nil, nil, invalid("", "a handler takes a JSON object")
	}
	var failure *runner.Failure
	if c.folder, failure = r.o.Files.assign(&t); failure != nil {
		return nil, nil, failure
	}
	work, err := json.Marshal(t, jsontext.PreserveRawStrings(true))
	if err != nil {
		c.folder.discard()
		return nil, nil, invalid("", "a handler takes valid JSON: "+err.Error())
	}
	return work, c, nil
}

func invalid(param, message string) *runner.Failure {
	return &runner.Failure{Code: CodeInvalid, Message: message, Param: param, Invalid: true}
}

func encodeFailure(f *runner.Failure) []byte {
	text, _ := json.Marshal(f, jsontext.AllowInvalidUTF8(true)) // it is plain values
	return append([]byte{failureMark}, text...)
}

// collector takes a subtask's result, which Step emits whole.
type collector struct {
	result []byte
	folder *folder // nil unless Files gave it outputs
	log    hclog.Logger
}

func (c *collector) Add(data []byte) bool {
	c.result = slices.Clone(data)
	return true
}

func (c *collector) Result() ([]byte, *runner.Failure) {
	if c.result[0] == failureMark {
		c.folder.discard()
		failure := new(runner.Failure)
		_ = decode(c.result[1:], failure) // encodeFailure wrote it
		return nil, failure
	}
	if c.folder == nil {
		return c.result, nil
	}
	failure := c.folder.keep()
	if c.folder.aside != "" {
		c.log.Warn("moved aside files that were in the way of an output, since this job has no record of writing them", "to", c.folder.aside)
	}
	if failure != nil {
		c.folder.discard()
		return nil, failure
	}
	return c.result, nil
}
