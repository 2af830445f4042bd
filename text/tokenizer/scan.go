package tokenizer

import (
	"strings"
	"unicode/utf8"
)

// The split patterns of the major families. Scanning them directly is faster than
// a regex engine, linear by construction, and free of Go's Unicode version.
const (
	gpt2Regex   = `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`
	llama3Regex = `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`
	qwen2Regex  = `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`
)

// scanGPT2 returns the length of gpt2Regex's match at the start of s.
func scanGPT2(s string) int {
	if n := contraction(s, false); n > 0 {
		return n
	}
	start := optionalSpace(s)
	if c, _ := classAt(s, start); c != space {
		return skip(s, start, c)
	}
	return spareLastSpace(s, skip(s, 0, space))
}

// scanLlama3 returns the length of the match at the start of s of llama3Regex, or
// of qwen2Regex: they differ only in how many digits stay together.
func scanLlama3(s string, maxDigits int) int {
	if n := contraction(s, true); n > 0 {
		return n
	}
	first, end := classAt(s, 0)
	if first == number {
		for range maxDigits - 1 {
			if c, next := classAt(s, end); c == number {
				end = next
			}
		}
		return end
	}
	if second, _ := classAt(s, end); first == letter || second == letter && s[0] != '\r' && s[0] != '\n' {
		return skip(s, end, letter)
	}
	if c, next := classAt(s, optionalSpace(s)); c == other {
		return len(s) - len(strings.TrimLeft(s[skip(s, next, other):], "\r\n"))
	}
	end = skip(s, 0, space)
	if i := strings.LastIndexAny(s[:end], "\r\n"); i >= 0 {
		return i + 1
	}
	return spareLastSpace(s, end)
}

// contraction returns the length of the 's, 'll or the like that s starts with, or 0.
func contraction(s string, anyCase bool) int {
	if s[0] != '\'' {
		return 0
	}
	if anyCase && strings.HasPrefix(s, "'ſ") { // the long s folds to s
		return len("'ſ")
	}
	for _, c := range [...]string{"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"} {
		if head := s[:min(len(s), len(c))]; head == c || anyCase && strings.EqualFold(head, c) {
			return len(c)
		}
	}
	return 0
}

func optionalSpace(s string) int {
	if s[0] == ' ' {
		return 1
	}
	return 0
}

// spareLastSpace is \s+(?!\S)|\s+ on the whitespace s[:end]: the last character
// goes with the word that follows, unless it is the only one.
func spareLastSpace(s string, end int) int {
	if _, size := utf8.DecodeLastRuneInString(s[:end]); end < len(s) && size < end {
		return end - size
	}
	return end
}

// classAt returns the class and the end of the character at i. The end of s
// counts as space.
func classAt(s string, i int) (class, int) {
	if i == len(s) {
		return space, i
	}
	r, size := utf8.DecodeRuneInString(s[i:])
	return classOf(r), i + size
}

// skip returns the end of the run of class c that starts at i.
func skip(s string, i int, c class) int {
	for n, r := range s[i:] {
		if classOf(r) != c {
			return i + n
		}
	}
	return len(s)
}
