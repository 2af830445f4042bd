package tokenizer

import (
	"strings"
	"testing"
)

func TestABadPairTemplateFailsOnlyPairs(t *testing.T) {
	const a, b = `{"Sequence":{"id":"A","type_id":0}}`, `{"Sequence":{"id":"B","type_id":1}}`
	for pair, want := range map[string]string{
		"":                    "each text once",
		a:                     "each text once",
		a + "," + b + "," + b: "each text once",
		b + "," + a:           "type 0 and then type 1",
		a + "," + strings.Replace(b, "1", "2", 1):                "type 0 and then type 1",
		a + "," + b + `,{"SpecialToken":{"id":"s","type_id":1}}`: `"s" without defining it`,
	} {
		post := `"post_processor":{"type":"TemplateProcessing","single":[` + a + `],"pair":[` + pair + `]}`
		tok := load(t, writeFiles(t, map[string]string{"tokenizer.json": strings.Replace(minimalFile, `"post_processor":null`, post, 1)}))
		encode(t, tok, "ab", true)
		if _, _, err := tok.EncodePair("a", "b", 10); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", pair, err, want)
		}
	}
}

func TestAPairNeedsRoomForText(t *testing.T) {
	if _, _, err := loadStyle(t, "roberta").EncodePair("a", "b", 4); err == nil || !strings.Contains(err.Error(), "no room") {
		t.Errorf("got %v", err)
	}
}
