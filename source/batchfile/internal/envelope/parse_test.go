package envelope

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/go-json-experiment/json/jsontext"

	"lockstep/source/internal/jsonline"
)

func hashOf(t testing.TB, text string) uint64 {
	t.Helper()
	req, err := new(Parser).envelope(jsonline.Line{Text: []byte(text)})
	must(t, err)
	return req.Hash
}

// Outputs that users already have depend on this value.
func TestRequestHashIsStable(t *testing.T) {
	got := hashOf(t, `{"custom_id":"a","url":"/v1/completions","body":{"prompt":[1,"é",true,false,null],"top_p":0.50,"n":1e0}}`)
	equal(t, "hash", fmt.Sprintf("%016x", got), "e9e050e085decd93")
}

func TestRequestHashFollowsMeaning(t *testing.T) {
	groups := [][]string{
		{`{"a":1,"b":2}`, ` { "b" : 2.0, "\u0061" : 1e0 } `},
		{`{"a":2,"b":1}`}, {`{"a":{"b":1}}`}, {`{"b":{"a":1}}`}, {`{"ab":""}`}, {`{"a":"b"}`}, {`{"b":"a"}`},
		{`{"a":1,"b":1}`}, {`{"a":2,"b":2}`},
		{`{"properties":{"a":1,"b":2}}`, `{"properties":{"b":2,"a":1}}`},
		{
			`{"response_format":{"anyOf":[{"type":"object","properties":{"why":{},"properties":{"a":1,"b":2}}}]}}`,
			`{"response_format":{"anyOf":[{"properties":{"why":{},"properties":{"b":2,"a":1}},"type":"object"}]}}`,
		},
		{`{"response_format":{"anyOf":[{"type":"object","properties":{"properties":{"a":1,"b":2},"why":{}}}]}}`},
		{`[1,2]`}, {`[2,1]`}, {`[[1],2]`}, {`[[1,2]]`}, {`[1,[2]]`}, {`[12]`}, {`[]`}, {`[[]]`}, {`{}`}, {`[{}]`},
		{`"1"`}, {`1`}, {`null`}, {`"null"`}, {`true`}, {`false`}, {`""`}, {`0`, `0.0`},
		{`"é/😀"`, `"\u00e9\/\ud83d\ude00"`},
		{`0.5`, `0.50`, `5E-1`},
		{`9223372036854775807`}, {`9223372036854775806`}, {`9007199254740993.0`}, {`9007199254740992.0`}, {`1e999`}, {`2e999`},
	}
	seen := map[uint64]string{}
	for _, group := range groups {
		hash := hashOf(t, group[0])
		if other, ok := seen[hash]; ok {
			t.Errorf("%s and %s hash alike", other, group[0])
		}
		seen[hash] = group[0]
		for _, same := range group[1:] {
			equal(t, same, hashOf(t, same), hash)
		}
	}
}

// randomJSON draws a value from shape, and its spacing and key order from style.
func randomJSON(shape, style *rand.Rand, depth int) string {
	kind := shape.IntN(4)
	if depth == 0 || kind == 0 {
		return []string{`1`, `2`, `"a"`, `"\n"`, `null`, `true`}[shape.IntN(6)]
	}
	parts, brackets := make([]string, shape.IntN(4)), "[]"
	for i := range parts {
		parts[i] = strings.Repeat(" ", style.IntN(2)) + randomJSON(shape, style, depth-1)
		if kind > 1 {
			parts[i] = fmt.Sprintf(`"k%d":%s`, i, parts[i])
		}
	}
	if kind > 1 {
		brackets = "{}"
		style.Shuffle(len(parts), func(i, j int) { parts[i], parts[j] = parts[j], parts[i] })
	}
	return brackets[:1] + strings.Join(parts, ",") + brackets[1:]
}

func TestRequestHashAgreesWithCanonicalJSON(t *testing.T) {
	shape, style := rand.New(rand.NewPCG(5, 6)), rand.New(rand.NewPCG(7, 8))
	byHash, byText := map[uint64]string{}, map[string]uint64{}
	for range 10_000 {
		text := randomJSON(shape, style, 3)
		canonical := jsontext.Value(text)
		must(t, canonical.Canonicalize())
		hash := hashOf(t, text)
		if other, ok := byHash[hash]; ok && other != string(canonical) {
			t.Fatalf("%s and %s hash alike", other, canonical)
		}
		if other, ok := byText[string(canonical)]; ok && other != hash {
			t.Fatalf("%s has two hashes", canonical)
		}
		byHash[hash], byText[string(canonical)] = string(canonical), hash
	}
}

func FuzzRequest(f *testing.F) {
	for _, seed := range []string{`{"custom_id":"a\n","method":"POST","url":"/v1/completions","body":{"prompt":"é"}}`, `{"custom_id":"a","body":{"a":[1.0,{}],"a":2}}`, `{"custom_id"`, `[1,]`, `{"a":}`, `{}}`, `{"custom_id":1.5,"\"":0,"input":[]}`} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		var p Parser
		req := p.Parse(jsonline.Line{Text: text})
		if !utf8.Valid(req.ID) {
			t.Fatalf("custom_id %q", req.ID)
		}
		if req.Fault != nil {
			return
		}
		var fields map[string]json.RawMessage
		var id string
		must(t, json.Unmarshal(p.Subtask(jsonline.Line{Text: text}, req).Payload, &fields))
		if req.bareURL == "" {
			must(t, json.Unmarshal(fields["custom_id"], &id))
			equal(t, "custom_id", string(req.ID), id)
		}
		if len(req.ID) == 0 || fields["url"][0] != '"' || fields["body"][0] != '{' {
			t.Fatalf("accepted with custom_id %q", req.ID)
		}
		respelled, err := jsontext.AppendFormat(nil, text, jsontext.ReorderRawObjects(true), jsontext.Multiline(true), jsontext.EscapeForHTML(true))
		must(t, err)
		equal(t, "hash when respelled", hashOf(t, string(respelled)), req.Hash)
	})
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}
