package openai

import (
	"github.com/go-json-experiment/json/jsontext"
	"github.com/tidwall/gjson"

	"lockstep/runner"
)

// line is an object with a url and a body, such as a line of a batch file.
type line struct {
	url, date, customID string
	body                *fields
}

func readLine(payload []byte) (line, *runner.Failure) {
	if !jsontext.Value(payload).IsValid(jsontext.AllowDuplicateNames(true)) { // runner.WithDate may repeat one
		return line{}, Refuse(CodeInvalid, "", "the request must be JSON in valid UTF-8")
	}
	var outer fields
	if object := gjson.ParseBytes(payload); object.IsObject() {
		outer.left = fieldsOf(object)
	}
	url, object := outer.take("url"), outer.take("body")
	if url.Type != gjson.String || !object.IsObject() {
		return line{}, Refuse(CodeInvalid, "", "url must be a string and body an object")
	}
	body := &fields{left: fieldsOf(object)}
	// The job names the model. These only label a request.
	read[map[string]string](body, "metadata", "an object of strings")
	read[string](body, "model", "a string")
	read[string](body, "user", "a string")
	return line{url.Str, outer.take("date").Str, outer.take("custom_id").Str, body}, nil
}

// PromptJSON returns the part of a line that spells its messages or prompt, or nil. It checks nothing.
func PromptJSON(payload []byte) []byte {
	for _, path := range []string{"body.messages", "body.prompt"} {
		if found := gjson.GetBytes(payload, path); found.Exists() {
			return payload[found.Index:][:len(found.Raw)]
		}
	}
	return nil
}
