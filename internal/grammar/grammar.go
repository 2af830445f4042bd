// Package grammar holds a model's output to a JSON Schema, by saying before each
// token which ones can still lead to a valid value.
//
// A schema is read into schemas, which compile to rules: choices of shapes, with
// $ref, allOf and anyOf multiplied out and everything unsatisfiable removed. A
// pushdown automaton reads output against them a byte at a time. Its states are
// built on demand, and a state's mask is a walk over a trie of the tokens.
//
// What cannot be enforced is refused, by keyword and path. Once a schema is
// accepted nothing fails: there is always a token to go on with, and every
// finished output is valid. docs/schemas.md lists the keywords and limits.
package grammar

import (
	"context"
	"slices"
	"strings"
)

// AnyObject is the schema of response_format json_object.
const AnyObject = `{"type":"object"}`

// A Matcher follows one output. A copy goes on independently. Its answers depend
// only on the vocabulary, the schema and the tokens so far, so all ranks agree.
type Matcher struct {
	vocabulary *Vocabulary
	state      *state
}

// NewMatcher starts an output. A schema that was used lately is not compiled again.
func (v *Vocabulary) NewMatcher(ctx context.Context, schema string) (Matcher, error) {
	if err := ctx.Err(); err != nil {
		return Matcher{}, err
	}
	v.mu.Lock()
	start := v.cache.starts[schema]
	v.mu.Unlock()
	if start != nil {
		return Matcher{v, start}, nil
	}
	schema = strings.Clone(schema) // it may be a small part of a request
	root, work, err := compile(schema)
	if err != nil {
		return Matcher{}, err
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	v.cache.makeRoom()
	start = v.cache.start(root)
	v.cache.starts[schema] = start
	// The estimate is generous, and is capped so that no schema empties the cache by itself.
	const bytesPerStep = 64
	v.cache.bytes += len(schema) + min(work*bytesPerStep, maxCacheBytes/2)
	return Matcher{v, start}, nil
}

// Mask returns the tokens that may come next: bit id%64 of word id/64. End tokens
// are among them once the value is complete, and there is always some token until
// then. The mask is shared and never changes; the caller must not write to it.
func (m *Matcher) Mask() []uint64 {
	m.vocabulary.mu.Lock()
	defer m.vocabulary.mu.Unlock()
	return m.vocabulary.mask(m.state)
}

// Advance adds a token to the output. If the mask forbids it, Advance returns
// false and changes nothing.
func (m *Matcher) Advance(id int32) bool {
	v := m.vocabulary
	v.mu.Lock()
	defer v.mu.Unlock()
	if mask := v.mask(m.state); id < 0 || int(id/64) >= len(mask) || mask[id/64]>>(id%64)&1 == 0 {
		return false
	}
	if slices.Contains(v.ends, id) {
		m.state = v.cache.intern([]frame{m.state.frames[0]}) // the finished reading sorts first
		return true
	}
	for _, b := range v.tokens.TokenBytes(id) {
		m.state = v.cache.follow(m.state, b)
	}
	return true
}

// Done reports whether the value is complete and only an end token can follow.
func (m *Matcher) Done() bool { return m.state.complete && len(m.state.frames) == 1 }
