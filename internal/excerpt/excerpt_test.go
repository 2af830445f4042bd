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

func TestEscape(t *testing.T) {
	for text, want := range map[string]string{
		"café \ufffd 👩\u200d🔬\n\tnext": "café \ufffd 👩\u200d🔬\n\tnext",
		"\x1b[2J\r\x00\x7f":            `\u001b[2J\u000d\u0000\u007f`,
		"\u009b2J\x9b":                 `\u009b2J\x9b`,
		"\u202eabc\u2028":              `\u202eabc\u2028`,
	} {
		if got := Escape(text); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	if got := Line("a\nb\u009b"); got != `a\nb\u009b` {
		t.Errorf("got %q", got)
	}
}
