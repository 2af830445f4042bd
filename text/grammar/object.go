package grammar

import "slices"

// propertyNames lists the declared names and then any others that are required.
func (t term) propertyNames(work *budget) (names []string, required map[string]bool) {
	required = map[string]bool{} // has every name
	add := func(list []string, must bool) {
		for _, name := range list {
			if !work.spend(1 + len(name)/256) {
				return
			}
			if _, seen := required[name]; !seen {
				names = append(names, name)
			}
			required[name] = must
		}
	}
	for _, s := range t {
		add(s.names, false)
	}
	for _, s := range t {
		add(s.required, true)
	}
	return names, required
}

// demandsOn returns the schemas that s has for the property of some name.
func (c *compiler) demandsOn(s *schema, name string) []*schema {
	c.work.spend(1 + len(name)/256 + len(s.patterned)*(1+len(name)/8))
	return s.demands(s.properties[name], func(pattern *dfa) bool { return pattern.matches(name) })
}

// demands returns the schemas for a property, given its entry in properties and the patterns that its name matches.
func (s *schema) demands(declared *schema, matches func(*dfa) bool) (schemas []*schema) {
	if declared != nil {
		schemas = append(schemas, declared)
	}
	for _, p := range s.patterned {
		if matches(p.pattern) {
			schemas = append(schemas, p.value)
		}
	}
	if schemas == nil && s.additional != nil {
		schemas = append(schemas, s.additional)
	}
	return schemas
}

// looseObjectShape keeps only the required properties, which decide whether there is such an object.
func (c *compiler) looseObjectShape(t term) *shape {
	object := c.newShape(shape{kind: objectShape, size: anyCount()})
	names, required := t.propertyNames(c.work)
	for _, name := range names {
		if !required[name] || !c.work.spend(len(t)) {
			continue
		}
		value := c.part(t, true, func(s *schema) []*schema {
			if s.patterned != nil { // dialects differ on which names match
				return []*schema{s.properties[name]}
			}
			return c.demandsOn(s, name)
		})
		object.entries = append(object.entries, entry{value: value, required: true})
	}
	return object
}

// objectShape returns nil if the term plainly allows no object.
func (c *compiler) objectShape(t term, m *merged) (*shape, error) {
	allowed, err := c.nameShapes(t)
	if err != nil {
		return nil, err
	}
	names, required := t.propertyNames(c.work)
	// Where properties are listed, others come only if the schema speaks of them or needs them.
	extensible := !m.listsProperties || int(m.members.min) > len(names) ||
		slices.ContainsFunc(t, func(s *schema) bool { return s.additional != nil })
	for _, s := range allowed {
		for _, name := range s.words {
			if _, seen := required[name]; c.work.spend(1) && !seen && (extensible || m.patterned) {
				names, required[name] = append(names, name), false
			}
		}
	}

	object := c.newShape(shape{kind: objectShape, size: m.members})
	var fewest int32
	for _, name := range names {
		if !c.work.spend(len(t) + (1+len(name)/8)*(len(allowed)+len(m.absent)/8)) {
			return nil, errTooComplex
		}
		if slices.Contains(m.absent, name) || !slices.ContainsFunc(allowed, func(s *shape) bool { return s.spells(name) }) {
			if required[name] {
				return nil, nil
			}
			continue
		}
		if required[name] {
			fewest++
		}
		if c.keys[name] == nil {
			c.keys[name] = c.stringShape(oneOfWords(c.work, name), anyCount())
		}
		value := c.part(t, false, func(s *schema) []*schema { return c.demandsOn(s, name) })
		object.entries = append(object.entries, entry{key: c.keys[name], value: value, required: required[name]})
	}
	object.listed = int32(len(object.entries))
	if fewest > object.size.max {
		return nil, nil
	}
	if fewest >= object.size.min {
		object.size.min = 0
	}
	classes := c.nameClasses(t, slices.Concat(names, m.absent), extensible)
	return object, c.addUnlisted(object, t, classes, allowed)
}

// nameShapes returns the strings that the term's propertyNames allow.
func (c *compiler) nameShapes(t term) ([]*shape, error) {
	schemas := []*schema{c.anyString}
	for _, s := range t {
		if s.nameSchema != nil {
			schemas = append(schemas, s.nameSchema)
		}
	}
	names := c.rule(false, schemas...)
	err := c.build(names) // a string has no parts, so this cannot come back here
	return names.shapes, err
}

// A nameClass is the unlisted names that match the same patterns of patternProperties.
type nameClass struct {
	chars   *dfa
	matched []*dfa
}

// nameClasses divides the names that are not taken. Those that match no pattern come only if the object is extensible.
func (c *compiler) nameClasses(t term, taken []string, extensible bool) []nameClass {
	var patterns []*dfa
	for _, s := range t {
		if s.patterned == nil && s.additional != nil && s.additional.types == 0 {
			return nil
		}
		for _, p := range s.patterned {
			if c.work.spend(1+len(patterns)/64) && !slices.Contains(patterns, p.pattern) {
				patterns = append(patterns, p.pattern)
			}
		}
	}
	if patterns == nil && !extensible {
		return nil
	}
	classes := []nameClass{{chars: noneOfWords(c.work, taken...)}}
	for _, pattern := range patterns {
		var divided []nameClass
		for _, class := range classes {
			if !c.work.spend(8 + len(class.matched)) {
				return nil
			}
			divided = append(divided,
				nameClass{intersect(c.work, class.chars, pattern), append(slices.Clone(class.matched), pattern)},
				nameClass{intersect(c.work, class.chars, c.mismatches(pattern, printableASCII)), class.matched})
		}
		classes = slices.DeleteFunc(divided, func(class nameClass) bool { return class.chars.empty() })
	}
	return slices.DeleteFunc(classes, func(class nameClass) bool { return class.matched == nil && !extensible })
}

// addUnlisted gives an object an entry for each class of names, as far as propertyNames allows it.
func (c *compiler) addUnlisted(object *shape, t term, classes []nameClass, allowed []*shape) error {
	for _, class := range classes {
		value := c.part(t, false, func(s *schema) []*schema {
			c.work.spend(len(s.patterned) * (1 + len(class.matched)/64))
			return s.demands(nil, func(pattern *dfa) bool { return slices.Contains(class.matched, pattern) })
		})
		for _, names := range allowed {
			if !c.work.spend(1) || names.words != nil { // those are listed
				continue
			}
			key, err := c.keyShape(t, class.chars, names, object.size.min)
			if err != nil {
				return err
			}
			if key != nil {
				object.entries = append(object.entries, entry{key: key, value: value})
			}
		}
	}
	return nil
}

// keyShape returns the names that both chars and a string's shape allow, or nil if there are
// none. An object needs at least fewest properties.
func (c *compiler) keyShape(t term, chars *dfa, names *shape, fewest int32) (*shape, error) {
	if names.pattern != nil {
		chars = intersect(c.work, chars, names.chars)
	}
	key := c.stringShape(chars, names.size)
	if key != nil && !key.open {
		c.markPattern(key)
	}
	if key == nil || chars.endless() && names.size.max == unlimited {
		return key, nil
	}
	// Such names can run out, which an Output must foresee. It can if each has only one spelling.
	c.scarceNames = true
	key = c.patternShape(intersect(c.work, chars, anyOfRanges(' ', '"'-1, '"'+1, '\\'-1, '\\'+1, '~')), names.size)
	keyword := t[slices.IndexFunc(t, func(s *schema) bool { return s.namesKeyword != nil })].namesKeyword
	switch {
	case key == nil:
		return nil, keyword.refuse("cannot be enforced: names of a limited length must be printable ASCII; list them in an enum")
	case fewest > 1:
		return nil, keyword.refuse("cannot be enforced with minProperties above 1, as the names could run out")
	}
	return key, nil
}
