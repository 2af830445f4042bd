package batchfile

import (
	"fmt"
	"slices"

	"lockstep/internal/excerpt"
	"lockstep/runner"
	"lockstep/source/batchfile/internal/envelope"
	"lockstep/text/openai"
)

const codeModelNotFound = "model_not_found"

// modelNames follows the models that an input's requests name. If they all name the same one, that is
// only a label. With several, the file asks for several models' answers, and the job can give only one's.
type modelNames struct {
	served  []string // as in Options.Models
	first   string
	several bool
}

// observe takes in a request's model, and reports whether that is another than the job's.
func (m *modelNames) observe(name []byte) (other bool) {
	if len(name) == 0 || len(m.served) == 0 {
		return false
	}
	if m.first == "" {
		m.first = string(name)
	}
	m.several = m.several || m.first != string(name)
	return !slices.ContainsFunc(m.served, func(served string) bool { return served == string(name) })
}

// settle ends a scan. If there were several names it rejects the requests for other models, and otherwise clears them.
func (m *modelNames) settle(x *index) {
	for i := range x.len {
		e := x.at(i)
		e.otherModel = e.otherModel && m.several && e.state == pending
		if e.otherModel {
			e.state, e.request = rejected, forOtherModel(e.request)
		}
	}
}

// forOtherModel changes a request_hash, so that to point an answered request at another model is an edit.
func forOtherModel(request uint64) uint64 { return envelope.Mix(request, 'M') }

func (m *modelNames) fault(name []byte) *runner.Failure {
	return openai.Refuse(codeModelNotFound, "model", "the input names several models, and %s is not this job's, %s; "+
		"split the input by model, or pass --served-model-name", excerpt.Quote(name), excerpt.Quote(m.served[0]))
}

// warnOfOtherModels tells of answers that format 1 stored for such requests. They are kept, as all its answers are.
func (f *File) warnOfOtherModels() {
	n := 0
	for i := range f.index.len {
		if e := f.index.at(i); e.otherModel && e.state == kept {
			n++
		}
	}
	if n > 0 {
		f.opts.Log.Warn(fmt.Sprintf("%d requests name another model, but an earlier Lockstep answered them with this one; those answers are kept", n))
	}
}
