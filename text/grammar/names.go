package grammar

import (
	"bytes"
	"regexp"
	"slices"

	"github.com/go-json-experiment/json/jsontext"
)

// quoted sorts the tokens that hold a quote by how they could end a name.
type quoted struct {
	all      []int32
	byHead   map[string][]int32 // by what precedes the first quote
	escaping []int32            // with a backslash in that
	opening  []int32            // that hold a whole name if they start where one may
	further  []int32            // that may hold one after a brace or a comma

	// These may start a name after a comma: from outside a string, and from within one.
	commas, quotedCommas []int32
}

func newQuoted(tokens []token) quoted {
	q := quoted{byHead: map[string][]int32{}}
	opening, further := regexp.MustCompile(`^\s*".*"`), regexp.MustCompile(`[{,]\s*".*"`)
	for _, t := range tokens {
		head, _, found := bytes.Cut(t.text, []byte(`"`))
		if slices.Contains(t.text, ',') {
			q.commas = append(q.commas, t.id)
		}
		if found && slices.Contains(t.text[len(head):], ',') {
			q.quotedCommas = append(q.quotedCommas, t.id)
		}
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

// names follows valid JSON for the names in its open objects. Reading into a copy leaves the original as it was.
type names struct {
	open    container // the innermost
	spelled []byte    // of the name in hand

	wanted, inName, inString, escaped bool

	compared int // bytes and names looked at so far, as a measure of work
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

// endings returns what is left of each name of the open object that starts as the one in hand does.
func (n *names) endings() (rests []string) {
	for earlier := n.open.last; earlier != nil; earlier = earlier.before {
		n.compared++
		if len(earlier.text) >= len(n.spelled) && earlier.text[:len(n.spelled)] == string(n.spelled) {
			rests = append(rests, earlier.text[len(n.spelled):])
		}
	}
	return rests
}

func (n *names) endName() (unique bool) {
	text := n.spelled
	if slices.Contains(text, '\\') {
		text, _ = jsontext.AppendUnquote(nil, `"`+string(text)+`"`) // the automaton has checked it
	}
	n.inName, n.spelled = false, nil
	n.compared += len(text)
	for earlier := n.open.last; earlier != nil; earlier = earlier.before {
		n.compared++
		if earlier.text == string(text) {
			return false
		}
	}
	n.open.last = &name{string(text), n.open.last}
	return true
}
