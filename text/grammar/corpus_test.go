package grammar

import (
	"flag"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/tidwall/gjson"
)

var corpus = flag.String("schemas", "", `a file of lines such as {"name": "a", "schema": {...}}, for TestCorpus`)

// TestCorpus reports how many of a file's schemas are accepted, and checks random outputs of each.
func TestCorpus(t *testing.T) {
	if *corpus == "" {
		t.Skip("needs -schemas")
	}
	data, err := os.ReadFile(*corpus)
	if err != nil {
		t.Fatal(err)
	}
	v, rng := newVocabulary(t, awkwardTokens()), rand.New(rand.NewPCG(21, 22))
	var total, accepted, checked int
	gjson.ForEachLine(string(data), func(line gjson.Result) bool {
		name, schema := line.Get("name").Str, line.Get("schema").Raw
		total++
		if _, err := v.NewMatcher(t.Context(), schema); err != nil {
			t.Logf("%s: %v", name, err)
			return true
		}
		accepted++
		if checkSchema(t, v, rng, schema, 5000) {
			checked++
		}
		return true
	})
	t.Logf("%d of %d schemas are accepted; the validator could read %d of those, and passed their outputs", accepted, total, checked)
}
