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
	v.plain, v.other, v.quoted = newTrie(plain, true), newTrie(other, false), newQuoted(other)
	return v, nil
}

func plainLength(text []byte) (int, bool) {
	n := utf8.RuneCount(text)
	return n, n <= maxPlain && utf8.Valid(text) && !slices.ContainsFunc(text, func(b byte) bool { return b < ' ' || b == '"' || b == '\\' })
}

func allow(mask []uint64, id int32) { mask[uint32(id)/64] |= 1 << (uint32(id) % 64) }

// mask returns the tokens that s can read. The caller holds v.mu.
func (v *Vocabulary) mask(s *state) []uint64 {
	if s.mask != nil {
		return s.mask
	}
	v.cache.makeRoom()
	if frames := farFromLimits(s, len(v.path)); frames != nil {
		v.cache.keepMask(s, v.mask(v.cache.intern(frames)))
		return s.mask
	}
	if parts := apart(s); parts != nil {
		union := make([]uint64, len(v.scratch))
		for _, frames := range parts {
			for i, word := range v.mask(v.cache.intern(frames)) {
				union[i] |= word
			}
		}
		v.cache.keepMask(s, union)
		return s.mask
	}
	v.startMask(s)
	v.walk(&v.other, s)
	if s.complete {
		for _, id := range v.ends {
			allow(v.scratch, id)
		}
	}
	v.cache.keepMask(s, v.scratch)
	return s.mask
}

// startMask sets v.scratch to the plain tokens that s can read. None leaves a string, so within
// a pattern they are the same wherever that stands, in whichever schema.
func (v *Vocabulary) startMask(s *state) {
	if room, known := plainRoom(s); known {
		copy(v.scratch, v.plainUpTo[room])
		return
	}
	var place inPattern
	if len(s.frames) == 1 && s.frames[0].shape.pattern != nil {
		place = inPattern{*s.frames[0].shape.pattern, s.frames[0].position}
		place.shape = nil
	}
	if known := v.cache.plain[place]; known != nil {
		copy(v.scratch, known)
		return
	}
	clear(v.scratch)
	if v.walk(&v.plain, s); place != (inPattern{}) {
		v.cache.plain[place] = v.cache.share(v.scratch)
	}
}

// farFromLimits returns frames with the mask of s, or nil if it finds none simpler.
// While no token of reach bytes can bring a string near its greatest length, one
// length is as good as another, and a long string need not pay for a mask at each.
func farFromLimits(s *state, reach int) (frames []frame) {
	for i, f := range s.frames {
		if f.shape.kind != stringShape || f.count <= f.shape.size.min {
			continue
		}
		if toEnd := len(f.shape.chars.states); int(f.shape.size.max-f.count) > reach+toEnd {
			if frames == nil {
				frames = slices.Clone(s.frames)
			}
			frames[i].count = f.shape.size.min
		}
	}
	return frames
}

// apart divides the frames of s, if several are within patterns, so that each of those is alone. Read together,
// they would make a state for every combination of their own that some token reaches, which may be one for each token.
func apart(s *state) (parts [][]frame) {
	var rest []frame
	for _, f := range s.frames {
		if f.shape.pattern != nil {
			parts = append(parts, []frame{f})
		} else {
			rest = append(rest, f)
		}
	}
	if len(parts) < 2 {
		return nil
	}
	if rest != nil {
		parts = append(parts, rest)
	}
	return parts
}

// plainRoom returns n if s reads exactly the plain tokens of up to n characters.
func plainRoom(s *state) (n int32, known bool) {
	known = true
	for _, f := range s.frames {
		if f.phase == inString && f.shape.open {
			n = max(n, min(maxPlain, f.shape.size.max-f.count))
		} else {
			known = false
		}
	}
	return n, known || n == maxPlain
}

// walk allows, in v.scratch, the tokens of t that s can read.
func (v *Vocabulary) walk(t *trie, s *state) {
	path, dead := v.path, v.cache.dead
	path[0] = s
	for i := 0; i < len(t.nodes); {
		node := &t.nodes[i]
		var next *state
		if known := path[node.depth].next; known != nil {
			next = known[node.label]
		}
		if next == nil {
			next = v.cache.follow(path[node.depth], node.label)
		}
		if next == dead {
			i = int(node.end)
			continue
		}
		if node.branch >= 0 {
			if next.run == nil {
				next.run = new(runOf(next))
			}
			if b := &t.branches[node.branch]; next.run.holds(&b.run) {
				for _, id := range t.ids[b.first:b.end] {
					allow(v.scratch, id)
				}
				i = int(node.end)
				continue
			}
		}
		if node.id >= 0 {
			allow(v.scratch, node.id)
		}
		path[node.depth+1] = next
		i++
	}
}
