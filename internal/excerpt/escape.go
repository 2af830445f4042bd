package excerpt

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Escape returns a text that cannot drive a terminal. It keeps line feeds and tabs. Other controls, and the
// marks that reorder text, become \uXXXX, so valid JSON keeps its meaning. Bytes that are not UTF-8 become \xXX.
func Escape(text string) string {
	var escaped strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		switch {
		case r == utf8.RuneError && size == 1:
			fmt.Fprintf(&escaped, `\x%02x`, text[0])
		case r != '\n' && r != '\t' && unicode.In(r, unicode.Cc, unicode.Bidi_Control, unicode.Zl, unicode.Zp):
			fmt.Fprintf(&escaped, `\u%04x`, r)
		default:
			escaped.WriteString(text[:size])
		}
		text = text[size:]
	}
	return escaped.String()
}

// Line is Escape for a text that must stay on one line.
func Line(text string) string {
	return strings.ReplaceAll(Escape(text), "\n", `\n`)
}
