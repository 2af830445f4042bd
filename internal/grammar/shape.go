package grammar

import (
	"encoding/binary"
	"slices"
	"unicode/utf8"

	"github.com/zeebo/xxh3"
)

type shapeKind uint8

const (
	bareShape shapeKind = iota // a number, true, false or null
	stringShape
	arrayShape
	objectShape
	wholeOutput // holds the one value, as its rest
)

// A shape is a set of values of one kind, free of alternatives at its top level.
type shape struct {
	id   int32
	kind shapeKind
	size span // of a string, an array, or an object with no listed properties

	chars *dfa   // of a bare value or a string
	live  []bool // by length, then state: whether a string can still end; nil if any can that fits
	open  bool   // a string can go on with any characters, up to its size
	// pattern is set for a string with a pattern or format, which most tokens may fit. In any schema, equal ones allow the same strings.
	pattern *xxh3.Uint128

	entries []entry // an array's first items, or an object's properties in order
	rest    entry   // those that follow; its value is nil if none may
	needed  int32   // an object can close once it is past this many entries

	owner *rule
	unmet int // how many of its needs are not known to be satisfiable
}

type entry struct {
	key      *shape // nil in an array
	value    *rule
	required bool
}

func (s *shape) entry(i int32) *entry {
	if int(i) < len(s.entries) {
		return &s.entries[i]
	}
	return &s.rest
}

func (s *shape) digest() *xxh3.Uint128 {
	var text []byte
	put := func(a, b, c int32) {
		for _, n := range [...]int32{a, b, c} {
			text = binary.LittleEndian.AppendUint32(text, uint32(n))
		}
	}
	put(s.size.min, s.size.max, 0)
	for _, state := range s.chars.states {
		if put(-1, int32(len(state.edges)), 0); state.accepts {
			put(-2, 0, 0)
		}
		for _, e := range state.edges {
			put(e.lo, e.hi, e.to)
		}
	}
	return new(xxh3.Hash128(text))
}

// needs lists the rules of the parts that every value of s has.
func (s *shape) needs() (rules []*rule) {
	for i := range int32(len(s.entries)) + 1 {
		if e := s.entry(i); e.required {
			rules = append(rules, e.value)
		}
	}
	return rules
}

func (s *shape) dropUnsatisfiable() {
	impossible := func(e entry) bool { return e.value == nil || !e.value.satisfiable }
	if i := slices.IndexFunc(s.entries, impossible); i >= 0 && s.kind == arrayShape {
		s.entries, s.rest = s.entries[:i], entry{}
	}
	if s.entries = slices.DeleteFunc(s.entries, impossible); impossible(s.rest) {
		s.rest = entry{}
	}
	for i, e := range s.entries {
		if e.required {
			s.needed = int32(i) + 1
		}
	}
}

// A term lists schemas whose own keywords all apply, their choices already made.
type term []*schema

// A merged holds the keywords of a term that do not involve other schemas.
type merged struct {
	types                     typeSet
	length, elements, members span
	patterns                  []*dfa
	bounds                    []bound
	enums                     []*literalSet
	listsProperties           bool
}

func (t term) merge() merged {
	m := merged{types: allTypes, length: anyCount(), elements: anyCount(), members: anyCount()}
	for _, s := range t {
		m.types &= s.types
		m.length, m.elements, m.members = m.length.intersect(s.length), m.elements.intersect(s.elements), m.members.intersect(s.members)
		m.patterns, m.bounds = append(m.patterns, s.patterns...), append(m.bounds, s.bounds...)
		m.listsProperties = m.listsProperties || s.properties != nil
		if s.literals != nil {
			m.enums = append(m.enums, s.literals)
		}
	}
	return m
}

func (m *merged) admits(l literal) bool {
	id := l.identity()
	switch {
	case m.types&l.kind == 0 || slices.ContainsFunc(m.enums, func(e *literalSet) bool { return !e.has[id] }):
		return false
	case l.kind == typeString:
		return m.length.contains(int32(utf8.RuneCountInString(l.text))) &&
			!slices.ContainsFunc(m.patterns, func(d *dfa) bool { return !d.matches(l.text) })
	}
	return l.number == nil || !slices.ContainsFunc(m.bounds, func(b bound) bool { return !b.admits(l.number) })
}

// addShapes gives r a shape for each type of value that the term allows.
func (c *compiler) addShapes(r *rule, t term) error {
	m := t.merge()
	c.work.spend(len(t) + 8*len(m.bounds))
	if r.loose {
		m.patterns, m.members = nil, anyCount()
	}
	add := func(s *shape) {
		if s != nil && (s.chars == nil || !s.chars.empty()) {
			r.shapes = append(r.shapes, s)
		}
	}
	if len(m.enums) > 0 {
		bare, texts := c.admitted(&m)
		add(c.newShape(shape{chars: oneOfWords(c.work, bare...)}))
		add(c.stringShape(oneOfWords(c.work, texts...), anyCount()))
		return nil
	}
	if m.types == allTypes && m.listsProperties && !r.loose {
		m.types = typeObject // what the author meant, though the standard allows the rest
	}
	for _, types := range []typeSet{typeNull, typeBoolean, typeInteger | typeFraction} {
		if m.types&types != 0 {
			add(c.newShape(shape{chars: c.bare(m.types&types, m.bounds)}))
		}
	}
	if m.types&typeString != 0 {
		if s := c.stringShape(c.allOf(m.patterns), m.length); s != nil {
			if len(m.patterns) > 0 {
				s.pattern = s.digest()
			}
			add(s)
		}
	}
	if m.types&typeArray != 0 && m.elements.min <= m.elements.max {
		add(c.arrayShape(t, m.elements, r.loose))
	}
	if m.types&typeObject != 0 && m.members.min <= m.members.max {
		object, err := c.objectShape(t, &m, r.loose)
		add(object)
		return err
	}
	return nil
}

func (c *compiler) newShape(s shape) *shape {
	c.work.spend(4)
	c.shapes++
	s.id = c.shapes
	return &s
}

// admitted returns the members of the term's enums that its other keywords allow.
func (c *compiler) admitted(m *merged) (bare, texts []string) {
	for _, l := range m.enums[0].list {
		switch {
		case !c.work.spend((1 + len(l.text)/16) * (len(m.enums) + len(m.patterns) + len(m.bounds))):
			return nil, nil
		case !m.admits(l):
		case l.kind == typeString:
			texts = append(texts, l.text)
		default:
			bare = append(bare, l.text)
		}
	}
	return bare, texts
}

// bare returns the spellings of null, of booleans, or of numbers.
func (c *compiler) bare(types typeSet, bounds []bound) *dfa {
	switch {
	case types == typeNull:
		return oneOfWords(c.work, "null")
	case types == typeBoolean:
		return oneOfWords(c.work, "false", "true")
	case len(bounds) > 0:
		return numbersWithin(c.work, bounds, types == typeInteger)
	case types == typeInteger:
		return anyInteger()
	}
	return anyNumber()
}

func (c *compiler) allOf(patterns []*dfa) *dfa {
	if len(patterns) == 0 {
		return noneOfWords(c.work)
	}
	all := patterns[0]
	for _, pattern := range patterns[1:] {
		c.work.spend(patternWork)
		all = intersect(c.work, all, pattern)
	}
	return all
}

// stringShape returns nil if chars accepts nothing of that length.
func (c *compiler) stringShape(chars *dfa, length span) *shape {
	edges := 0
	for _, state := range chars.states {
		edges += 1 + len(state.edges)
	}
	if chars.empty() || length.min > length.max || !c.work.spend(edges/16) {
		return nil
	}
	s := c.newShape(shape{kind: stringShape, chars: chars, size: length, open: chars.total()})
	if length == anyCount() || s.open && len(chars.states) == 1 {
		return s
	}
	last, n := int(length.max), len(chars.states)
	if length.max == unlimited {
		last = int(length.min)
	}
	if !c.work.spend((last + 1) * edges / 64) {
		return nil
	}
	s.open, s.live = s.open && length.max == unlimited, make([]bool, (last+1)*n)
	for count := last; count >= 0; count-- {
		for i, state := range chars.states {
			live := count >= int(length.min) && (state.accepts || length.max == unlimited)
			s.live[count*n+i] = live || count < last &&
				slices.ContainsFunc(state.edges, func(e edge[int32]) bool { return s.live[(count+1)*n+int(e.to)] })
		}
	}
	if !s.live[0] {
		return nil
	}
	return s
}
