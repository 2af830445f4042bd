package grammar

import (
	"cmp"
	"encoding/binary"
	"math/big"
	"slices"
	"unicode"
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
	size span // of a string, an array or an object

	chars *dfa     // of a bare value or a string
	words []string // that chars accepts, if it comes from an enum of strings
	// These say whether a string can still end within its size. They are nil if any can that fits.
	live     []bool  // by length below the least, then state
	toEnd    []int32 // by state: the fewest characters that it still needs
	farthest int32   // the most of those
	tight    bool    // the least length rules out some state
	open     bool    // a string can go on with any characters, up to its size
	// pattern is set for a string with a pattern or format, which most tokens may fit. In any schema, equal ones allow the same strings.
	pattern *xxh3.Uint128
	alike   []int32 // with a pattern, by state: the first that reads the same plain tokens

	// entries has an array's first items, or an object's listed properties in order
	// and then the kinds of unlisted ones, which can each come many times.
	entries []entry
	listed  int32
	rest    entry    // an array's other items; its value is nil if there can be none
	needed  int32    // an object can close once it is past this many entries
	values  []*shape // that the items choose from, if they must differ

	owner   *rule
	unmet   int   // how many of its required entries are not known to be satisfiable
	lacking int32 // how many more of its entries must be, for an object to reach its least size
}

type entry struct {
	key           *shape // nil in an array
	value         *rule
	required      bool
	requiredLater int32 // how many entries after it are
}

func (s *shape) entry(i int32) *entry {
	if int(i) < len(s.entries) {
		return &s.entries[i]
	}
	return &s.rest
}

func (s *shape) digest() *xxh3.Uint128 {
	text := make([]byte, 0, 64*len(s.chars.states))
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
	return new(fingerprint(text))
}

// spells reports whether a string's shape has the text.
func (s *shape) spells(text string) bool {
	return s.size.contains(int32(utf8.RuneCountInString(text))) && s.chars.matches(text)
}

// A term lists schemas whose own keywords all apply, their choices already made.
type term []*schema

// A merged holds the keywords of a term that do not involve other schemas.
type merged struct {
	types                      typeSet
	length, elements, members  span
	patterns                   []*dfa
	bounds                     []bound
	multiples                  []*big.Rat
	enums, forbidden           []*literalSet
	absent                     []string
	uniqueKeyword              *element
	listsProperties, patterned bool
}

// merge leaves out, if loose is set, what validators may disagree on.
func (t term) merge(work *budget, loose bool) merged {
	m := merged{types: allTypes, length: anyCount(), elements: anyCount(), members: anyCount()}
	typed := false
	for _, s := range t {
		m.types &= s.types
		m.length, m.elements, m.members = m.length.intersect(s.length), m.elements.intersect(s.elements), m.members.intersect(s.members)
		m.patterns, m.bounds = append(m.patterns, s.patterns...), append(m.bounds, s.bounds...)
		m.multiples, m.absent = append(m.multiples, s.multiples...), append(m.absent, s.absent...)
		m.uniqueKeyword = cmp.Or(m.uniqueKeyword, s.uniqueKeyword)
		if s.literals != nil {
			m.enums = append(m.enums, s.literals)
		}
		if s.forbidden != nil {
			m.forbidden = append(m.forbidden, s.forbidden)
		}
		if !s.derived {
			typed = typed || s.types != allTypes || s.literals != nil
			m.patterned = m.patterned || s.patterned != nil
			m.listsProperties = m.listsProperties || s.properties != nil || m.patterned
		}
	}
	work.spend(2 + len(t) + len(m.bounds) + len(m.absent))
	if loose {
		m.patterns, m.multiples, m.members = nil, nil, anyCount()
	} else if m.listsProperties && !typed {
		m.types &= typeObject // what the author meant, though the standard allows the rest
	}
	return m
}

func (m *merged) admits(l literal) bool {
	id := l.identity()
	switch {
	case m.types&l.kind == 0,
		slices.ContainsFunc(m.enums, func(e *literalSet) bool { return !e.has[id] }),
		slices.ContainsFunc(m.forbidden, func(e *literalSet) bool { return e.has[id] }):
		return false
	case l.kind == typeString:
		return m.length.contains(int32(utf8.RuneCountInString(l.text))) &&
			!slices.ContainsFunc(m.patterns, func(d *dfa) bool { return !d.matches(l.text) })
	case l.number == nil:
		return true
	}
	return !slices.ContainsFunc(m.bounds, func(b bound) bool { return !b.admits(l.number) }) &&
		!slices.ContainsFunc(m.multiples, func(factor *big.Rat) bool { return !new(big.Rat).Quo(l.number, factor).IsInt() })
}

// addShapes gives r a shape for each type of value that the term allows.
func (c *compiler) addShapes(r *rule, t term, m *merged) error {
	add := func(s *shape) {
		if s != nil && (s.chars == nil || !s.chars.empty()) {
			r.shapes = append(r.shapes, s)
		}
	}
	literals := []literal{{kind: typeNull, text: "null"}, {kind: typeBoolean, text: "false"}, {kind: typeBoolean, text: "true"}}
	if len(m.enums) > 0 {
		literals = m.enums[0].list
	}
	bare, texts := c.admitted(m, literals)
	if bare != nil {
		add(c.newShape(shape{chars: oneOfWords(c.work, bare...)}))
	}
	if s := c.stringShape(oneOfWords(c.work, texts...), anyCount()); s != nil {
		s.words = texts
		add(s)
	}
	if len(m.enums) > 0 {
		return nil
	}
	if m.types&typeNumber != 0 {
		for _, chars := range c.numbers(m) {
			add(c.newShape(shape{chars: chars}))
		}
	}
	if m.types&typeString != 0 {
		add(c.patternShape(c.texts(m), m.length))
	}
	if m.types&typeArray != 0 && m.elements.min <= m.elements.max {
		add(c.arrayShape(t, m, r.loose))
	}
	switch {
	case m.types&typeObject == 0 || m.members.min > m.members.max:
	case r.loose:
		add(c.looseObjectShape(t))
	default:
		object, err := c.objectShape(t, m)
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

// admitted returns the spellings of the literals that the term allows.
func (c *compiler) admitted(m *merged, literals []literal) (bare, texts []string) {
	numeric := 0 // the steps of comparing with each bound and factor
	for _, b := range m.bounds {
		numeric += numberWeight(b.value)
	}
	for _, factor := range m.multiples {
		numeric += numberWeight(factor)
	}
	tests := 1 + len(m.enums) + len(m.forbidden) + len(m.patterns) + len(m.bounds) + len(m.multiples)
	for _, l := range literals {
		switch {
		case m.types&l.kind == 0:
			c.work.spend(len(m.enums))
		case !c.work.spend(l.weight()*tests + numeric):
			return nil, nil
		case !m.admits(l):
		case l.kind == typeString:
			texts = append(texts, l.text)
		case l.kind == typeInteger && m.types&typeFraction == 0:
			bare = append(bare, l.number.Num().String()) // to draft 4, 1.0 is no integer
		default:
			bare = append(bare, l.text)
		}
	}
	return bare, texts
}

// forbiddenOf returns the literals of some types that the term forbids.
func (c *compiler) forbiddenOf(m *merged, types typeSet) (literals []literal) {
	for _, set := range m.forbidden {
		for _, l := range set.list {
			if c.work.spend(8*l.weight()) && l.kind&types != 0 {
				literals = append(literals, l)
			}
		}
	}
	return literals
}

// numbers returns the spellings of the term's numbers, in one automaton for each stretch between forbidden ones.
func (c *compiler) numbers(m *merged) (stretches []*dfa) {
	integer := m.types&typeFraction == 0
	gaps := c.forbiddenOf(m, typeNumber)
	if len(m.bounds)+len(m.multiples)+len(gaps) == 0 {
		if integer {
			return []*dfa{anyInteger()}
		}
		return []*dfa{anyNumber()}
	}
	slices.SortFunc(gaps, func(a, b literal) int { return a.number.Cmp(b.number) })
	for i := 0; i <= len(gaps) && c.work.spend(1); i++ {
		bounds := slices.Clone(m.bounds)
		if i > 0 {
			bounds = append(bounds, bound{value: gaps[i-1].number, exclusive: true})
		}
		if i < len(gaps) {
			bounds = append(bounds, bound{value: gaps[i].number, exclusive: true, upper: true})
		}
		stretches = append(stretches, numbersWithin(c.work, bounds, m.multiples, integer))
	}
	return stretches
}

// texts accepts the strings that match all the term's patterns, and that it does not forbid.
func (c *compiler) texts(m *merged) *dfa {
	patterns := m.patterns
	var forbidden []string
	for _, l := range c.forbiddenOf(m, typeString) {
		forbidden = append(forbidden, l.text)
	}
	if forbidden != nil {
		patterns = append(patterns, noneOfWords(c.work, forbidden...))
	}
	if len(patterns) == 0 {
		return anyText
	}
	all := patterns[0]
	for _, pattern := range patterns[1:] {
		c.work.spend(patternWork)
		all = intersect(c.work, all, pattern)
	}
	return all
}

var anyText = anyOfRanges(0, unicode.MaxRune)

// patternShape is stringShape for characters that most tokens may fit.
func (c *compiler) patternShape(chars *dfa, length span) *shape {
	s := c.stringShape(chars, length)
	if s != nil && chars != anyText {
		c.markPattern(s)
	}
	return s
}

// markPattern prepares a string's shape for sharing the masks of plain tokens.
func (c *compiler) markPattern(s *shape) {
	if c.alike[s.chars] == nil {
		c.alike[s.chars] = s.chars.alike(c.work, maxPlain)
	}
	s.pattern, s.alike = s.digest(), c.alike[s.chars]
}

// stringShape returns nil if chars accepts nothing of that length.
func (c *compiler) stringShape(chars *dfa, length span) *shape {
	edges := chars.edgeCount()
	if !c.work.spend(edges/8) || chars.empty() || length.min > length.max {
		return nil
	}
	s := c.newShape(shape{kind: stringShape, chars: chars, size: length, open: chars.total()})
	if length == anyCount() || s.open && len(chars.states) == 1 {
		return s
	}
	least, n := int(length.min), len(chars.states)
	if !c.work.spend(edges/2 + least*edges/16) {
		return nil
	}
	s.open = s.open && length.max == unlimited
	s.toEnd, s.live = distances(chars.states), make([]bool, least*n)
	for _, distance := range s.toEnd {
		if distance != unlimited {
			s.farthest = max(s.farthest, distance)
		}
	}
	for count := length.min - 1; count >= 0; count-- {
		for i, state := range chars.states {
			s.live[int(count)*n+i] = slices.ContainsFunc(state.edges, func(e edge[int32]) bool { return s.canEnd(count+1, e.to) })
			s.tight = s.tight || !s.live[int(count)*n+i] && s.toEnd[i] != unlimited
		}
	}
	if !s.canEnd(0, 0) {
		return nil
	}
	return s
}

// canEnd reports whether a string that is in a state after count characters can end within its size.
func (s *shape) canEnd(count, state int32) bool {
	switch {
	case s.toEnd == nil:
		return true
	case count < s.size.min:
		return s.live[int(count)*len(s.chars.states)+int(state)]
	}
	return s.toEnd[state] <= s.size.max-count
}
