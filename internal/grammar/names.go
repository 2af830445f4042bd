package grammar

import (
	"bytes"
	"regexp"
	"slices"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
)

// An Output is a Matcher that also keeps an object from repeating a name, however it is spelled, since a reader
// would drop a value. The automaton cannot, as it forgets what it has read. An Output must not be copied once used.
type Output struct {
	Matcher
	names names
}

// quoted sorts the tokens that hold a quote by how they could end a name.
type quoted struct {
	all      []int32
	byHead   map[string][]int32 // by what precedes the first quote
	escaping []int32            // with a backslash in that
	opening  []int32            // that hold a whole name if they start where one may
	further  []int32            // that may hold one after a brace or a comma
}

func newQuoted(tokens []token) quoted {
	q := quoted{byHead: map[string][]int32{}}
	opening, further := regexp.MustCompile(`^\s*".*"`), regexp.MustCompile(`[{,]\s*".*"`)
	for _, t := range tokens {
		head, _, found := bytes.Cut(t.text, []byte(`"`))
		if !found {
			continue
		}
		if q.all = append(q.all, t.id); slices.Contains(head, '\\') {
			q.escaping = append(q.escaping, t.id)
		} else {
			q.byHead[string(head)] = append(q.byHead[string(head)], t.id)
		}
		if opening.Match(t.text) {
			q.opening = append(q.opening, t.id)
		}
		if further.Match(t.text) {
			q.further = append(q.further, t.id)
		}
	}
	return q
}

// Mask is Matcher.Mask without the tokens that would end a name as one that its object has. Only
// unlisted names can repeat, and those can go on with any character, so some token is always left.
func (o *Output) Mask() []uint64 {
	mask, shared := o.Matcher.Mask(), true
	try := func(ids []int32) {
		for _, id := range ids {
			bit := uint64(1) << (id % 64)
			if after := o.names; mask[id/64]&bit == 0 || after.read(o.vocabulary.tokens.TokenBytes(id)) {
				continue
			}
			if shared {
				mask, shared = slices.Clone(mask), false
			}
			mask[id/64] &^= bit
		}
	}
	q, n := &o.vocabulary.quoted, &o.names
	try(q.further)
	switch {
	case n.wanted && n.open.last != nil:
		try(q.opening)
	case !n.inName || n.open.last == nil:
	case slices.Contains(n.spelled, '\\'):
		try(q.all)
	default:
		begun, alike := string(n.spelled), false
		for earlier := n.open.last; earlier != nil; earlier = earlier.before {
			if rest, ok := strings.CutPrefix(earlier.text, begun); ok {
				try(q.byHead[rest])
				alike = true
			}
		}
		if alike {
			try(q.escaping)
		}
	}
	return mask
}

// Advance is Matcher.Advance, for a token that Mask allowed.
func (o *Output) Advance(id int32) bool {
	if !o.Matcher.Advance(id) {
		return false
	}
	if !o.Done() {
		o.names.read(o.vocabulary.tokens.TokenBytes(id))
	}
	return true
}

// names follows valid JSON for the names in its open objects. Reading into a copy leaves the original as it was.
type names struct {
	open    container // the innermost
	spelled []byte    // of the name in hand

	wanted, inName, inString, escaped bool
}

type container struct {
	outer    *container
	isObject bool
	last     *name
}

type name struct {
	text   string // without escapes
	before *name
}

// read reports whether no name has been repeated.
func (n *names) read(text []byte) (unique bool) {
	for _, b := range text {
		if n.inString {
			if n.inString, n.escaped = n.escaped || b != '"', !n.escaped && b == '\\'; n.inName && n.inString {
				n.spelled = append(n.spelled, b)
			} else if n.inName && !n.endName() {
				return false
			}
			continue
		}
		switch b {
		case '"':
			n.inString, n.inName, n.wanted = true, n.wanted, false
		case '{', '[':
			n.open, n.wanted = container{outer: new(n.open), isObject: b == '{'}, b == '{'
		case ',':
			n.wanted = n.open.isObject
		case '}', ']':
			n.open, n.wanted = *n.open.outer, false
		}
	}
	return true
}

func (n *names) endName() (unique bool) {
	text := n.spelled
	if slices.Contains(text, '\\') {
		text, _ = jsontext.AppendUnquote(nil, `"`+string(text)+`"`) // the automaton has checked it
	}
	n.inName, n.spelled = false, nil
	for earlier := n.open.last; earlier != nil; earlier = earlier.before {
		if earlier.text == string(text) {
			return false
		}
	}
	n.open.last = &name{string(text), n.open.last}
	return true
}
