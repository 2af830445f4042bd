package grammar

import (
	"cmp"
	"fmt"
	"math"
	"math/big"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// A reader turns a document's elements into schemas, refusing what it cannot enforce.
type reader struct {
	document *element
	draft    draft
	work     *budget
	count    int

	refs       []*element // each $ref that was followed
	oneOfs     []oneOf
	exclusions []exclusion

	patterns map[string]*dfa // by their text
	sources  map[*dfa]string // the reverse
}

// A oneOf is enforced as an anyOf, whose branches exclude those that they overlap.
type oneOf struct {
	keyword       *element
	owner, choice *schema // choice is in owner.all
}

func (r *reader) newSchema() *schema {
	r.count++
	r.work.spend(5)
	return &schema{id: r.count, types: allTypes, length: anyCount(), members: anyCount(), elements: anyCount()}
}

func (r *reader) read(e *element) (*schema, error) {
	if e.schema != nil {
		return e.schema, nil
	}
	s := r.newSchema()
	e.schema, s.text = s, e.Raw
	if e.Type == gjson.False {
		s.types = 0
	}
	if !e.IsBool() && !e.IsObject() {
		return nil, fmt.Errorf("the schema at %s must be an object, true or false", e.path())
	}
	var unchecked *schema
	for _, k := range e.children {
		into := s
		if !r.draft.checks(k) {
			if unchecked == nil {
				unchecked = r.newSchema()
				unchecked.unchecked = true
			}
			into = unchecked
		}
		known, err := r.readKeyword(into, k)
		if err = cmp.Or(r.work.err(), err); err != nil {
			return nil, err
		}
		if known && into == unchecked && !slices.Contains(s.all, unchecked) {
			s.all = slices.Insert(s.all, 0, unchecked)
		}
	}
	return s, nil
}

// readKeyword reports whether k constrains anything. A keyword that no draft defines is an annotation.
func (r *reader) readKeyword(s *schema, k *element) (known bool, err error) {
	switch k.name {
	case "type":
		s.types, err = readTypes(k)
	case "$ref":
		err = r.readRef(s, k)
	case "allOf", "anyOf", "oneOf":
		err = r.readCombination(s, k)
	case "not":
		err = r.readNot(s, k)
	case "if":
		err = r.readCondition(s, k)
	case "discriminator":
		return readDiscriminator(s, k), nil
	case "const":
		err = r.readEnum(s, k)
	case "enum":
		if !k.IsArray() {
			return true, k.refuse("must be a list")
		}
		err = r.readEnum(s, k.children...)
	case "minLength", "maxLength":
		err = readCount(&s.length, k)
	case "pattern":
		err = r.readPattern(s, k)
	case "format":
		return r.readFormat(s, k)
	case "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum":
		err = readBound(s, k)
	case "multipleOf", "divisibleBy":
		err = readMultiple(s, k)
	case "minProperties", "maxProperties":
		err = readCount(&s.members, k)
	case "properties":
		err = r.readProperties(s, k)
	case "patternProperties":
		err = r.readPatternProperties(s, k)
	case "additionalProperties":
		s.additional, err = r.read(k)
	case "propertyNames":
		s.namesKeyword = k
		s.nameSchema, err = r.read(k)
	case "required":
		err = r.readRequired(s, k)
	case "dependencies", "dependentRequired", "dependentSchemas":
		err = r.readDependencies(s, k)
	case "minItems", "maxItems":
		err = readCount(&s.elements, k)
	case "prefixItems":
		if r.draft < draft2020 && k.parent.named["items"] != nil {
			return true, k.refuse("is not in the draft that $schema names, where items covers every item; remove $schema")
		}
		s.prefix, err = r.readList(k)
	case "items":
		err = r.readItems(s, k)
	case "uniqueItems":
		if !k.IsBool() {
			return true, k.refuse("must be true or false")
		}
		if k.Bool() {
			s.uniqueKeyword = k
		}
	case "unevaluatedProperties", "unevaluatedItems":
		if k.Type == gjson.True || k.IsObject() && len(k.children) == 0 {
			return false, nil
		}
		fallthrough
	case "contains", "$dynamicRef", "$recursiveRef", "extends", "disallow":
		return true, k.refuse("cannot be enforced; remove it")
	default:
		// These include then, else and additionalItems, which are read with the keywords that they depend on.
		return false, nil
	}
	return true, err
}

func (r *reader) readList(k *element) ([]*schema, error) {
	if !k.IsArray() || len(k.children) == 0 {
		return nil, k.refuse("must be a list of one or more schemas")
	}
	list := make([]*schema, len(k.children))
	for i, child := range k.children {
		var err error
		if list[i], err = r.read(child); err != nil {
			return nil, err
		}
	}
	return list, nil
}

func (r *reader) readCombination(s *schema, k *element) error {
	list, err := r.readList(k)
	if k.name == "allOf" {
		s.all = append(s.all, list...)
		return err
	}
	if choice := r.addChoice(s, list...); k.name == "oneOf" {
		r.oneOfs = append(r.oneOfs, oneOf{k, s, choice})
	}
	return err
}

func (r *reader) readNot(s *schema, k *element) error {
	excluded, err := r.read(k)
	s.not = append(s.not, excluded)
	r.exclusions = append(r.exclusions, exclusion{k, []*schema{s}, s.not, "no value is sure to fail it; say what is allowed instead"})
	return err
}

// readCondition reads if as a choice: it holds and so does then, or it fails and else holds.
func (r *reader) readCondition(s *schema, k *element) error {
	then, otherwise := k.parent.named["then"], k.parent.named["else"]
	if then == nil && otherwise == nil {
		return nil
	}
	condition, err := r.read(k)
	if err != nil {
		return err
	}
	holds, fails := r.newSchema(), r.newSchema()
	holds.all, fails.not = []*schema{condition}, []*schema{condition}
	for i, e := range []*element{then, otherwise} {
		if e == nil {
			continue
		}
		consequence, err := r.read(e)
		if err != nil {
			return err
		}
		branch := []*schema{holds, fails}[i]
		branch.all = append(branch.all, consequence)
	}
	r.addChoice(s, holds, fails)
	r.exclusions = append(r.exclusions, exclusion{k, nil, fails.not, "no value is sure to fail it; use anyOf"})
	return nil
}

// addChoice makes s demand one of the branches, and returns the schema that says so.
func (r *reader) addChoice(s *schema, branches ...*schema) *schema {
	choice := r.newSchema()
	choice.any, s.all = branches, append(s.all, choice)
	return choice
}

// readDependencies reads each as a choice: the property is absent, or it is there with what it needs.
func (r *reader) readDependencies(s *schema, k *element) error {
	if !k.IsObject() {
		return k.refuse("must be an object")
	}
	for _, child := range k.children {
		absent, present := r.newDerived(allTypes), r.newDerived(typeObject)
		absent.absent, present.required = []string{child.name}, []string{child.name}
		switch {
		case child.Type == gjson.String:
			present.required = append(present.required, child.Str)
		case child.IsArray():
			if err := r.readRequired(present, child); err != nil {
				return err
			}
		default:
			needed, err := r.read(child)
			if err != nil {
				return err
			}
			present.all = []*schema{needed}
		}
		r.addChoice(s, absent, present)
	}
	return nil
}

// readDiscriminator requires OpenAPI's tag, if there is one. Pydantic leaves out of
// required a tag that has a default, and yet cannot read a value that lacks it.
func readDiscriminator(s *schema, k *element) bool {
	tag := k.named["propertyName"]
	if tag == nil || tag.Type != gjson.String {
		return false
	}
	s.required = append(s.required, tag.Str)
	return true
}

// readEnum limits s to the values. An array or object becomes the schema that
// only it satisfies, so that the other keywords apply to it as to any.
func (r *reader) readEnum(s *schema, values ...*element) error {
	scalars := r.newSchema()
	scalars.literals = &literalSet{has: map[string]bool{}}
	choice := r.addChoice(s, scalars)
	for _, value := range values {
		if value.Type != gjson.JSON {
			if err := scalars.literals.add(value); err != nil {
				return err
			}
			if !r.work.spend(2 * scalars.literals.list[len(scalars.literals.list)-1].weight()) {
				return errTooComplex
			}
			continue
		}
		exact, size := r.newSchema(), int32(len(value.children))
		choice.any = append(choice.any, exact)
		exact.types, exact.elements = typeArray, span{size, size}
		if value.IsObject() {
			exact.types, exact.properties, exact.additional = typeObject, map[string]*schema{}, r.newSchema()
			exact.additional.types = 0
		}
		for _, child := range value.children {
			part := r.newSchema()
			if err := r.readEnum(part, child); err != nil {
				return err
			}
			if value.IsObject() {
				exact.names, exact.properties[child.name] = append(exact.names, child.name), part
			} else {
				exact.prefix = append(exact.prefix, part)
			}
		}
		exact.required = exact.names
	}
	return nil
}

// compilePattern returns the automaton of a pattern that a keyword holds.
func (r *reader) compilePattern(k *element, expr string) (*dfa, error) {
	if r.patterns[expr] == nil {
		pattern, err := compilePattern(expr, r.work)
		if err != nil {
			return nil, k.refuse("cannot be enforced: %v", err)
		}
		r.patterns[expr], r.sources[pattern] = pattern, expr
	}
	return r.patterns[expr], nil
}

func (r *reader) readPattern(s *schema, k *element) error {
	if k.Type != gjson.String {
		return k.refuse("must be a string")
	}
	pattern, err := r.compilePattern(k, k.Str)
	s.patterns = append(s.patterns, pattern)
	return err
}

func (r *reader) readFormat(s *schema, k *element) (known bool, err error) {
	if r.draft == draft3 && (k.Str == "time" || k.Str == "color") {
		return true, k.refuse("cannot be enforced as draft 3 defines %s; use a pattern", k.shown())
	}
	pattern, err := compileFormat(k.Str)
	if pattern != nil {
		s.patterns = append(s.patterns, pattern)
	}
	return pattern != nil, err
}

// readBound also reads the form of draft 4, where true makes the bound beside it exclusive.
func readBound(s *schema, k *element) (err error) {
	b := bound{upper: strings.HasSuffix(k.name, "aximum"), exclusive: strings.HasPrefix(k.name, "exclusive")}
	if b.exclusive && k.IsBool() {
		on := k.Bool()
		if k = k.parent.named[strings.ToLower(strings.TrimPrefix(k.name, "exclusive"))]; k == nil || !on {
			return nil
		}
	}
	b.value, err = readNumber(k)
	s.bounds = append(s.bounds, b)
	return err
}

func readMultiple(s *schema, k *element) error {
	factor, err := readNumber(k)
	if err != nil {
		return err
	}
	if factor.Sign() <= 0 {
		return k.refuse("must be greater than 0")
	}
	s.multiples = append(s.multiples, factor)
	return nil
}

// readItems also reads the form before 2020-12, where a list is followed by additionalItems.
func (r *reader) readItems(s *schema, k *element) (err error) {
	if k.IsArray() {
		if k.parent.named["prefixItems"] != nil {
			return k.refuse("must be one schema when there is prefixItems")
		}
		if len(k.children) > 0 {
			s.prefix, err = r.readList(k)
		}
		if k = k.parent.named["additionalItems"]; k == nil || err != nil {
			return err
		}
	}
	s.items, err = r.read(k)
	return err
}

func (r *reader) readPatternProperties(s *schema, k *element) error {
	if !k.IsObject() {
		return k.refuse("must be an object")
	}
	s.namesKeyword = k
	for _, child := range k.children {
		pattern, err := r.compilePattern(k, child.name)
		if err != nil {
			return err
		}
		value, err := r.read(child)
		if err != nil {
			return err
		}
		s.patterned = append(s.patterned, patternProperty{pattern, value})
	}
	return nil
}

func (r *reader) readProperties(s *schema, k *element) (err error) {
	if !k.IsObject() {
		return k.refuse("must be an object")
	}
	s.properties = map[string]*schema{}
	for _, child := range k.children {
		s.names = append(s.names, child.name)
		if required := child.named["required"]; r.draft == draft3 && required != nil && required.Type == gjson.True {
			s.required = append(s.required, child.name)
		}
		if s.properties[child.name], err = r.read(child); err != nil {
			return err
		}
	}
	return nil
}

func (r *reader) readRequired(s *schema, k *element) error {
	if k.Type == gjson.False || k.Type == gjson.True && r.draft == draft3 { // which readProperties has seen
		return nil
	}
	if !k.IsArray() || slices.ContainsFunc(k.children, func(e *element) bool { return e.Type != gjson.String }) {
		return k.refuse("must be a list of names")
	}
	for _, child := range k.children {
		s.required = append(s.required, child.Str)
	}
	return nil
}

func readTypes(k *element) (types typeSet, err error) {
	names := []*element{k}
	if k.IsArray() {
		names = k.children
	}
	for _, name := range names {
		named := typeNamed(name.Str)
		if named == 0 {
			return 0, k.refuse("has %s; use null, boolean, integer, number, string, array or object", name.shown())
		}
		types |= named
	}
	return types, nil
}

func readCount(into *span, k *element) error {
	if k.Type != gjson.Number || k.Num < 0 || k.Num != math.Trunc(k.Num) {
		return k.refuse("must be a whole number, 0 or more")
	}
	if n := int32(min(k.Num, unlimited)); strings.HasPrefix(k.name, "min") {
		into.min = n
	} else {
		into.max = n
	}
	return nil
}

// readNumber keeps to what a float64 can approach, since an exponent costs its
// value in digits.
func readNumber(e *element) (*big.Rat, error) {
	_, exponent, _ := strings.Cut(strings.ToLower(e.Raw), "e")
	if e.Type != gjson.Number || len(e.Raw) > 100 || len(strings.TrimLeft(exponent, "+-0")) > 3 || math.IsInf(e.Num, 0) {
		return nil, e.refuse("must be a number of at most 100 characters in the range of a float64")
	}
	number, _ := new(big.Rat).SetString(e.Raw)
	return number, nil
}
