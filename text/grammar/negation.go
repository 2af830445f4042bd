package grammar

import (
	"slices"
	"strings"
)

// A value is kept from satisfying a schema (for not, if and oneOf) by making it
// fail one keyword. Only failures that every validator agrees on are used, so
// the ways to fail may cover less than all the values that do.

// An exclusion is a keyword that needs the values of some schemas to fail others.
type exclusion struct {
	keyword   *element
	satisfied []*schema
	failed    []*schema
	problem   string // what to say if no such value is found
}

// newDerived returns a schema that the author did not write, for values of some types.
func (r *reader) newDerived(types typeSet) *schema {
	s := r.newSchema()
	s.types, s.derived = types, true
	return s
}

// opposite returns the schema of the values that fail s.
func (r *reader) opposite(s *schema) *schema {
	if s.opposite == nil {
		s.opposite = r.newDerived(allTypes)
		s.opposite.not = []*schema{s}
	}
	return s.opposite
}

// waysToFail appends schemas whose values fail s. It leaves out some that the term plainly rules out.
func (c *compiler) waysToFail(ways []*schema, t term, m *merged, s *schema) []*schema {
	if s.unchecked || !c.work.spend(4+len(s.not)+len(s.all)) {
		return ways
	}
	own := append(c.scalarFailures(s), s.not...)
	if m.types&s.types&typeArray != 0 {
		own = append(own, c.arrayFailures(s)...)
	}
	if m.types&s.types&typeObject != 0 {
		own = append(own, c.objectFailures(t, m, s)...)
	}
	if s.any != nil {
		none := c.newDerived(allTypes)
		none.not = s.any
		own = append(own, none)
	}
	ways = append(ways, slices.DeleteFunc(own, func(way *schema) bool { return way.types&m.types == 0 })...)
	for _, part := range s.all {
		ways = c.waysToFail(ways, t, m, part)
	}
	return ways
}

func (c *compiler) scalarFailures(s *schema) (ways []*schema) {
	add := func(types typeSet) *schema {
		way := c.newDerived(types)
		ways = append(ways, way)
		return way
	}
	if others := allTypes &^ s.types; others&typeInteger != 0 {
		add(others)
	} else if others &^= typeFraction; others != 0 { // a long fraction may be read as an integer
		add(others)
	}
	if s.literals != nil {
		add(allTypes).forbidden = s.literals
	}
	for _, length := range s.length.outside() {
		add(typeString).length = length
	}
	for _, pattern := range s.patterns {
		add(typeString).patterns = []*dfa{c.mismatches(pattern, c.undisputed(pattern))}
	}
	for _, b := range s.bounds {
		add(typeNumber).bounds = []bound{{b.value, !b.upper, !b.exclusive}}
	}
	return ways
}

func (c *compiler) arrayFailures(s *schema) (ways []*schema) {
	for _, count := range s.elements.outside() {
		way := c.newDerived(typeArray)
		way.elements = count
		ways = append(ways, way)
	}
	for i, item := range slices.Concat(s.prefix, []*schema{s.items}) {
		if item == nil || !c.work.spend(i) {
			break
		}
		way := c.newDerived(typeArray)
		way.elements.min = int32(i + 1)
		way.prefix = append(make([]*schema, i), c.opposite(item))
		ways = append(ways, way)
	}
	return ways
}

// objectFailures adds no property to an object that lists its own.
func (c *compiler) objectFailures(t term, m *merged, s *schema) (ways []*schema) {
	names, required := t.propertyNames(c.work)
	if !c.work.spend(len(t) + len(s.required)*(1+len(m.absent)/16) + len(s.names)) {
		return nil
	}
	for _, name := range s.absent {
		way := c.newDerived(typeObject)
		way.required = []string{name}
		ways = append(ways, way)
	}
	for _, name := range s.required {
		must, listed := required[name]
		if must {
			continue
		}
		way := c.newDerived(typeObject)
		way.absent = []string{name}
		if !listed && m.listsProperties || slices.Contains(m.absent, name) {
			return []*schema{way} // it takes nothing away, so no other way is needed
		}
		ways = append(ways, way)
	}
	if !m.listsProperties {
		names = slices.Concat(names, slices.DeleteFunc(slices.Clone(s.names), func(name string) bool {
			_, listed := required[name]
			return listed
		}))
	}
	for _, name := range names {
		if c.work.err() != nil {
			return nil
		}
		for _, demand := range c.demandsOn(s, name) {
			if !c.work.spend(len(t)+len(demand.text)/256) || t.demands(name, demand) {
				continue
			}
			way := c.newDerived(typeObject)
			way.required = []string{name}
			way.properties = map[string]*schema{name: c.opposite(demand)}
			ways = append(ways, way)
		}
	}
	for _, count := range s.members.outside() {
		way := c.newDerived(typeObject)
		way.members = count
		ways = append(ways, way)
	}
	return ways
}

// demands reports whether the term has, for a property, a schema that is written as s is.
func (t term) demands(name string, s *schema) bool {
	return s.text != "" && slices.ContainsFunc(t, func(own *schema) bool {
		return own.properties[name] != nil && own.properties[name].text == s.text
	})
}

// mismatches accepts the texts that fail a pattern, among some on which all dialects agree.
func (c *compiler) mismatches(pattern, among *dfa) *dfa {
	key := [2]*dfa{pattern, among}
	if c.mismatching[key] == nil {
		c.mismatching[key] = intersect(c.work, complement(c.work, pattern), among)
	}
	return c.mismatching[key]
}

var printableASCII = anyOfRanges(' ', '~')

// undisputed accepts the texts on which all dialects agree whether they match a pattern.
func (c *compiler) undisputed(pattern *dfa) *dfa {
	source := c.sources[pattern]
	lower := strings.ToLower(source)
	if strings.Contains(lower, `\w`) { // to some, it is a letter of any script
		return printableASCII
	}
	avoided := disputed + "\r"
	if strings.Contains(lower, `\d`) {
		avoided += `\p{Nd}`
	}
	if ignoresCase.MatchString(source) {
		avoided += "İı" // to Python, these are cases of i
	}
	// To Python, $ also matches before a newline at the end.
	expr := `^(([0-9]|[^` + avoided + `])*([0-9]|[^\n` + avoided + `]))?$`
	if c.patterns[expr] == nil {
		texts, err := compilePattern(expr, c.work)
		if err != nil { // the work has run out
			return &dfa{}
		}
		c.patterns[expr] = texts
	}
	return c.patterns[expr]
}

// failuresKnown reports whether waysToFail covers the values that fail the schemas, near enough
// that finding none means that there are none.
func (c *compiler) failuresKnown(schemas []*schema, seen map[*schema]bool) bool {
	for _, s := range schemas {
		if s == nil || seen[s] {
			continue
		}
		seen[s] = true
		if s.unchecked || s.types&typeNumber == typeInteger || s.multiples != nil || s.uniqueKeyword != nil || s.except != nil ||
			s.items != nil || s.additional != nil || s.patterned != nil || s.nameSchema != nil {
			return false
		}
		parts := slices.Concat(s.all, s.any, s.prefix)
		for _, name := range s.names {
			parts = append(parts, s.properties[name])
		}
		if !c.work.spend(1+len(parts)) || !c.failuresKnown(parts, seen) {
			return false
		}
	}
	return true
}
