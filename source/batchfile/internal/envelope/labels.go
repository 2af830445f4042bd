package envelope

import (
	"bytes"

	"lockstep/text/openai"
)

// scope says which part of a model's request an object is. All of a handler's line is elsewhere.
type scope uint8

const (
	elsewhere scope = iota
	inLine          // which may be a bare body
	inBody
	inMessage
	inStreamOptions
)

// of returns the scope of a member's value, or of its elements.
func (s scope) of(name []byte) scope {
	if s != inLine && s != inBody {
		return elsewhere
	}
	switch {
	case s == inLine && string(name) == "body":
		return inBody
	case string(name) == "messages":
		return inMessage
	case string(name) == "stream_options":
		return inStreamOptions
	}
	return elsewhere
}

// Labels is a set of the keys that change no answer, and that the request_hash therefore leaves out.
// Stored outputs depend on the list: only a key that no stored success can hold may join it
// without a new version of the output format.
type Labels uint16

// LabelModel is the only label that the caller must know, since a line may be for another model.
const (
	LabelModel Labels = 1 << iota
	labelUser
	labelMetadata
	labelStore
	labelServiceTier
	labelCacheKey
	labelCacheRetention
	labelSafetyIdentifier
	labelRequestID
	labelParallelToolCalls // of no effect while a request can have no tools
	labelObfuscation
	labelParsed
	labelStreamOptions // that hold nothing but labels
)

var bodyLabels = map[string]Labels{
	"model":                  LabelModel,
	"user":                   labelUser,
	"metadata":               labelMetadata,
	"store":                  labelStore,
	"service_tier":           labelServiceTier,
	"prompt_cache_key":       labelCacheKey,
	"prompt_cache_retention": labelCacheRetention,
	"safety_identifier":      labelSafetyIdentifier,
	"request_id":             labelRequestID,
	"parallel_tool_calls":    labelParallelToolCalls,
	"include_obfuscation":    labelObfuscation,
}

// label returns the label that a member is, or 0. value is the hash of its value.
func (s scope) label(name []byte, value uint64) Labels {
	switch {
	case s.of(name) == inStreamOptions && value == emptyObjectHash:
		return labelStreamOptions
	case s == inLine, s == inBody:
		return bodyLabels[string(name)]
	case s == inMessage && string(name) == "parsed":
		return labelParsed
	case s == inStreamOptions && string(name) == "include_obfuscation":
		return labelObfuscation
	}
	return 0
}

// fromAzure returns OpenAI's form of a url in Azure's, which lacks the version. For any other it returns "".
func fromAzure(url []byte) string {
	if bytes.HasPrefix(url, []byte("/v1/")) {
		return ""
	}
	if full := openai.Endpoint(string(url)); full != string(url) {
		return full
	}
	return ""
}
