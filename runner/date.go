package runner

import (
	"bytes"
	"slices"
)

// WithDate adds a member "date" to a payload that is a JSON object with other members, and outranks any that is there.
// A runner whose answers depend on the day reads it in place of a clock, so that every attempt gives the same answer.
func WithDate(payload []byte, date string) []byte {
	_, members, _ := bytes.Cut(payload, []byte("{"))
	return slices.Concat([]byte(`{"date":"`+date+`",`), members)
}
