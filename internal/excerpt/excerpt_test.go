package excerpt

import (
	"strings"
	"testing"
)

func TestQuote(t *testing.T) {
	long := strings.Repeat("a", mostBytes-1)
	for text, want := range map[string]string{
		"a\n\xff":   `"a\n\xff"`,
		long + "b":  `"` + long + `b"`,
		long + "bc": `"` + long + `b"...`,
		long + "é":  `"` + long + `"...`,
	} {
		if got := Quote(text); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
