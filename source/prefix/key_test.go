package prefix_test

import (
	"strings"
	"testing"

	"lockstep/source/prefix"
	"lockstep/test/fixture"
)

func TestAffinityKey(t *testing.T) {
	chat := func(id, system, user string) uint64 {
		return prefix.AffinityKey(fixture.Line(id, map[string]any{
			"max_tokens": len(id), "messages": []map[string]string{{"role": "system", "content": system}, {"role": "user", "content": user}},
		}))
	}
	completion := func(prompt string) uint64 {
		return prefix.AffinityKey(fixture.Line("id", map[string]any{"prompt": prompt}))
	}
	one, other := strings.Repeat("one document ", 100), strings.Repeat("its opposite ", 100)
	for name, c := range map[string]struct {
		a, b    uint64
		related bool
	}{
		"a document as system prompt": {chat("a", one, "Why?"), chat("another", one, "And when was that?"), true},
		"a document and a question":   {chat("a", "Be brief.", one+"Why?"), chat("b", "Be brief.", one+"When?"), true},
		"only a short system prompt":  {chat("a", one[:200], one), chat("b", one[:200], other), false},
		"completions":                 {completion(one + "Why?"), completion(one + "When?"), true},
		"unlike completions":          {completion(one), completion(other), false},
		"short prompts":               {completion("the"), completion("the"), false},
	} {
		if related := c.a == c.b && c.a != 0; related != c.related {
			t.Errorf("%s: the keys are %x and %x", name, c.a, c.b)
		}
	}
}

func FuzzAffinityKey(f *testing.F) {
	f.Add(fixture.Line("id", map[string]any{"prompt": strings.Repeat("a", 254)}))
	f.Add([]byte(`{"body":{"messages":[` + strings.Repeat("[", 300)))
	f.Fuzz(func(t *testing.T, payload []byte) {
		if key := prefix.AffinityKey(payload); key != 0 && len(payload) < 256 {
			t.Fatalf("a short payload has the key %x", key)
		}
	})
}
