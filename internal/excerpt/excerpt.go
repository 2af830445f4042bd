// Package excerpt makes a user's text safe and short enough for a message.
package excerpt

import (
	"strconv"
	"unicode/utf8"
)

const mostBytes = 100

// Quote returns the start of a text in quotes, with dots after them if there is more. It cuts no character.
func Quote[Text ~string | ~[]byte](text Text) string {
	if len(text) <= mostBytes {
		return strconv.Quote(string(text))
	}
	cut := mostBytes
	for cut > mostBytes-utf8.UTFMax && !utf8.RuneStart(text[cut]) {
		cut--
	}
	return strconv.Quote(string(text[:cut])) + "..."
}
