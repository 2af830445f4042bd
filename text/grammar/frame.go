package grammar

import (
	"unicode"
	"unicode/utf8"
)

// A frame is one reading of the output so far: a position in a value of some
// shape, and where to go on when that value ends.
type frame struct {
	position
	parent *state
}

type position struct {
	shape *shape
	phase phase
	gap   uint8  // see widenGap
	left  uint8  // in a character: how far it has come, as its phase defines
	at    int32  // the state of shape.chars, or the index of an entry
	count int32  // characters or entries so far
	code  uint32 // the bits of a character so far
	used  string // in an array whose items must differ: a bit for each of shape.values that it has
}

type phase uint8

const (
	finished    phase = iota // the whole output is a value
	beforeValue              // of the entry
	inBare
	afterOpen
	afterComma
	beforeColon
	afterEntry
	inString
	inUTF8
	inKnownUTF8
	inEscape
)

// maxIndent bounds white space, with which a small model would fill its output.
const maxIndent = 24

// widenGap reads white space between tokens: one space, or a newline and its
// indentation. A gap counts the bytes read, or is full after a lone space.
func widenGap(gap uint8, b byte) (uint8, bool) {
	const full = 1 + maxIndent
	switch {
	case gap == 0 && b == ' ':
		return full, true
	case gap == 0:
		return 1, b == '\n'
	}
	return gap + 1, gap < full && (b == ' ' || b == '\t')
}

var (
	structural = lettersIn(" \t\n\"[]{},:-0123456789tfn") // all that can be read between values
	delimiters = lettersIn(`"\`)
	nonASCII   = letters{2: 1<<64 - 1, 3: 1<<64 - 1}
	allLetters = nonASCII.or(asciiRange(0, unicode.MaxASCII))
)

// mayRead returns every byte that can come next, and perhaps others.
func (p *position) mayRead() (l letters) {
	switch p.phase {
	case finished:
		return l
	case inString:
		l = delimiters
	case inBare:
	case inUTF8, inKnownUTF8, inEscape:
		return allLetters
	default:
		return structural
	}
	const fewEdges = 4
	edges := p.shape.chars.states[p.at].edges
	if len(edges) > fewEdges {
		return allLetters
	}
	for _, e := range edges {
		l = l.or(asciiRange(e.lo, e.hi))
		if e.hi >= utf8.RuneSelf {
			l = l.or(nonASCII)
		}
	}
	return l
}

// step appends the frames that f becomes on reading b. Each can be completed.
func (c *cache) step(out []frame, f frame, b byte) []frame {
	switch f.phase {
	case finished:
		return out
	case inBare:
		return stepBare(out, f, b)
	case inString, inUTF8, inKnownUTF8, inEscape:
		return c.stepString(out, f, b)
	case beforeColon:
		if f.phase = beforeValue; b == ':' {
			out = append(out, f)
		}
		return out
	}
	s := f.shape
	closable := f.phase == afterOpen || f.phase == afterEntry
	closable = closable && f.count >= s.size.min && f.at >= s.needed
	if gap, ok := widenGap(f.gap, b); ok {
		if f.gap = gap; f.phase != afterEntry || closable { // there it comes only before the bracket
			out = append(out, f)
		}
		return out
	}
	if closable && (b == ']' && s.kind == arrayShape || b == '}' && s.kind == objectShape) {
		return append(out, f.parent.frames...)
	}
	if f.count >= s.size.max || s.entry(f.at).value == nil {
		return out
	}
	switch spaced := f.gap > 0; {
	case f.phase == afterEntry:
		if f.phase = afterComma; b == ',' && !spaced {
			out = append(out, f)
		}
		return out
	case f.phase == beforeValue || s.kind == arrayShape:
		return c.startValue(out, f, b)
	case b == '"':
		return c.startKey(out, f)
	}
	return out
}

// startKey begins each key that may come next. Optional ones can be passed over,
// as long as the object can still reach its least size and stay within its greatest.
func (c *cache) startKey(out []frame, f frame) []frame {
	s := f.shape
	hasUnlisted := int(s.listed) < len(s.entries)
	for f.phase, f.gap = beforeColon, 0; int(f.at) < len(s.entries); f.at++ {
		e := &s.entries[f.at]
		c.ticks++
		if f.count+e.requiredLater < s.size.max && (hasUnlisted || f.count+s.listed-f.at >= s.size.min) {
			out = append(out, frame{position{shape: e.key, phase: inString}, c.intern([]frame{f})})
		}
		if e.required {
			break
		}
	}
	return out
}

// startValue begins each shape of f's entry that can start with b.
func (c *cache) startValue(out []frame, f frame, b byte) []frame {
	s := f.shape
	after := f
	after.position = position{shape: s, phase: afterEntry, at: min(f.at+1, s.listed), count: s.size.after(f.count)}
	if s.kind == wholeOutput {
		after.phase = finished
	}
	values := s.entry(f.at).value.shapes
	if s.values != nil {
		values = s.values
	}
	c.ticks += len(values)
	var parent *state
	for i, value := range values {
		first, ok := value.firstPhase(b)
		if !ok || hasBit(f.used, i) {
			continue
		}
		if s.values != nil {
			after.used, parent = withBit(f.used, i), nil
		}
		if parent == nil {
			parent = c.intern([]frame{after})
		}
		if start := (frame{position{shape: value, phase: first}, parent}); first == inBare {
			out = stepBare(out, start, b)
		} else {
			out = append(out, start)
		}
	}
	return out
}

// firstPhase reports whether a value of the shape can start with b, and in which phase.
func (s *shape) firstPhase(b byte) (phase, bool) {
	switch s.kind {
	case stringShape:
		return inString, b == '"'
	case arrayShape:
		return afterOpen, b == '['
	case objectShape:
		return afterOpen, b == '{'
	}
	_, ok := s.chars.step(0, rune(b))
	return inBare, ok
}

func hasBit(set string, i int) bool { return i/8 < len(set) && set[i/8]>>(i%8)&1 != 0 }

func withBit(set string, i int) string {
	bytes := make([]byte, max(len(set), i/8+1))
	copy(bytes, set)
	bytes[i/8] |= 1 << (i % 8)
	return string(bytes)
}

// stepBare keeps both readings of a number that could end here or go on.
func stepBare(out []frame, f frame, b byte) []frame {
	var ok bool
	if f.at, ok = f.shape.chars.step(f.at, rune(b)); !ok {
		return out
	}
	state := &f.shape.chars.states[f.at]
	if len(state.edges) > 0 {
		out = append(out, f)
	}
	if state.accepts {
		out = append(out, f.parent.frames...)
	}
	return out
}
