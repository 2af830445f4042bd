package tokenizer

import (
	"cmp"
	"sync"
	"unicode"
	"unicode/utf8"
)

// A class is one of the four kinds of character that split patterns tell apart.
type class uint8

const (
	other  class = iota
	letter       // \p{L}
	number       // \p{N}
	space        // \s
)

// classOf follows the Unicode version of the tokenizers library's regex engine.
func classOf(r rune) class {
	switch {
	case 'a' <= r|0x20 && r|0x20 <= 'z':
		return letter
	case '0' <= r && r <= '9':
		return number
	case r == ' ' || '\t' <= r && r <= '\r':
		return space
	case r < utf8.RuneSelf:
		return other
	case unicode.Is(regexLetters, r):
		return letter
	case unicode.Is(regexNumbers, r):
		return number
	case unicode.IsSpace(r):
		return space
	}
	return other
}

// isNumeric is the test of the Digits pre-tokenizer, which follows the Unicode
// version of Rust's standard library.
func isNumeric(r rune) bool {
	if r < utf8.RuneSelf {
		return '0' <= r && r <= '9'
	}
	return unicode.Is(numerics, r)
}

// isWord is \w as Unicode defines it.
func isWord(r rune) bool {
	return classOf(r) == letter || unicode.In(knownToGo(r), unicode.M, unicode.Nd, unicode.Nl, unicode.Pc, unicode.Other_Alphabetic, unicode.Join_Control)
}

// A categoryRange is some characters of one general category.
type categoryRange struct {
	lo, hi   rune
	category string
}

// standIns gives each character whose category Go's Unicode tables do not know the nearest one below it
// that has that category. That is nearly always of the same script too.
var standIns = sync.OnceValue(func() map[rune]rune {
	all := map[rune]rune{}
	for _, recent := range recentCategories {
		table, old := unicode.Categories[recent.category], recent.lo
		for old > 0 && (!unicode.Is(table, old) || all[old] != 0) {
			old--
		}
		for r := recent.lo; r <= recent.hi; r++ {
			if !unicode.Is(table, r) {
				all[r] = old
			}
		}
	}
	return all
})

// knownToGo replaces a character that is newer than Go's Unicode tables, which regexp2 uses, by an old one of its category.
func knownToGo(r rune) rune {
	if r < recentCategories[0].lo {
		return r
	}
	return cmp.Or(standIns()[r], r)
}
