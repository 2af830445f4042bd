package openai

import "bytes"

// The reasons for which a choice ends.
const (
	FinishStop   = "stop"
	FinishLength = "length"
)

// FinishReason gives one reason for all the choices in a response's JSON: FinishLength if any was cut
// short, and otherwise FinishStop. It is empty if there is no choice, as for an embedding.
func FinishReason(response []byte) (reason string) {
	for {
		// A text cannot hold this, since its quotes are escaped.
		_, rest, found := bytes.Cut(response, []byte(`"finish_reason":`))
		if !found {
			return reason
		}
		response = bytes.TrimLeft(rest, " ")
		if bytes.HasPrefix(response, []byte(`"`+FinishLength+`"`)) {
			return FinishLength
		}
		if bytes.HasPrefix(response, []byte(`"`+FinishStop+`"`)) {
			reason = FinishStop
		}
	}
}
