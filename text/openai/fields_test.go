package openai

import (
	"encoding/json"
	"reflect"
	"testing"

	"github.com/go-json-experiment/json/jsontext"
)

// FuzzValuesAreReadAsEncodingJSONDoes puts one JSON value in the place of each kind of field.
func FuzzValuesAreReadAsEncodingJSONDoes(f *testing.F) {
	for _, seed := range []string{
		`"\\"`, `"\\\"\\\\"`, `"a\u0000\/\b\ud83d\uDE00é"`, `true`, `-0`, `2E-1`, `1e-999`, `9223372036854775807`, `9223372036854775808`,
		"[ 1 ,\t-0\n]", `[2147483648]`, `[1.0]`, `[1,null]`, `[ ]`, `["]\\",[1], "[\""]`, `[[1],[ ],null]`, `{"a":"}"}`,
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var v any
		const most = 9000 // bytes, which keeps the line within the limit on nesting
		if len(text) > most || !jsontext.Value(text).IsValid() || json.Unmarshal([]byte(text), &v) != nil || v == nil {
			return
		}
		field := func() *fields {
			l, failure := readLine([]byte(completion(`"before":` + text + `,"\u0076":` + text + `,"after":1`)))
			if failure != nil || len(l.body.left) != 3 {
				t.Fatalf("%s gave %v and %v", text, l.body, failure)
			}
			return l.body
		}
		sameAs(t, text, read[string](field(), "v", ""))
		sameAs(t, text, read[float64](field(), "v", ""))
		sameAs(t, text, read[bool](field(), "v", ""))
		if exact := new(int64); json.Unmarshal([]byte(text), exact) == nil {
			sameAs(t, text, field().seed("v"))
		}
		b := field()
		got := b.prompts("v", maxInputs)
		if want, ok := promptsIn([]byte(text), true); ok != (b.failure == nil) || ok && !reflect.DeepEqual(got, want) {
			t.Errorf("%s gave the prompts %v (%v), not %v", text, got, b.failure, want)
		}
	})
}

func sameAs[T comparable](t *testing.T, text string, got *T) {
	t.Helper()
	var want T
	if err := json.Unmarshal([]byte(text), &want); (err == nil) != (got != nil) || got != nil && *got != want {
		t.Errorf("%s gave the %T %v, not %v (%v)", text, want, value(got), want, err)
	}
}

func promptsIn(text []byte, outermost bool) (prompts []Prompt, ok bool) {
	var one *string
	if json.Unmarshal(text, &one) == nil {
		return []Prompt{{Text: value(one)}}, one != nil
	}
	var ids []*int32
	if json.Unmarshal(text, &ids) == nil {
		tokens := []int32{}
		for _, id := range ids {
			if id == nil {
				return nil, false
			}
			tokens = append(tokens, *id)
		}
		return []Prompt{{Tokens: tokens}}, true
	}
	var items []json.RawMessage
	if !outermost || json.Unmarshal(text, &items) != nil {
		return nil, false
	}
	for _, item := range items {
		more, ok := promptsIn(item, false)
		if prompts = append(prompts, more...); !ok {
			return nil, false
		}
	}
	return prompts, true
}
