package grammar

import "slices"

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
		add(typeString).patterns = []*dfa{c.mismatches(pattern)}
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

// mismatches accepts texts that fail a pattern. They are printable ASCII, on which all dialects agree.
func (c *compiler) mismatches(pattern *dfa) *dfa {
	if c.mismatching[pattern] == nil {
		c.mismatching[pattern] = intersect(c.work, complement(c.work, pattern), anyOfRanges(' ', '~'))
	}
	return c.mismatching[pattern]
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
