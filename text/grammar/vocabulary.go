package grammar

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"unicode/utf8"
)

// Tokens is what a Vocabulary needs of a tokenizer.
type Tokens interface {
	// TokenBytes returns what id stands for in the middle of a text, or nil.
	TokenBytes(id int32) []byte
	Special(id int32) bool
}

// maxPlain is the most characters in a plain token: one that is whole characters,
// none of which a JSON string escapes. Nearly all tokens are plain, and free text
// allows all that fit, so its masks cost a walk over the other few.
const maxPlain = 32

// A Vocabulary holds a model's tokens and the masks found for them so far. It is
// safe for concurrent use.
type Vocabulary struct {
	tokens       Tokens
	ends         []int32
	plain, other trie
	plainUpTo    [maxPlain + 1][]uint64 // the mask of plain tokens, by most characters
	quoted       quoted

	mu      sync.Mutex
	cache   cache
	path    []*state // scratch: the state at each depth of a trie
	touched []*state // scratch: those that the walk in progress has marked
	scratch []uint64
}

// NewVocabulary prepares the ids below size, of which ends finish an output. It
// sorts them, so a program should wait to call it until a schema arrives.
func NewVocabulary(tokens Tokens, size int, ends []int32) (*Vocabulary, error) {
	if slices.ContainsFunc(ends, func(id int32) bool { return id < 0 || int(id) >= size }) {
		return nil, errors.New("an end-of-text id is outside the model's vocabulary; correct eos_token_id")
	}
	var usable []token
	var alone [256]bool
	longest := 0
	for id := range int32(size) {
		if text := tokens.TokenBytes(id); len(text) > 0 && !tokens.Special(id) && !slices.Contains(ends, id) {
			usable, longest = append(usable, token{text, id}), max(longest, len(text))
			alone[text[0]] = alone[text[0]] || len(text) == 1
		}
	}
	// Any character can be escaped, so with these tokens no output is a dead end.
	if i := slices.Index(alone[' ':'~'+1], false); i >= 0 {
		return nil, fmt.Errorf("the tokenizer has no token for %q, so its output cannot be held to JSON", rune(' '+i))
	}
	if slices.Contains(alone[0x80:0xc0], false) { // a character that is begun might not be finished
		usable = slices.DeleteFunc(usable, func(t token) bool { return !utf8.Valid(t.text) })
	}
	words := (size + 63) / 64
	v := &Vocabulary{
		tokens: tokens, ends: slices.Clone(ends), cache: newCache(),
		path: make([]*state, longest+1), scratch: make([]uint64, words),
	}
	for n := range v.plainUpTo {
		v.plainUpTo[n] = make([]uint64, words)
	}
	var plain, other []token
	for _, t := range usable {
		if n, ok := plainLength(t.text); ok {
			plain = append(plain, t)
			allow(v.plainUpTo[n], t.id)
		} else {
			other = append(other, t)
		}
	}
	for n := 1; n <= maxPlain; n++ {
		for i, shorter := range v.plainUpTo[n-1] {
			v.plainUpTo[n][i] |= shorter
		}
	}
	v.plain, v.other, v.quoted = newTrie(plain, true), newTrie(other, false), newQuoted(usable)
	return v, nil
}

func plainLength(text []byte) (int, bool) {
	n := utf8.RuneCount(text)
	return n, n <= maxPlain && utf8.Valid(text) && !slices.ContainsFunc(text, func(b byte) bool { return b < ' ' || b == '"' || b == '\\' })
}

func allows(mask []uint64, id int32) bool {
	return id >= 0 && int(id/64) < len(mask) && mask[id/64]>>(id%64)&1 != 0
}

func allow(mask []uint64, id int32) { mask[uint32(id)/64] |= 1 << (uint32(id) % 64) }
