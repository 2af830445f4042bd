package grammar

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
)

func TestRefusalsNameTheCause(t *testing.T) {
	const unsatisfiable, complex = "no value satisfies", "too complex"
	v := newVocabulary(t, tokensWith())
	choice := `{"anyOf":[{"minimum":1},{"maximum":9}]}`
	for _, c := range [][2]string{
		{`{"properties":{"a/b":{"items":{"uniqueItems":true}}}}`, `"uniqueItems" at #/properties/a~1b/items cannot be enforced`},
		{`{"uniqueItems":true,"items":{"type":"string"}}`, `"uniqueItems" at #`},
		{`{"anyOf":[true,{"contains":{}}]}`, `"contains" at #/anyOf/1`},
		{`{"$ref":"#/$defs/a","$defs":{"a":{"multipleOf":0}}}`, `"multipleOf" at #/$defs/a`},
		{`{"unevaluatedProperties":false}`, `"unevaluatedProperties"`},
		{`{"unevaluatedItems":{"type":"null"}}`, `"unevaluatedItems"`},
		{`{"$dynamicRef":"#a"}`, `"$dynamicRef"`},
		{`{"$recursiveRef":"#"}`, `"$recursiveRef"`},
		{`{"extends":{}}`, `"extends"`},
		{`{"disallow":"null"}`, `"disallow"`},
		{`{"$schema":"http://json-schema.org/draft-02/schema#"}`, `"$schema"`},
		{`{"$schema":"http://json-schema.org/draft-07/schema#","prefixItems":[true],"items":false}`, `"prefixItems"`},
		{`{"type":"string","not":{"format":"date"}}`, `"not" at #`},
		{`{"if":{"multipleOf":2},"then":false}`, `"if" at #`},
		// These conditions can be failed, but only by a value that the schema around them forbids.
		{`{"type":"integer","if":{"type":"integer","multipleOf":2},"then":{"minimum":0}}`, `"if" at #`},
		{`{"properties":{"n":{"type":"number"}},"allOf":[{"if":{"properties":{"n":{"type":"integer"}}},"then":{"required":["k"]}}]}`, `"if" at #/allOf/0`},
		{`{"properties":{"a":{"type":"string","allOf":[{"not":{"type":"string","format":"date"}}]}}}`, `"not" at #/properties/a/allOf/0`},
		{`{"propertyNames":{"pattern":"^é$"}}`, `"propertyNames" at #`},
		{`{"propertyNames":{"pattern":"^a$"},"minProperties":2}`, `"propertyNames" at #`},
		{`{"properties":{"\u009b\u001b":{"type":"\u009b"}}}`, `#/properties/\u009b\x1b has "\u009b"`},
		{`{"pattern":"(\u009b"}`, `"(\u009b"`},
		{`{"pattern":"(?=a)"}`, "lookaround"},
		{`{"pattern":"\\ba"}`, "word boundaries"},
		{`{"type":"text"}`, `"type" at # has "text"`},
		{`{"required":true}`, `"required"`},
		{`{"maxLength":-1}`, `"maxLength"`},
		{`{"exclusiveMinimum":"1"}`, `"exclusiveMinimum"`},
		{`{"minimum":1e-999999999}`, `"minimum"`},
		{`{"properties":{"a":1}}`, "#/properties/a must be an object"},
		{`{"$ref":"other.json"}`, `"$ref" at # is "other.json"`},
		{`{"anyOf":[{"$ref":"#"},true]}`, `"$ref" at #/anyOf/0 leads into a circle`},
		{`{"not":{"$ref":"#"}}`, "leads into a circle"},
		{`{"oneOf":[{"type":"null"},{"type":"integer"},{"type":"number"}]}`, "branch 2 cannot be told"},
		{`{"type":"string","oneOf":[{"format":"date"},{"format":"uuid"}]}`, "branch 0 cannot be told"},
		{`{"$schema":"http://json-schema.org/draft-04/schema#","oneOf":[{"const":1},{"const":2}]}`, "const before draft 6"},
		{`{"oneOf":[{"type":"null"},{"type":"null"}]}`, unsatisfiable},
		{`{"type":"array","uniqueItems":true,"minItems":3,"items":{"type":"boolean"}}`, unsatisfiable},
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
		{`{"pattern":"^a*$","minLength":2000000000}`, complex},
		{`{"type":"null","allOf":[` + strings.Repeat(choice+",", 40) + `true]}`, complex},
	} {
		if _, err := v.NewMatcher(t.Context(), c[0]); err == nil || !strings.Contains(err.Error(), c[1]) {
			t.Errorf("%.100s: got %v, want %s", c[0], err, c[1])
		}
	}
}

// list joins n copies of format, each with its index.
func list(n int, format string) string {
	items := make([]string, n)
	for i := range items {
		items[i] = fmt.Sprintf(format, i)
	}
	return strings.Join(items, ",")
}

func TestLargeSchemasCompile(t *testing.T) {
	for _, schema := range []string{
		`{"properties":{` + list(5000, `"field%d":{"type":["number","string"]}`) + `}}`,
		`{"properties":{` + list(500, `"field%d":{"type":"number","minimum":0,"maximum":%[1]d}`) + `}}`,
		`{"prefixItems":[` + list(500, `{"pattern":"^a%d$"}`) + `]}`,
		`{"pattern":"^[a-z]+$","maxLength":2000000000}`,
		`{"prefixItems":[{"multipleOf":1024},{"multipleOf":3600},{"multipleOf":1e9},{"multipleOf":1e-8}]}`,
		`{"enum":[` + list(10000, `"a label numbered %d"`) + `]}`,
		`{"type":"object","oneOf":[` + list(100, `{"properties":{"k":{"const":%d},"v":{"type":"string"}},"required":["k","v"]}`) + `]}`,
	} {
		if _, err := compile(t.Context(), schema); err != nil {
			t.Errorf("%.60s: %v", schema, err)
		}
	}
}

// checkSchema holds whatever compiles to its promise: no dead end, and valid output.
func checkSchema(t *testing.T, v *Vocabulary, rng *rand.Rand, schema string, limit int) (checked bool) {
	t.Helper()
	m, err := v.NewMatcher(t.Context(), schema)
	if err != nil {
		return false
	}
	validate := validator(schema)
	for range 8 {
		if _, text, ended := generate(t, m, rng, limit); ended && validate != nil {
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
		{`"minItems":1`, `"maxItems":1`}, {`"required":["a"]`, `"required":["b","c"]`}, {`"minProperties":1`, `"minProperties":2`, `"maxProperties":1`},
		{`"properties":{"a":?,"b":?}`, `"properties":{"b":?}`, `"properties":{"a":{"$ref":"#"}}`},
		{`"additionalProperties":?`}, {`"items":?`, `"items":{"$ref":"#"}`}, {`"prefixItems":[?,?]`},
		{`"anyOf":[?,?]`}, {`"oneOf":[?,?]`}, {`"allOf":[?,?]`}, {`"not":?`, `"if":?,"then":?,"else":?`, `"$ref":"#/properties/b"`},
		{`"patternProperties":{"^a":?,"^.b$":?}`, `"patternProperties":{"^[ab]$":?}`, `"propertyNames":?`, `"propertyNames":{"pattern":"^a?[ab]$"}`},
		{`"dependencies":{"a":["b"]}`, `"dependentSchemas":{"b":?}`, `"multipleOf":2`, `"uniqueItems":true`},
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
		schema := randomSchema(rng, 2)
		if version := rng.IntN(8); version < 2 && len(schema) > len("false") {
			schema = fmt.Sprintf(`{"$schema":"http://json-schema.org/draft-0%d/schema#",%s`, 4+3*version, schema[1:])
		}
		if checkSchema(t, v, rng, schema, 300) {
			checked++
		}
	}
	if checked < 350 {
		t.Errorf("only %d schemas gave output", checked)
	}
}

func FuzzCompile(f *testing.F) {
	for _, e := range examples(f) {
		f.Add(e.schema)
	}
	v := newVocabulary(f, awkwardTokens())
	f.Fuzz(func(t *testing.T, schema string) {
		if checkSize(schema) == nil && checkCompileCost(t, schema) == nil {
			checkSchema(t, v, rand.New(rand.NewPCG(0, 0)), schema, 300)
		}
	})
}
