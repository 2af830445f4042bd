package grammar

import "math/big"

// maxUniqueValues is the most values that the items of an array with uniqueItems can choose from.
const maxUniqueValues = 1000

// part returns the rule for an item or a property, of which pick gives each
// schema's demands.
func (c *compiler) part(t term, loose bool, pick func(*schema) []*schema) *rule {
	c.work.spend(len(t))
	var schemas []*schema
	for _, s := range t {
		schemas = append(schemas, pick(s)...)
	}
	return c.rule(loose, schemas...)
}

// A uniqueArray is the shape of an array whose items must differ.
type uniqueArray struct {
	*shape
	keyword *element
}

func (c *compiler) arrayShape(t term, m *merged, loose bool) *shape {
	array, listed := c.newShape(shape{kind: arrayShape, size: m.elements}), 0
	for _, s := range t {
		listed = max(listed, len(s.prefix))
	}
	if !c.work.spend(listed) {
		return nil
	}
	array.entries = make([]entry, listed)
	for i := 0; i <= listed && c.work.spend(1); i++ {
		*array.entry(int32(i)) = entry{required: i < int(array.size.min), value: c.part(t, loose, func(s *schema) []*schema {
			if i < len(s.prefix) {
				return s.prefix[i : i+1]
			}
			return []*schema{s.items}
		})}
	}
	if m.uniqueKeyword != nil && !loose && array.size.max > 1 {
		c.uniqueArrays = append(c.uniqueArrays, uniqueArray{array, m.uniqueKeyword})
	}
	return array
}

// listValues gives the array a shape for each value that an item can have. The rule of its items is built.
func (c *compiler) listValues(a uniqueArray) error {
	refusal := func() error {
		return a.keyword.refuse("cannot be enforced unless the items are an enum of up to %d strings, numbers, booleans or null; remove it", maxUniqueValues)
	}
	if len(a.entries) > 0 {
		return refusal()
	}
	seen := map[string]bool{}
	for _, item := range a.rest.value.shapes {
		if item.chars == nil {
			return refusal()
		}
		words, all := item.chars.words(c.work, maxUniqueValues)
		if !all {
			return refusal()
		}
		for _, word := range words {
			l := literal{text: word}
			if item.kind == stringShape {
				l.kind = typeString
			} else {
				l.number, _ = new(big.Rat).SetString(word) // nil for true, false and null
			}
			if id := l.identity(); c.work.spend(8+l.weight()) && !seen[id] && (item.kind == bareShape || item.spells(word)) {
				seen[id] = true
				a.values = append(a.values, c.newShape(shape{kind: item.kind, chars: oneOfWords(c.work, word), size: anyCount()}))
			}
		}
	}
	if len(a.values) > maxUniqueValues {
		return refusal()
	}
	a.size.max = min(a.size.max, int32(len(a.values)))
	return nil
}
