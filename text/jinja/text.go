package jinja

import (
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/cases"
	"golang.org/x/text/language"
)

// This file has Python's view of text: positions count characters, and one
// character may change case into several.

func isASCII(s string) bool {
	var all byte
	for i := range len(s) {
		all |= s[i]
	}
	return all < utf8.RuneSelf
}

func (r *renderer) characters(s string) int {
	r.scan(s)
	if isASCII(s) {
		return len(s)
	}
	r.spend(len(s) / 4)
	return utf8.RuneCountInString(s)
}

// offset returns where the character at position n starts, or the length of s.
func (r *renderer) offset(s string, n int) int {
	n = min(n, len(s))
	r.scan(s[:n])
	if isASCII(s[:n]) {
		return n
	}
	r.spend(n / 2)
	for i := range s {
		if n == 0 {
			return i
		}
		n--
	}
	return len(s)
}

func (r *renderer) substring(s string, start, stop int) string {
	s = s[r.offset(s, start):]
	return s[:r.offset(s, stop-start)]
}

// isSpace is Python's str.isspace, which counts four control characters that Go does not.
func isSpace(c rune) bool { return unicode.IsSpace(c) || 0x1c <= c && c <= 0x1f }

func trimLeftSpace(s string) string { return strings.TrimLeftFunc(s, isSpace) }

func isLower(c rune) bool { return unicode.IsLower(c) || unicode.Is(unicode.Other_Lowercase, c) }
func isUpper(c rune) bool { return unicode.IsUpper(c) || unicode.Is(unicode.Other_Uppercase, c) }
func isCased(c rune) bool { return isLower(c) || isUpper(c) || unicode.IsTitle(c) }

func isAlphanumeric(c rune) bool { return unicode.IsLetter(c) || unicode.IsNumber(c) }

// isCaseIgnorable is Unicode's Case_Ignorable: marks, modifiers, and the punctuation found inside words.
func isCaseIgnorable(c rune) bool {
	return unicode.In(c, unicode.Mn, unicode.Me, unicode.Cf, unicode.Lm, unicode.Sk) ||
		strings.ContainsRune("'.:\u00b7\u0387\u055f\u05f4\u2018\u2019\u2024\u2027\ufe13\ufe52\ufe55\uff07\uff0e\uff1a", c)
}

// classify pays for looking up each character of s in Unicode's tables.
func (r *renderer) classify(s string) { r.spend(1 + 2*len(s)) }

// recase pays for changing the case of s, and reports whether s is ASCII.
func (r *renderer) recase(s string) bool {
	r.decode(s)
	if isASCII(s) {
		r.allocate(1, len(s))
		return true
	}
	r.classify(s)
	r.allocate(2, len(s))
	return false
}

func (r *renderer) upper(s string) string {
	if r.recase(s) {
		return strings.ToUpper(s)
	}
	r.spend(4 * stepsPerObject)
	return cases.Upper(language.Und).String(s)
}

func (r *renderer) lower(s string) string { return r.lowerPart(s, 0, len(s)) }

// lowerPart lowers s[start:end]. A sigma has another form at the end of a word, so it looks at all of s.
func (r *renderer) lowerPart(s string, start, end int) string {
	if r.recase(s[start:end]) {
		return strings.ToLower(s[start:end])
	}
	ignorable := func(c rune) bool {
		r.spend(stepsPerObject)
		return isCaseIgnorable(c)
	}
	var lowered strings.Builder
	for i, c := range s[start:end] {
		switch c {
		case 'İ':
			lowered.WriteString("i\u0307")
			continue
		case 'Σ':
			before, _ := utf8.DecodeLastRuneInString(strings.TrimRightFunc(s[:start+i], ignorable))
			after, _ := utf8.DecodeRuneInString(strings.TrimLeftFunc(s[start+i+len("Σ"):], ignorable))
			if isCased(before) && !isCased(after) {
				c = 'ς'
			}
		}
		lowered.WriteRune(unicode.ToLower(c))
	}
	return lowered.String()
}

// capitalizePart gives s[start:end] a first character in title case, and lowers the rest.
func (r *renderer) capitalizePart(s string, start, end int) string {
	_, size := utf8.DecodeRuneInString(s[start:end])
	first := strings.ToUpper(s[start : start+size])
	if size > 1 {
		r.spend(8 * stepsPerObject)
		first = cases.Title(language.Und, cases.NoLower).String(s[start : start+size])
	}
	return r.concat(first, r.lowerPart(s, start+size, end))
}

func (r *renderer) capitalize(s string) string { return r.capitalizePart(s, 0, len(s)) }

// title is Python's str.title, for which a word ends at any character without a case.
func (r *renderer) title(s string) string {
	r.classify(s)
	w := r.newBuffer()
	start := 0
	for i, c := range s {
		if !isCased(c) {
			_, size := utf8.DecodeRuneInString(s[i:])
			r.spend(stepsPerObject)
			w.write(r.capitalizePart(s, start, i))
			w.write(s[i : i+size])
			start = i + size
		}
	}
	w.write(r.capitalizePart(s, start, len(s)))
	return w.String()
}

// hasOnlyCase reports whether s has characters of one case, and none of another.
func (r *renderer) hasOnlyCase(s string, wanted func(rune) bool) bool {
	r.classify(s)
	r.classify(s)
	return strings.ContainsFunc(s, wanted) && !strings.ContainsFunc(s, func(c rune) bool { return !wanted(c) && isCased(c) })
}

func isLineBreak(c rune) bool {
	return '\n' <= c && c <= '\r' || 0x1c <= c && c <= 0x1e || c == 0x85 || c == 0x2028 || c == 0x2029
}

func (r *renderer) lines(s string, keepEnds bool) []Value {
	r.decode(s)
	lines := r.newList(0)
	for s != "" {
		end := strings.IndexFunc(s, isLineBreak)
		if end < 0 {
			return r.push(lines, s)
		}
		_, size := utf8.DecodeRuneInString(s[end:])
		if strings.HasPrefix(s[end:], "\r\n") {
			size = 2
		}
		if keepEnds {
			end, size = end+size, 0
		}
		lines = r.push(lines, s[:end])
		s = s[end+size:]
	}
	return lines
}

// pad widens s with fill, on the side opposite to align, or on both for '^'.
func (r *renderer) pad(s string, width int, fill string, align byte) string {
	if width <= 0 {
		return s
	}
	left, right := max(width-r.characters(s), 0), 0
	switch align {
	case '<':
		left, right = 0, left
	case '^':
		left, right = left/2, left-left/2
	}
	return r.concat(r.concat(r.repeat(fill, left), s), r.repeat(fill, right))
}

// escape returns v's text as HTML.
func (r *renderer) escape(v Value) markup {
	if m, ok := v.(markup); ok {
		return m
	}
	s := r.str(v)
	for _, pair := range [][2]string{{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {`"`, "&#34;"}} {
		s = r.replace(s, pair[0], pair[1], -1)
	}
	return markup(s)
}

func (r *renderer) count(s, part string) int {
	if part == "" {
		return r.characters(s) + 1
	}
	r.search(s, part)
	n := strings.Count(s, part)
	r.spend(n)
	return n
}

// replace replaces at most limit matches, or all if limit is negative.
func (r *renderer) replace(s, old, replacement string, limit int) string {
	n := r.count(s, old)
	if limit >= 0 {
		n = min(n, limit)
	}
	if n == 0 {
		return s
	}
	r.search(s, old)
	r.spend(stepsPerObject + n)
	r.allocate(1, len(s))
	r.allocate(n, len(replacement))
	return strings.Replace(s, old, replacement, n)
}
