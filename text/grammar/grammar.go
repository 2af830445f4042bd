// Package grammar holds a model's output to a JSON Schema, by saying before each
// token which ones can still lead to a valid value.
//
// A schema is read into schemas, which compile to rules: choices of shapes, with
// $ref, allOf and anyOf multiplied out and everything unsatisfiable removed. A
// pushdown automaton reads output against them a byte at a time. Its states are
// built on demand, and a state's mask is a walk over a trie of the tokens.
//
// What cannot be enforced is refused, by keyword and path. Once a schema is
// accepted there is always a token to go on with, and every finished output is
// valid. All work is counted, with no clock: compiling has a budget, and a request
// whose masks outrun its Allowance fails. docs/reference/schemas.md lists the keywords and limits.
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
	vocabulary  *Vocabulary
	state       *state
	scarceNames bool // as in its program
}

// NewMatcher starts an output. A schema that was used lately is not compiled again.
// Compiling holds no lock, and stops soon after ctx ends.
func (v *Vocabulary) NewMatcher(ctx context.Context, schema string) (Matcher, error) {
	if err := ctx.Err(); err != nil {
		return Matcher{}, err
	}
	v.mu.Lock()
	c, known := v.cache.schemas[schema]
	v.mu.Unlock()
	if !known {
		c = v.compile(ctx, schema)
	}
	return Matcher{v, c.start, c.scarceNames}, c.err
}

// Check refuses the schemas that NewMatcher does, and needs no vocabulary.
func Check(ctx context.Context, schema string) error {
	if err := checkSize(schema); err != nil {
		return err
	}
	_, err := compile(ctx, schema)
	return err
}

// compile caches a refusal too, since every line of a batch may bring the same schema.
func (v *Vocabulary) compile(ctx context.Context, schema string) compiled {
	if err := checkSize(schema); err != nil {
		return compiled{err: err}
	}
	schema = strings.Clone(schema) // it may be a small part of a request
	p, err := compile(ctx, schema)
	if ctx.Err() != nil {
		return compiled{err: ctx.Err()}
	}
	id := fingerprint([]byte(schema))

	v.mu.Lock()
	defer v.mu.Unlock()
	v.cache.makeRoom()
	c := compiled{scarceNames: p.scarceNames, err: err}
	v.cache.bytes += bytesPerSchema + len(schema)
	if err == nil {
		c.start = v.cache.start(p.root, id)
		// The estimate is generous, and is capped so that no schema empties the cache by itself.
		v.cache.bytes += min(p.steps*bytesPerStep, maxCacheBytes/2)
	}
	v.cache.schemas[schema] = c
	return c
}

// What a schema is taken to hold in the cache.
const bytesPerSchema, bytesPerStep = 512, 32

// Mask returns the tokens that may come next: bit id%64 of word id/64. End tokens
// are among them once the value is complete, and there is always some token until
// then. The mask is shared and never changes; the caller must not write to it.
// It is nil if it would take too long to work out, and then the output cannot go on.
func (m *Matcher) Mask() []uint64 {
	m.vocabulary.mu.Lock()
	defer m.vocabulary.mu.Unlock()
	return m.vocabulary.mask(m.state).words
}

// Advance adds a token to the output. If the mask forbids it, Advance returns
// false and changes nothing.
func (m *Matcher) Advance(id int32) bool { return m.advance(id, nil) }

func (m *Matcher) advance(id int32, a *Allowance) bool {
	v := m.vocabulary
	v.mu.Lock()
	defer v.mu.Unlock()
	if !allows(v.mask(m.state).words, id) {
		return false
	}
	if slices.Contains(v.ends, id) {
		m.state = v.cache.stateOf([]frame{m.state.frames[0]}) // the finished reading sorts first
		return true
	}
	m.state = v.read(m.state, v.tokens.TokenBytes(id), a)
	return true
}

// read returns the state after some text, and pays for the moves. The caller holds v.mu.
func (v *Vocabulary) read(s *state, text []byte, a *Allowance) *state {
	const notWorthNoting = 200
	for _, b := range text {
		next, ticks := v.cache.follow(s, b)
		if ticks > notWorthNoting {
			a.pay(charge{s.id.Lo + 1 + uint64(b), ticks})
		} else {
			a.spend(ticks)
		}
		if s = next; a.spent() {
			return v.cache.tooWide
		}
	}
	return s
}

// Done reports whether the value is complete and only an end token can follow.
func (m *Matcher) Done() bool { return m.state.complete && len(m.state.frames) == 1 }
