package envelope

import (
	"bytes"
	"strconv"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/zeebo/xxh3"

	"lockstep/internal/excerpt"
	"lockstep/runner"
	"lockstep/source/internal/jsonline"
	"lockstep/text/openai"
)

// bareURL gives the url of a line that is only a request's body, by the key that marks it.
func bareURL(key []byte) string {
	switch string(key) {
	case "prompt":
		return openai.CompletionsURL
	case "messages":
		return openai.ChatURL
	case "input":
		return openai.EmbeddingsURL
	case "text_1":
		return openai.ScoreURL
	}
	return ""
}

// outline is what the members of a line's outer object say about it.
type outline struct {
	id, url, body jsontext.Kind // 0 if absent
	fullURL       string        // if url is Azure's
	badMethod     *runner.Failure
	unknown       bool   // it has a key outside the batch format; Parser.key is the first
	bareURL       string // that one of its keys implies
	ambiguous     bool   // and another key implies another
}

// envelope hashes the line and checks its outer object, in one pass. It returns an
// error only if the line is not strict JSON.
func (p *Parser) envelope(l jsonline.Line) (req Request, err error) {
	p.Reset(l.Text)
	p.place, p.scope, p.met, p.model = outsideFormat, inLine, 0, p.model[:0]
	if p.AnyObject {
		p.scope = elsewhere
	}
	isObject := p.Tokens.PeekKind() == '{'
	var o outline
	if req.Hash, err = p.value(func(name []byte, kind jsontext.Kind, str []byte) { p.note(&o, name, kind, str) }); err != nil {
		return req, err
	}
	req.Labels, req.Model = p.met, p.model
	named := o.id == '0' || o.id == '"' && len(p.id) > 0
	switch bare := o.bareURL != "" && o.url == 0 && o.body == 0; {
	case !isObject:
		req.Fault = openai.Refuse(openai.CodeInvalid, "", "the line is not a JSON object")
	case !bare && !p.AnyObject:
		req.Fault = o.batchFault(named, p.key)
		req.fullURL, req.numericID = o.fullURL, o.id == '0'
	case o.id == 0 || o.id == 'n':
		p.id, named = strconv.AppendInt(p.id[:0], l.Number, 10), true
		req.Hash = Mix(req.Hash, xxh3.Hash(p.id)) // equal lines are still different requests
	case !named:
		req.Fault = openai.Refuse(openai.CodeInvalid, "custom_id", "custom_id must be a number, or a string that is not empty")
	}
	if named {
		req.ID = p.id
	}
	if req.Fault == nil && !p.AnyObject {
		req.bareURL = o.bareURL
		if o.ambiguous {
			req.Fault = openai.Refuse(openai.CodeInvalid, "", "the line has more than one of prompt, messages and input; keep one")
		}
	}
	return req, p.End()
}

func (p *Parser) note(o *outline, name []byte, kind jsontext.Kind, str []byte) {
	switch string(name) {
	case "custom_id":
		o.id = kind
		if kind == '"' || kind == '0' {
			p.id = append(p.id[:0], str...)
		}
	case "url":
		o.url = kind
		if kind == '"' {
			o.fullURL = fromAzure(str)
		}
	case "body":
		o.body = kind
	case "method":
		if kind == '"' && string(str) != "POST" {
			o.badMethod = openai.Refuse(openai.CodeInvalid, "method", `method must be "POST", not %s`, excerpt.Quote(str))
		} else if kind != '"' && kind != 'n' {
			o.badMethod = openai.Refuse(openai.CodeInvalid, "method", `method must be "POST"`)
		}
	default:
		if !o.unknown {
			o.unknown, p.key = true, append(p.key[:0], name...)
		}
		if url := bareURL(name); url != "" && kind != 'n' {
			o.bareURL, o.ambiguous = url, o.bareURL != ""
		}
	}
}

// batchFault says what keeps an object that is not a bare body from being a batch line.
func (o *outline) batchFault(named bool, unknownKey []byte) *runner.Failure {
	switch {
	case o.url == 0 && o.body == 0:
		return openai.Refuse(openai.CodeInvalid, "", "the line has neither url and body, nor one of prompt, messages and input")
	case o.unknown:
		return openai.Refuse(openai.CodeInvalid, string(unknownKey),
			"unknown key %s; a request has custom_id, method, url and body, and its parameters go in body", excerpt.Quote(unknownKey))
	case o.id == 0:
		return openai.Refuse(openai.CodeInvalid, "custom_id", "custom_id is missing")
	case !named:
		return openai.Refuse(openai.CodeInvalid, "custom_id", "custom_id must be a number, or a string that is not empty")
	case o.badMethod != nil:
		return o.badMethod
	case o.url != '"':
		return openai.Refuse(openai.CodeInvalid, "url", `url must be a string, such as "/v1/chat/completions"`)
	case o.body != '{':
		return openai.Refuse(openai.CodeInvalid, "body", "body must be a JSON object")
	}
	return nil
}

// Subtask copies a line that Parse has accepted. A bare body gets an envelope, and loses its custom_id.
func (p *Parser) Subtask(l jsonline.Line, req Request) runner.Subtask {
	var payload []byte
	switch {
	case req.bareURL != "":
		payload = make([]byte, 0, len(l.Text)+len(req.bareURL)+len(`{"url":"","body":}`))
		payload = append(append(append(payload, `{"url":"`...), req.bareURL...), `","body":`...)
		payload = append(p.respell(payload, l, req), '}')
	case req.fullURL != "" || req.numericID:
		payload = p.respell(make([]byte, 0, len(l.Text)+len(`/v1""`)), l, req)
	default:
		payload = bytes.Clone(l.Text)
	}
	return runner.Subtask{ID: string(req.ID), Payload: payload}
}

// respell appends a line's object, with its custom_id and url as a runner expects them.
func (p *Parser) respell(payload []byte, l jsonline.Line, req Request) []byte {
	separator := byte('{')
	p.Reset(l.Text)
	_ = p.Members(func(name []byte) error { // the line is valid
		value, err := p.Raw()
		switch {
		case string(name) == "custom_id" && req.bareURL != "":
			return err
		case string(name) == "custom_id":
			value, _ = jsontext.AppendQuote(nil, req.ID)
		case string(name) == "url" && req.fullURL != "":
			value, _ = jsontext.AppendQuote(nil, req.fullURL)
		}
		payload, _ = jsontext.AppendQuote(append(payload, separator), name)
		payload, separator = append(append(payload, ':'), value...), ','
		return err
	})
	return append(payload, '}')
}
