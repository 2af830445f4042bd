package openai

import (
	"cmp"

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
	var url, object, date, customID gjson.Result
	wanted := map[string]*gjson.Result{"url": &url, "body": &object, "date": &date, "custom_id": &customID}
	for name, value := range gjson.ParseBytes(payload).ForEach {
		if to := wanted[name.Str]; to != nil && to.Type == gjson.Null {
			*to = value
		}
	}
	if url.Type != gjson.String || !object.IsObject() {
		return line{}, Refuse(CodeInvalid, "", "url must be a string and body an object")
	}
	if customID.Type == gjson.Number {
		customID.Str = customID.String()
	}
	body := fieldsOf(object, "")
	takeLabels(body)
	return line{Endpoint(url.Str), date.Str, customID.Str, body}, nil
}

// Endpoint returns a url as OpenAI spells it. Azure's batch files leave out the /v1, and vLLM has aliases.
func Endpoint(url string) string {
	switch full := "/v1" + url; full {
	case ChatURL, CompletionsURL, EmbeddingsURL:
		return full
	}
	return cmp.Or(aliases[url], url)
}

// takeLabels takes the parameters that change no answer. The job names the model.
func takeLabels(body *fields) {
	read[map[string]string](body, body.atMost("metadata", maxLabels), "an object of strings")
	for _, name := range []string{"model", "user", "service_tier", "prompt_cache_key", "prompt_cache_retention", "safety_identifier", "request_id"} {
		read[string](body, name, "a string")
	}
	body.flag("store")
	body.flag("include_obfuscation")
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
