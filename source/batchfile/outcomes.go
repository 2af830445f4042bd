package batchfile

import (
	"bytes"

	"github.com/tidwall/gjson"

	"lockstep/text/openai"
)

// Outcomes sorts a job's successes, kept ones included, by what a user should know of them.
type Outcomes struct {
	Stopped int // a model ended every choice itself
	Cut     int // max_tokens or the context ended a choice
	Null    int // a handler's output is null
}

// add counts a success by its response's body.
func (o *Outcomes) add(body []byte, fromHandler bool) {
	if fromHandler {
		if string(bytes.TrimSpace(body)) == "null" {
			o.Null++
		}
		return
	}
	switch openai.FinishReason(body) {
	case openai.FinishStop:
		o.Stopped++
	case openai.FinishLength:
		o.Cut++
	}
}

func (o *Outcomes) addStored(rec record, fromHandler bool) {
	if !fromHandler {
		o.add(rec.response, false)
	} else if gjson.GetBytes(rec.response, "body").Type == gjson.Null {
		o.Null++
	}
}
