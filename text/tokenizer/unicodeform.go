package tokenizer

import (
	"cmp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

// A unicodeForm normalizes as the tokenizers library does, which differs from
// x/text in two ways. Its tables are older, so newer characters are left alone.
// And it does not break up runs of more than 30 combining marks with U+034F.
type unicodeForm struct{ form, decomposed norm.Form }

func (f unicodeForm) apply(text string) string {
	if f.form.QuickSpanString(text) == len(text) {
		return text
	}
	out := make([]byte, 0, len(text))
	start := 0
	for i, r := range text {
		if r >= utf8.RuneSelf && unicode.Is(unnormalized, r) {
			out = utf8.AppendRune(f.appendKnown(out, text[start:i]), r)
			start = i + utf8.RuneLen(r)
		}
	}
	return string(f.appendKnown(out, text[start:]))
}

// appendKnown normalizes text whose characters both libraries know.
func (f unicodeForm) appendKnown(out []byte, text string) []byte {
	const joiner = "\u034f"
	if s := f.form.String(text); !strings.Contains(s, joiner) {
		return append(out, s...)
	}
	chars := f.decompose(text)
	if f.form != f.decomposed {
		chars = compose(chars)
	}
	for _, c := range chars {
		out = utf8.AppendRune(out, c.r)
	}
	return out
}

// A classedRune carries its canonical combining class, which is 0 for a starter.
type classedRune struct {
	r     rune
	class uint8
}

func (f unicodeForm) decompose(text string) []classedRune {
	var chars []classedRune
	for _, whole := range text {
		for _, r := range f.decomposed.String(string(whole)) {
			chars = append(chars, classedRune{r, norm.NFD.PropertiesString(string(r)).CCC()})
		}
	}
	for start := 0; start < len(chars); {
		end := start
		for end < len(chars) && chars[end].class != 0 {
			end++
		}
		slices.SortStableFunc(chars[start:end], func(a, b classedRune) int { return cmp.Compare(a.class, b.class) })
		start = end + 1
	}
	return chars
}

// compose is the canonical composition algorithm of Unicode Annex 15, in place.
func compose(chars []classedRune) []classedRune {
	out, starter := chars[:0], none
	for _, c := range chars {
		if last := len(out) - 1; starter != none && (last == starter || out[last].class < c.class) {
			pair := norm.NFC.String(string(out[starter].r) + string(c.r))
			if r, size := utf8.DecodeRuneInString(pair); size == len(pair) {
				out[starter].r = r
				continue
			}
		}
		if c.class == 0 {
			starter = len(out)
		}
		out = append(out, c)
	}
	return out
}
