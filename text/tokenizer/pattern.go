package tokenizer

import (
	"fmt"
	"regexp"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/dlclark/regexp2/v2"
	"github.com/tidwall/gjson"
)

// A pattern reports the byte ranges of its matches in text, left to right.
type pattern func(text string, match func(start, end int)) error

func parsePattern(spec gjson.Result) (pattern, error) {
	if s := spec.Get("String").Str; s != "" {
		return literal(s), nil
	}
	switch expr := spec.Get("Regex").Str; expr {
	case "":
		return nil, unsupported("Split pattern", spec.Raw, "a String or Regex pattern")
	case gpt2Regex:
		return scanned(scanGPT2), nil
	case llama3Regex:
		return scanned(func(s string) int { return scanLlama3(s, 3) }), nil
	case qwen2Regex:
		return scanned(func(s string) int { return scanLlama3(s, 1) }), nil
	default:
		return compileRegex(expr)
	}
}

func literal(s string) pattern {
	return func(text string, match func(start, end int)) error {
		for from := 0; ; {
			i := strings.Index(text[from:], s)
			if i < 0 {
				return nil
			}
			match(from+i, from+i+len(s))
			from += i + len(s)
		}
	}
}

func numericChars(text string, match func(start, end int)) error {
	for i, r := range text {
		if isNumeric(r) {
			match(i, i+utf8.RuneLen(r))
		}
	}
	return nil
}

func spaceChars(text string, match func(start, end int)) error {
	for i, r := range text {
		if unicode.IsSpace(r) {
			match(i, i+utf8.RuneLen(r))
		}
	}
	return nil
}

// scanned makes a pattern of a function that gives the length of the match at
// the start of any non-empty text.
func scanned(scan func(string) int) pattern {
	return func(text string, match func(start, end int)) error {
		for start := 0; start < len(text); {
			end := start + scan(text[start:])
			match(start, end)
			start = end
		}
		return nil
	}
}

// maxSplitTime stops a pattern that backtracks, as \s+$ does over a long run of spaces.
var maxSplitTime = 5 * time.Second

// compileRegex serves the patterns that have no scanner. They are written for
// Oniguruma, where ^ and $ match at every line. Constructs that regexp2 accepts
// with another meaning are refused: class intersections, POSIX classes, the m
// flag, \h, and an interval followed by +. Only Kimi's kind of intersection,
// of some properties without others, is respelled as a subtraction.
func compileRegex(expr string) (pattern, error) {
	const properties = `((?:\\p\{\w+\})+)`
	expr = regexp.MustCompile(`\[`+properties+`&&\[\^`+properties+`\]\]`).ReplaceAllString(expr, "[$1-[$2]]")
	foreign := regexp.MustCompile(`&&|\[:\^?[a-z]+:\]|\(\?[a-z]*m|\\[hH]|\{[0-9,]+\}\+|\{,[0-9]+\}`)
	if construct := foreign.FindString(expr); construct != "" {
		return nil, unsupported("Split regex syntax", construct, "a pattern without it")
	}
	re, err := regexp2.Compile(expr, regexp2.Multiline, regexp2.OptionMaxBacktrackingStackSize(-1))
	if err != nil {
		return nil, fmt.Errorf("the Split regex is not supported: %w", err)
	}
	re.MatchTimeout = maxSplitTime
	return func(text string, match func(start, end int)) error {
		runes := []rune(text)
		for i, r := range runes {
			runes[i] = knownToGo(r)
		}
		index, offset := 0, 0
		offsetOf := func(target int) int {
			for ; index < target; index++ {
				_, size := utf8.DecodeRuneInString(text[offset:])
				offset += size
			}
			return offset
		}
		err := re.FindRunesMatches(runes, 0, func(m regexp2.MatchView) bool {
			start, length, _ := m.GroupRange(0)
			match(offsetOf(start), offsetOf(start+length))
			return true
		})
		if err != nil {
			// The library's error quotes all of the text.
			return fmt.Errorf("the tokenizer's split pattern did not get through the text in %v; shorten its longest runs of one kind of character", maxSplitTime)
		}
		return nil
	}, nil
}
