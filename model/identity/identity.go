// Package identity spells out the values that decide a job's answers, and digests them.
//
// Stored outputs and batches hold these digests, and a job resumes only if they come out the
// same. So a Record is written field by field and never derived from a struct: its names,
// their order and the form of its values are a stored format, which must not change.
package identity

import (
	"encoding/json"
	"fmt"
	"reflect"

	"github.com/zeebo/xxh3"
)

// Record is a JSON object whose fields keep their order.
type Record []Field

// Field is a named value: a number, a string, a bool, a list of those, or a Record.
type Field struct {
	name    string
	value   any
	omitted bool
}

// Always is a field that a Record has had from its start. One more of these would change every digest.
func Always(name string, value any) Field { return Field{name: name, value: value} }

// IfSet is a field that was added later. It is left out while it is zero or empty, so that
// jobs which do not use it keep their digests.
func IfSet(name string, value any) Field {
	v := reflect.ValueOf(value)
	return Field{name: name, value: value, omitted: v.IsZero() || v.Kind() == reflect.Slice && v.Len() == 0}
}

// Present reports whether the field counts in its Record's digest.
func (f Field) Present() bool { return !f.omitted }

// MarshalJSON implements json.Marshaler.
func (r Record) MarshalJSON() ([]byte, error) {
	text := []byte("{")
	for _, f := range r {
		if f.omitted {
			continue
		}
		value, err := json.Marshal(f.value)
		if err != nil {
			return nil, err
		}
		if len(text) > 1 {
			text = append(text, ',')
		}
		text = fmt.Appendf(text, "%q:%s", f.name, value)
	}
	return append(text, '}'), nil
}

// Digest is eight hex digits.
func (r Record) Digest() string { return digest(r) }

// DigestList is the digest of some values that have no names.
func DigestList(values ...any) string { return digest(values) }

func digest(v any) string {
	text, _ := json.Marshal(v) // only plain, finite values come here
	return fmt.Sprintf("%08x", uint32(xxh3.Hash(text)))
}
