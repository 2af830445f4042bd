package batchfile

import (
	"errors"
	"fmt"
	"slices"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/tidwall/gjson"

	"lockstep/source/batchfile/internal/envelope"
	"lockstep/source/internal/jsonline"
	"lockstep/text/openai"
)

// Params is what every request of a job gets, unless it sets that itself. The zero value sets nothing.
//
// Each counts in the request_hash of those that get it, except max_tokens: an answer that ended
// within two limits is the same under both. A result's stamp has the limit that it was given.
type Params struct {
	members   []param
	all       paramSet
	maxTokens int64
}

type param struct {
	name string
	text []byte // "name":value
	hash uint64
}

// paramSet is some of the Params.
type paramSet struct {
	text    []byte // their members, with commas between them
	hash    uint64 // 0 if none counts
	limited bool   // max_tokens is among them, and does not count
}

const maxTokensParam = "max_tokens"

// ParseParams reads a JSON object.
func ParseParams(object []byte) (p Params, err error) {
	compact := jsontext.Value(slices.Clone(object))
	if err := compact.Compact(jsontext.AllowDuplicateNames(false), jsontext.AllowInvalidUTF8(false)); err != nil {
		return p, fmt.Errorf("it is not valid JSON: %w", err)
	} else if compact.Kind() != '{' {
		return p, errors.New(`it is not a JSON object, such as {"max_tokens": 200}`)
	}
	parser := envelope.Parser{AnyObject: true}
	for key, value := range gjson.ParseBytes(compact).ForEach {
		m := param{name: commonName(key.Str), text: []byte(key.Raw + ":" + value.Raw)}
		req := parser.Parse(jsonline.Line{Text: slices.Concat([]byte("{"), m.text, []byte("}"))})
		if req.Fault != nil {
			return p, errors.New(req.Fault.Message)
		}
		if m.hash = req.Hash; m.name == maxTokensParam {
			p.maxTokens = value.Int()
		}
		p.members = append(p.members, m)
	}
	p.all = p.lackedBy(nil)
	return p, nil
}

// commonName gives the two spellings of a limit one name.
func commonName(name string) string {
	if name == "max_completion_tokens" {
		return maxTokensParam
	}
	return name
}

// AddTo returns a payload, which sets none of p, with all of them.
func (p Params) AddTo(payload []byte) []byte { return p.all.addTo(payload) }

// Digest covers those that count in a request_hash.
func (p Params) Digest() uint64 { return p.all.hash }

// lackedBy returns those that a valid line does not set.
func (p Params) lackedBy(line []byte) (s paramSet) {
	body := gjson.ParseBytes(line)
	if inner := body.Get("body"); inner.IsObject() {
		body = inner
	}
	var own []string
	for key := range body.ForEach {
		own = append(own, commonName(key.Str))
	}
	// A prompt may be truncated to leave room for max_tokens.
	const truncate = "truncate_prompt_tokens"
	limitCounts := slices.Contains(own, truncate) || slices.ContainsFunc(p.members, func(m param) bool { return m.name == truncate })
	for _, m := range p.members {
		if slices.Contains(own, m.name) {
			continue
		}
		if s.text != nil {
			s.text = append(s.text, ',')
		}
		s.text = append(s.text, m.text...)
		if m.name == maxTokensParam && !limitCounts {
			s.limited = true
		} else {
			s.hash += m.hash
		}
	}
	return s
}

func (s paramSet) addTo(payload []byte) []byte {
	if s.text == nil {
		return payload
	}
	body := gjson.GetBytes(payload, "body")
	end, comma := body.Index+len(body.Raw)-len("}"), []byte(nil)
	for range body.ForEach {
		comma = []byte(",")
		break
	}
	return slices.Concat(payload[:end], comma, s.text, payload[end:])
}

// limitOf is the max_tokens that e gets from the Params outside its request_hash, or 0.
func (p Params) limitOf(e *entry) int64 {
	if e.limited {
		return p.maxTokens
	}
	return 0
}

// allows reports whether a stored result is the one that e's limit would give.
func (p Params) allows(rec record, e *entry) bool {
	limit := p.limitOf(e)
	if !rec.success || rec.maxTokens == limit {
		return true
	}
	if limit == 0 || openai.FinishReason(rec.response) != openai.FinishStop {
		return false
	}
	raised := rec.maxTokens > 0 && limit > rec.maxTokens
	return raised || gjson.GetBytes(rec.response, "body.usage.completion_tokens").Int() <= limit
}
