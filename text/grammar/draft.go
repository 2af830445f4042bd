package grammar

import "strings"

// A draft is a version of JSON Schema.
type draft int

const (
	draft3 draft = iota
	draft4
	draft6
	draft7
	draft2019
	draft2020
)

// draftOf returns the draft that a document names in $schema, or else the latest.
func draftOf(root *element) (draft, error) {
	k := root.named["$schema"]
	if k == nil {
		return draft2020, nil
	}
	_, rest, _ := strings.Cut(k.Str, "json-schema.org/draft")
	switch version, _, _ := strings.Cut(strings.TrimLeft(rest, "-/"), "/"); version {
	case "00", "01", "02":
		return 0, k.refuse("names a draft older than 3, which is not supported")
	case "03":
		return draft3, nil
	case "04", "05":
		return draft4, nil
	case "06":
		return draft6, nil
	case "07":
		return draft7, nil
	case "2019-09":
		return draft2019, nil
	}
	return draft2020, nil
}

// checks reports whether every validator of the draft acts on a keyword. Those
// that it may pass over are enforced all the same, but no value is sure to fail them.
func (d draft) checks(k *element) bool {
	if d <= draft7 && k.name != "$ref" && k.parent.named["$ref"] != nil {
		return false
	}
	switch k.name {
	case "format", "discriminator":
		return false
	case "divisibleBy":
		return d == draft3
	case "dependencies":
		return d <= draft7
	case "allOf", "anyOf", "oneOf", "not", "multipleOf", "minProperties", "maxProperties":
		return d >= draft4
	case "const", "propertyNames":
		return d >= draft6
	case "if":
		return d >= draft7
	case "dependentRequired", "dependentSchemas":
		return d >= draft2019
	case "prefixItems":
		return d >= draft2020
	}
	return true
}

// idKeyword is the keyword that gives a schema an address.
func (d draft) idKeyword() string {
	if d <= draft4 {
		return "id"
	}
	return "$id"
}
