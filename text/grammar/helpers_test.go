package grammar

import (
	"math/bits"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"github.com/tidwall/gjson"
)

// listedTokens has each byte at its own id, then the end token and a special one.
type listedTokens [][]byte

const endToken, specialToken = 256, 257

func (l listedTokens) TokenBytes(id int32) []byte {
	if int(id) < len(l) {
		return l[id]
	}
	return nil
}

func (l listedTokens) Special(id int32) bool { return id == specialToken }

func tokensWith(more ...string) listedTokens {
	var l listedTokens
	for b := range 256 {
		l = append(l, []byte{byte(b)})
	}
	for _, text := range append([]string{"</s>", "<s>"}, more...) {
		l = append(l, []byte(text))
	}
	return l
}

// awkwardTokens cross the borders of values, characters and escapes.
func awkwardTokens() listedTokens {
	return tokensWith(`{"`, `":`, `":"`, `": "`, `","`, `", "`, `"}`, `"]`, `"},{"`, `}}`, `]}`, `},`, `[]`, `{}`, `""`, `",`, ` {`, ` "`,
		"\n  ", "\n\n", "  ", ",\n", "\"\n}", `\n`, `\"`, `\\`, `\u`, `\u00`, `\ud83d`, `\ude00`, `\ud800"`, `e9`, `a"`, "a", "", "the", " and",
		"12", "00", "0.", ".5", "-1", "9,", "1}", "1]", "e+", "true", "false", "null", "ull", "name", "red", "dish", "kind", "é", "你好", "😀",
		"\xe4\xbd", "\xa0\xe5", "\xf0\x9f", "\x98\x80\"", "\xed\xa0", "\xe0\x80", "\xf4\x90", strings.Repeat("x", maxPlain), strings.Repeat("y", maxPlain+1))
}

func newVocabulary(t testing.TB, tokens listedTokens) *Vocabulary {
	t.Helper()
	v, err := NewVocabulary(tokens, len(tokens)+3, []int32{endToken}) // models pad their logits
	if err != nil {
		t.Fatal(err)
	}
	return v
}

func newMatcher(t testing.TB, v *Vocabulary, schema string) Matcher {
	t.Helper()
	m, err := v.NewMatcher(t.Context(), schema)
	if err != nil {
		t.Fatalf("%s: %v", schema, err)
	}
	return m
}

func allowed(mask []uint64) (ids []int32) {
	for i, word := range mask {
		for ; word != 0; word &= word - 1 {
			ids = append(ids, int32(64*i+bits.TrailingZeros64(word)))
		}
	}
	return ids
}

// generate picks allowed tokens at random, leaning to those that close something.
// It returns false if the output is cut at limit tokens.
func generate(t testing.TB, start Matcher, rng *rand.Rand, limit int) (ids []int32, text string, ended bool) {
	t.Helper()
	v, m := start.vocabulary, Output{Matcher: start}
	for range limit {
		mask := m.Mask()
		if mask == nil { // it would cost too much
			break
		}
		choices := allowed(mask)
		if len(choices) == 0 {
			t.Fatalf("dead end after %q", text)
		}
		id := choices[rng.IntN(len(choices))]
		for tries := rng.IntN(2) * rng.IntN(16); tries > 0 && !strings.ContainsAny(string(v.tokens.TokenBytes(id)), `"]}\`); tries-- {
			id = choices[rng.IntN(len(choices))]
		}
		if v.tokens.Special(id) && id != v.ends[0] || !m.Advance(id) {
			t.Fatalf("token %d is allowed after %q", id, text)
		}
		if id == v.ends[0] {
			return ids, text, true
		}
		ids, text = append(ids, id), text+string(v.tokens.TokenBytes(id))
	}
	return ids, text, false
}

// accepts feeds text a byte at a time.
func accepts(start Matcher, text string) bool {
	m := Output{Matcher: start}
	for i := range len(text) {
		if !allows(m.Mask(), int32(text[i])) || !m.Advance(int32(text[i])) {
			return false
		}
	}
	return m.Advance(endToken)
}

// validator judges JSON texts with an independent implementation of JSON Schema.
// It returns nil if that cannot read the schema.
func validator(schema string) func(text string) error {
	document, err := jsonschema.UnmarshalJSON(strings.NewReader(schema))
	compiler := jsonschema.NewCompiler()
	compiler.AssertFormat()
	compiler.UseLoader(nil)
	if err != nil || compiler.AddResource("urn:schema", document) != nil {
		return nil
	}
	compiled, err := compiler.Compile("urn:schema")
	if err != nil {
		return nil
	}
	return func(text string) error {
		value, err := jsonschema.UnmarshalJSON(strings.NewReader(text))
		if err != nil {
			return err
		}
		return compiled.Validate(value)
	}
}

// An example is a schema with texts that must be accepted.
type example struct {
	schema string
	values []string
}

func examples(t testing.TB) []example {
	t.Helper()
	all := []example{
		{AnyObject, []string{`{}`, ` {"a": [1, -0.5E+10, true, null, {"": "\/\u0041\uD83D\ude00"}]}`, "\n{\n\t\"a\":[\n\t]\n}"}},
		{`true`, []string{`0`, `"x"`, `[[]]`, `false`}},
		{`{"type":["integer","null"]}`, []string{`null`, `-9223372036854775808`}},
		{`{"type":"number","exclusiveMinimum":0,"maximum":1e-25}`, []string{`0.0000000000000000000000001`}},
		{`{"type":"integer","minimum":1e25}`, []string{`10000000000000000000000001`}},
		{`{"type":"string","minLength":2,"maxLength":3}`, []string{`"😀😀😀"`, `"\ud83d\ude00\n"`}},
		{`{"type":"string","maxLength":40}`, []string{`""`}},
		{`{"type":"string","pattern":"^[xy]*abc$","minLength":5,"maxLength":80}`, []string{`"` + strings.Repeat("x", 77) + `abc"`}},
		{`{"type":"string","pattern":"^[xy]{1,70}a$"}`, []string{`"` + strings.Repeat("x", 70) + `a"`}},
		{`{"type":"string","pattern":"^(ab)+c?$","minLength":4,"maxLength":6}`, []string{`"abab"`, `"ababc"`}},
		{`{"type":"string","pattern":"^(?i:k)[é-ü😀-😎\\n\"]\\S.$"}`, []string{`"K\u00e9ab"`, `"k😎\\\""`}},
		{`{"type":"string","pattern":"\\d$|^x","maxLength":4}`, []string{`"abc1"`, `"xyz"`}},
		{`{"type":"string","format":"date","pattern":"-02-29$"}`, []string{`"2024-02-29"`}},
		{`{"type":"string","format":"email"}`, []string{`"first.last@mail.example.org"`}},
		{`{"enum":[1,12,1.5,"1",null,[1,{"a":2}],{"b":[]},"a\"\u0001/"]}`, []string{`12`, `1`, `[1, {"a": 2}]`, `{"b":[]}`, `"a\"\u0001/"`}},
		{`{"type":["integer","array"],"enum":[1,2.5,7,"x",[1],["x"]],"maximum":5,"items":{"type":"string"}}`, []string{`1`, `["x"]`}},
		{`{"type":"array","prefixItems":[{"const":true},{"type":"null"},false],"minItems":1}`, []string{`[true]`, `[true,null]`}},
		{`{"type":"array","prefixItems":[{"type":"null"}],"items":{"type":"boolean"},"minItems":3,"maxItems":4}`, []string{`[null,true,false]`}},
		{`{"properties":{"a":{"type":"null"},"":false,"é":{"const":1}},"required":["z"],"additionalProperties":{"type":"boolean"}}`,
			[]string{`{"z":true}`, `{"a":null,"\u00e9":1,"z":true,"aa":false}`}},
		{`{"allOf":[{"$ref":"#/definitions/a~1b%20c"},{"properties":{"n":{"maximum":3},"m":{"type":"null"}},"required":["n"]}],
			"definitions":{"a/b c":{"type":"object","properties":{"n":{"type":"integer","minimum":2}},"additionalProperties":false}}}`, []string{`{"n":3}`}},
		{`{"type":"object","properties":{"a":{"type":"null"},"b":{"type":"null"}},"anyOf":[{"required":["a"]},{"required":["b"]}]}`, []string{`{"b":null}`}},
		{`{"oneOf":[{"type":"string"},{"type":"integer","maximum":0},{"type":"number","exclusiveMinimum":0}]}`, []string{`0`, `0.5`, `""`}},
		{`{"type":"object","properties":{"next":{"$ref":"#"},"never":{"$ref":"#/$defs/n"}},
			"$defs":{"n":{"type":"array","minItems":1,"items":{"$ref":"#/$defs/n"}}}}`, []string{`{"next":{"next":{}}}`}},
		{`{"items":{"anyOf":[{"type":"string","pattern":"^[a-z]*e$"},{"type":"string","pattern":"\\d","maxLength":3},{"const":"the end"}]},"type":"array"}`,
			[]string{`["the","a1","the end"]`}},
		{`{"type":"string","nullable":true,"format":"int32","javaType":{"type":1},"id":"a","then":false,"unevaluatedItems":true}`, []string{`"é"`}},
		{`{"type":"integer","multipleOf":60,"minimum":-100}`, []string{`-60`, `0`, `3600`}},
		{`{"type":"number","multipleOf":0.25,"exclusiveMinimum":0}`, []string{`0.25`, `1.5`, `7`}},
		{`{"type":"array","uniqueItems":true,"minItems":2,"items":{"enum":["a","ab",1,1.0,12,null]}}`, []string{`["ab","a",12,1,null]`}},
		{`{"type":"array","uniqueItems":true,"items":{"type":"integer","minimum":1,"maximum":12}}`, []string{`[]`, `[12,1,2]`}},
		{`{"type":"object","propertyNames":{"type":"string"},"additionalProperties":{"type":"null"},"minProperties":2}`, []string{`{"é":null,"":null}`}},
		{`{"type":"object","propertyNames":{"enum":["a","é"]},"additionalProperties":{"type":"null"}}`, []string{`{"a":null,"é":null}`, `{"é":null}`}},
		{`{"type":"object","propertyNames":{"pattern":"^[a-zé]+$"},"additionalProperties":{"type":"null"}}`, []string{`{"é":null,"éa":null}`}},
		{`{"type":"object","propertyNames":{"pattern":"^(a|name|the|n[ab])$"},"additionalProperties":{"enum":[1,9,"a",""]}}`,
			[]string{`{"na":1,"the":9,"name":"a","nb":"","a":1}`}},
		{`{"properties":{"xa":{"type":"integer"}},"patternProperties":{"^x":{"type":"number","maximum":0},"y$":{"enum":[0,null]}},
			"additionalProperties":{"type":"boolean"}}`, []string{`{"xa":-1,"b":true,"xy":0,"x":-0.5,"y":null}`}},
		{`{"properties":{"a":{"const":1},"b":{"const":1},"c":{"const":1},"d":false},"required":["c"],"minProperties":2,"maxProperties":2}`,
			[]string{`{"a":1,"c":1}`, `{"b":1,"c":1}`}},
		{`{"properties":{"r":{"const":1},"w":{"const":1},"h":{"const":1}},"oneOf":[{"required":["r"]},{"required":["w","h"]}]}`,
			[]string{`{"r":1}`, `{"r":1,"w":1}`, `{"w":1,"h":1}`}},
		{`{"type":["integer","string"],"not":{"enum":[0,"a"]},"minimum":-1,"maximum":1,"maxLength":1}`, []string{`-1`, `1`, `"b"`}},
		{`{"properties":{"k":{"enum":[1,2]},"v":{"type":["null","boolean"]}},"required":["k","v"],
			"if":{"properties":{"k":{"const":1}}},"then":{"properties":{"v":{"type":"null"}}},"else":{"properties":{"v":{"const":true}}}}`,
			[]string{`{"k":1,"v":null}`, `{"k":2,"v":true}`}},
		{`{"$schema":"http://json-schema.org/draft-04/schema#","id":"http://example.com/s","dependencies":{"a":["b"]},"properties":{
			"a":{"type":"integer","minimum":0,"exclusiveMinimum":true,"maximum":1},"b":{"$ref":"http://example.com/s#/definitions/t"}},
			"definitions":{"t":{"type":"array","items":[{"$ref":"#n"}],"additionalItems":false},"n":{"id":"#n","type":"null"}}}`,
			[]string{`{}`, `{"a":1,"b":[null]}`}},
		{`{"$defs":{"a":{"const":1}},"type":"array","items":{"$id":"urn:inner","$defs":{"a":{"const":2}},"$ref":"#/$defs/a"}}`, []string{`[2]`}},
		{`{"type":"string","not":{"pattern":"^\\s*$"}}`, []string{`"café\n你好"`}},
		{`{"type":"string","oneOf":[{"pattern":"^a:"},{"pattern":"(?i)^b\\d"}]}`, []string{`"a:é"`, `"B1😀"`}},
		{ambiguous, []string{`[[null,1],true]`}},
	}
	data, err := os.ReadFile("testdata/pydantic.json") // from scripts/reference/grammar_pydantic.py
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range gjson.ParseBytes(data).ForEach {
		all = append(all, example{c.Get("schema").Raw, []string{c.Get("values.0").Str, c.Get("values.1").Str}})
	}
	return all
}

// ambiguous has alternatives that cannot be told apart until they close.
const ambiguous = `{"anyOf":[{"type":"null"},
	{"type":"array","prefixItems":[{"$ref":"#"},{"const":1}],"minItems":2,"items":false},
	{"type":"array","prefixItems":[{"$ref":"#"},{"const":true}],"minItems":2,"items":false}]}`
