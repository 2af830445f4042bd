package grammar

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
)

func TestRefusalsNameTheCause(t *testing.T) {
	const unsatisfiable, complex = "no value satisfies", "too complex"
	choice := `{"anyOf":[{"minimum":1},{"maximum":9}]}`
	for _, c := range [][2]string{
		{`{"properties":{"a/b":{"items":{"uniqueItems":true}}}}`, `"uniqueItems" at #/properties/a~1b/items cannot be enforced`},
		{`{"anyOf":[true,{"not":{}}]}`, `"not" at #/anyOf/1`},
		{`{"$ref":"#/$defs/a","$defs":{"a":{"multipleOf":2}}}`, `"multipleOf" at #/$defs/a`},
		{`{"format":"hostname"}`, `"format" at # cannot be enforced: "hostname"`},
		{`{"pattern":"(?=a)"}`, "lookaround"},
		{`{"pattern":"\\ba"}`, "word boundaries"},
		{`{"type":"text"}`, `"type" at # has "text"`},
		{`{"items":[true]}`, "prefixItems"},
		{`{"items":{"$id":"a"}}`, `"$id" at #/items`},
		{`{"required":true}`, `"required"`},
		{`{"maxLength":-1}`, `"maxLength"`},
		{`{"exclusiveMinimum":true}`, `"exclusiveMinimum"`},
		{`{"minimum":1e-999999999}`, `"minimum"`},
		{`{"minProperties":2}`, `"minProperties" at #`},
		{`{"properties":{"a":1}}`, "#/properties/a must be an object"},
		{`{"$ref":"other.json"}`, `"$ref" at # is "other.json"`},
		{`{"anyOf":[{"$ref":"#"},true]}`, `"$ref" at #/anyOf/0 leads into a circle`},
		{`{"oneOf":[{"type":"null"},{"type":"integer"},{"type":"number"}]}`, "branches 1 and 2"},
		{`{"type":"string","oneOf":[{"format":"date"},{"format":"uuid"}]}`, "branches 0 and 1"},
		{`{"type":"object","oneOf":[{"properties":{"k":{"const":1}}},{"properties":{"k":{"const":2}}}]}`, `"oneOf" at #`},
		{`false`, unsatisfiable},
		{`{"enum":[]}`, unsatisfiable},
		{`{"type":"string","const":1}`, unsatisfiable},
		{`{"type":"integer","minimum":0.1,"maximum":0.9}`, unsatisfiable},
		{`{"type":"string","pattern":"^(aa)*$","minLength":3,"maxLength":3}`, unsatisfiable},
		{`{"type":"object","required":["a"],"additionalProperties":false}`, unsatisfiable},
		{`{"type":"object","required":["a"],"properties":{"a":{"$ref":"#"}}}`, unsatisfiable},
		{`{"type":"null","type":"null"}`, "repeated keys"},
		{``, "not one JSON value"},
		{`{"title":"` + strings.Repeat("a", maxSchemaBytes) + `"}`, "the limit is 262144"},
		{strings.Repeat(`{"items":`, 101) + "true" + strings.Repeat("}", 101), "more than 100 levels"},
		{`{"pattern":"a[ab]{30}$"}`, complex},
		{`{"pattern":"^a*$","maxLength":2000000000}`, complex},
		{`{"type":"null","allOf":[` + strings.Repeat(choice+",", 40) + `true]}`, complex},
	} {
		if _, _, err := compile(c[0]); err == nil || !strings.Contains(err.Error(), c[1]) {
			t.Errorf("%.100s: got %v, want %s", c[0], err, c[1])
		}
	}
}

func TestLargeSchemasCompile(t *testing.T) {
	list := func(n int, format string) string {
		items := make([]string, n)
		for i := range items {
			items[i] = fmt.Sprintf(format, i)
		}
		return strings.Join(items, ",")
	}
	for _, schema := range []string{
		`{"properties":{` + list(5000, `"field%d":{"type":["number","string"]}`) + `}}`,
		`{"properties":{` + list(500, `"field%d":{"type":"number","minimum":0,"maximum":%[1]d}`) + `}}`,
		`{"enum":[` + list(10000, `"a label numbered %d"`) + `]}`,
		`{"type":"object","oneOf":[` + list(100, `{"properties":{"k":{"const":%d},"v":{"type":"string"}},"required":["k","v"]}`) + `]}`,
	} {
		if _, _, err := compile(schema); err != nil {
			t.Errorf("%.60s: %v", schema, err)
		}
	}
}

// checkSchema holds whatever compiles to its promise: no dead end, and valid output.
func checkSchema(t *testing.T, v *Vocabulary, rng *rand.Rand, schema string) (checked bool) {
	t.Helper()
	m, err := v.NewMatcher(t.Context(), schema)
	if err != nil {
		return false
	}
	validate := validator(schema)
	for range 8 {
		if _, text, ended := generate(t, m, rng, 300); ended && validate != nil {
			checkOutput(t, validate, schema, text)
			checked = true
		}
	}
	return checked
}

func randomSchema(rng *rand.Rand, depth int) string {
	keywords := [][]string{
		{`"type":"object"`, `"type":"array"`, `"type":"string"`, `"type":"integer"`, `"type":["number","null"]`, `"type":["array","object"]`},
		{`"enum":[1,2.5,"a","bb",null,[1],{"a":1}]`, `"const":"a"`, `"const":1.0`},
		{`"minimum":1`, `"exclusiveMaximum":2`}, {`"minLength":2`, `"maxLength":1`}, {`"pattern":"^a"`, `"pattern":"b$"`},
		{`"minItems":1`, `"maxItems":1`}, {`"required":["a"]`, `"required":["b","c"]`}, {`"minProperties":1`, `"maxProperties":1`},
		{`"properties":{"a":?,"b":?}`, `"properties":{"b":?}`, `"properties":{"a":{"$ref":"#"}}`},
		{`"additionalProperties":?`}, {`"items":?`, `"items":{"$ref":"#"}`}, {`"prefixItems":[?,?]`},
		{`"anyOf":[?,?]`}, {`"oneOf":[?,?]`}, {`"allOf":[?,?]`},
	}
	if depth == 0 {
		keywords = keywords[:8]
	}
	if rng.IntN(10) == 0 {
		return "false"
	}
	var chosen []string
	for i, forms := range keywords {
		if rng.IntN(6) == 0 || i == 0 && rng.IntN(4) > 0 {
			form := forms[rng.IntN(len(forms))]
			for strings.Contains(form, "?") {
				form = strings.Replace(form, "?", randomSchema(rng, depth-1), 1)
			}
			chosen = append(chosen, form)
		}
	}
	return "{" + strings.Join(chosen, ",") + "}"
}

func TestRandomSchemas(t *testing.T) {
	v, rng, checked := newVocabulary(t, awkwardTokens()), rand.New(rand.NewPCG(13, 14)), 0
	for range 1000 {
		if checkSchema(t, v, rng, randomSchema(rng, 2)) {
			checked++
		}
	}
	if checked < 400 {
		t.Errorf("only %d schemas gave output", checked)
	}
}

func FuzzCompile(f *testing.F) {
	for _, e := range examples(f) {
		f.Add(e.schema)
	}
	v := newVocabulary(f, awkwardTokens())
	f.Fuzz(func(t *testing.T, schema string) { checkSchema(t, v, rand.New(rand.NewPCG(0, 0)), schema) })
}
