package antgrid

import (
	"encoding/json"
	"strings"

	"lockstep/runner"
	"lockstep/text/openai"
)

// request is one that the scheduler has sent, and how far its answer has come.
type request struct {
	conn            *connection // that it came on
	tid, servername json.RawMessage
	params          json.RawMessage // a handler's payload
	input           json.RawMessage // of a chat
	history         []json.RawMessage
	streams         bool
	unbounded       bool // max_length does not apply
	superseded      bool // its tid has come again on a later connection

	text    []byte // so far
	ended   bool
	output  json.RawMessage
	failure *runner.Failure
	posted  bool // it is in the link's unsent
}

// ordered is true in the older form, where only its place says which request an answer is for.
func (r *request) ordered() bool { return r.tid == nil }

// size is about the memory that it takes.
func (r *request) size() int { return 3*len(r.params) + 32*len(r.history) }

func invalid(message string) *runner.Failure {
	return openai.Refuse(openai.CodeInvalid, "", "%s", message)
}

func readRequest(c *connection, m *message) *request {
	r := &request{conn: c, tid: m.Tid, servername: m.Servername, params: m.Payload}
	if r.ordered() {
		var text string
		var rows []json.RawMessage
		var first []json.RawMessage
		if json.Unmarshal(m.Payload, &text) != nil || json.Unmarshal([]byte(text), &rows) != nil ||
			len(rows) == 0 || json.Unmarshal(rows[0], &first) != nil || len(first) < 2 {
			r.failure = invalid("a request with no tid needs a payload that is JSON in a string, with the input at [0][1]")
			return r
		}
		r.input = first[1]
		r.params, _ = json.Marshal(object{"input": r.input}) // it was just read
		return r
	}
	var fields map[string]json.RawMessage
	if json.Unmarshal(m.Payload, &fields) != nil || fields == nil {
		r.failure = invalid("the payload must be an object")
		return r
	}
	// AntGrid's own worker streams every chat but llama2's, and so that is what its clients wait for.
	r.input, r.streams = fields["input"], fields["input"] != nil && fields["history"] != nil && c.name != "llama2"
	if fields["history"] != nil && json.Unmarshal(fields["history"], &r.history) != nil {
		r.failure = invalid("history must be a list")
	}
	return r
}

// chat returns the request as a language model takes it. The model refuses the fields that it does not know.
func (r *request) chat() ([]byte, *runner.Failure) {
	var messages []any
	for _, turn := range r.history {
		var pair []string
		if json.Unmarshal(turn, &pair) != nil || len(pair) != 2 {
			return nil, invalid("history must be a list of pairs: a question, and its answer")
		}
		messages = append(messages, object{"role": "user", "content": pair[0]}, object{"role": "assistant", "content": pair[1]})
	}
	var fields map[string]json.RawMessage
	_ = json.Unmarshal(r.params, &fields) // readRequest has checked it
	body := object{"stream": r.streams}
	for name, value := range fields {
		switch name {
		case "input", "history":
		case "max_length":
			if !r.unbounded {
				body["max_tokens"] = value
			}
		case "stream", "n", "messages":
			return nil, invalid(name + " is not supported")
		default:
			body[name] = value
		}
	}
	switch {
	case strings.HasPrefix(string(r.input), `"`):
		body["messages"] = append(messages, object{"role": "user", "content": r.input})
	case strings.HasPrefix(string(r.input), "["):
		body["messages"] = r.input
	default:
		return nil, invalid("a language model needs an input, which is a text or a list of messages")
	}
	payload, _ := json.Marshal(object{"url": openai.ChatURL, "body": body}) // it was just read
	return payload, nil
}

// lift says whether a failed chat should run again without max_length. Clients give the whole
// context as that, which leaves no room for the prompt; the context then bounds the answer.
func (r *request) lift(f *runner.Failure) bool {
	if r.unbounded || f == nil || f.Code != openai.CodeTooLong || f.Param != "max_tokens" {
		return false
	}
	r.unbounded = true
	return true
}

// choiceText reads a chat's response, or a chunk of its stream.
func choiceText(response []byte) string {
	var body struct {
		Choices [1]struct{ Delta, Message struct{ Content string } }
	}
	_ = json.Unmarshal(response, &body) // a handler's progress has no text
	return body.Choices[0].Delta.Content + body.Choices[0].Message.Content
}

func quote(text string) json.RawMessage {
	quoted, _ := json.Marshal(text) // any string can be written
	return quoted
}

// responses are the messages that tell how far the request has come.
func (r *request) responses() []object {
	answer := r.output
	if !r.ended {
		answer = quote(string(r.text))
	} else if r.failure != nil {
		answer = quote("")
	}
	var fields map[string]json.RawMessage
	var payloads []object
	switch {
	case r.ordered():
		return []object{r.explain(object{"type": typeResponse, "payload": answer})}
	case json.Unmarshal(answer, &fields) == nil && fields != nil:
		payloads = []object{{}}
		for name, value := range fields {
			payloads[0][name] = value
		}
	case r.input == nil:
		payloads = []object{{"payload": answer}}
	case !r.streams:
		payloads = []object{{"response": answer}}
	default:
		history := append([]json.RawMessage{}, r.history...)
		if r.input[0] == '"' && r.failure == nil {
			turn, _ := json.Marshal([]json.RawMessage{r.input, answer}) // both are JSON
			history = append(history, turn)
		}
		if r.failure == nil {
			payloads = append(payloads, object{"response": answer, "history": history})
		}
		if r.ended {
			payloads = append(payloads, object{"response": "[STOP]", "history": history})
		}
	}
	for i, payload := range payloads {
		payload["servername"] = r.servername
		payloads[i] = object{"type": typeResponse, "tid": r.tid, "payload": r.explain(payload)}
	}
	return payloads
}

// cause is the failure without its traceback.
func (r *request) cause() string {
	line, _, _ := strings.Cut(r.failure.Message, "\n")
	return line
}

// explain adds the failure, for which the protocol has no field.
func (r *request) explain(response object) object {
	if r.failure != nil {
		response["error"] = r.cause()
	}
	return response
}
