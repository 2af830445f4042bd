package grammar

import (
	"slices"
	"strings"
	"testing"
)

func TestNamesDoNotRepeat(t *testing.T) {
	// Tokens are parted by |, and ! marks the one that must be masked.
	for _, text := range []string{
		`{"|a|":|1|,"|a|!":`,
		`{"|ab|":|1|,"|a|!b":`,
		`{"|ab|":|1|,"|!ab":`,
		`{"|":|1|,"|!"`,
		`{"|a|":|1|,"|\u0061|!"`,
		`{"|\u0061|":|1|,"|a|!"`,
		`{"|é/|":|1|,"|\u00|E9\|!/"`,
		`{"|a/|":|1|,"|a|!\/"`,
		`{"|a|":|1|,|! "a"`,
		`{"|":|"|x|!",""`,
		`[|!{"a":1,"a"`,
		`{"|a|":|1|,|"b":{"a"|:|1|,"|\u0062|":|1|}|,"|\u0063|":|1|}`,
		`{"|a\"|":|[|{"|b|":|{}|}|,"|a|"|]|,"|a\"|!":`,
		`{"|a|":|{"|b|":|1|,"|b|!":`,
		`{"|a|":|{"|a|":|"|a|"|,"|b|":|[|"|b|"|,"|b|"|]|}|,"|b|":|1|,"|ab|":|"|{,|"|,"|a|b|c|":|2|}`,
	} {
		pieces := strings.Split(strings.ReplaceAll(text, "!", ""), "|")
		v := newVocabulary(t, tokensWith(pieces...))
		o := Output{Matcher: newMatcher(t, v, `true`)}
		for i, piece := range strings.Split(text, "|") {
			id := int32(specialToken + 1 + i)
			if slices.Contains(allowed(o.Mask()), id) == (piece[0] == '!') || !slices.Contains(allowed(o.Matcher.Mask()), id) || !o.Advance(id) {
				t.Fatalf("%s: wrong about token %d, %s", text, i, piece)
			}
		}
	}
}
