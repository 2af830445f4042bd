package tokenizer

import (
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/tidwall/gjson"
	"golang.org/x/text/unicode/norm"
)

// A normalizer rewrites text before it is split.
type normalizer []normalizerStep

type normalizerStep struct {
	apply  func(string) string
	shrink int  // at most this many bytes become one; 0 if there is no limit
	prefix bool // it only prepends
}

func (n normalizer) apply(text string) string {
	for _, step := range n {
		text = step.apply(text)
	}
	return text
}

func (n normalizer) withoutPrefix() normalizer {
	return slices.DeleteFunc(slices.Clone(n), func(step normalizerStep) bool { return step.prefix })
}

func parseNormalizer(stage gjson.Result) (normalizer, error) {
	var n normalizer
	for _, step := range steps(stage, "normalizers") {
		switch kind := step.Get("type").Str; kind {
		case "NFC":
			// The worst case is U+1FBE U+0308 U+0301: seven bytes become two.
			n = append(n, normalizerStep{apply: unicodeForm{norm.NFC, norm.NFD}.apply, shrink: 4})
		case "NFD":
			n = append(n, normalizerStep{apply: unicodeForm{norm.NFD, norm.NFD}.apply, shrink: 4})
		case "NFKC":
			n = append(n, normalizerStep{apply: unicodeForm{norm.NFKC, norm.NFKD}.apply})
		case "NFKD":
			n = append(n, normalizerStep{apply: unicodeForm{norm.NFKD, norm.NFKD}.apply})
		case "BertNormalizer":
			n = append(n, bertNormalizer(step)...)
		case "Prepend":
			n = append(n, prependStep(step.Get("prepend").Str))
		case "Lowercase":
			n = append(n, normalizerStep{apply: lowercase})
		case "StripAccents":
			n = append(n, normalizerStep{apply: dropMarks})
		case "Strip":
			n = append(n, stripStep(flag(step, "strip_left", true), flag(step, "strip_right", true)))
		case "Precompiled":
			table, err := parseCharsmap(step.Get("precompiled_charsmap").Str)
			if err != nil {
				return nil, err
			}
			n = append(n, normalizerStep{apply: table.apply})
		case "Replace":
			replace, err := parseReplaceStep(step)
			if err != nil {
				return nil, err
			}
			n = append(n, replace)
		default:
			return nil, unsupported("normalizer", kind, "BertNormalizer, Lowercase, NFC, NFD, NFKC, NFKD, Precompiled, Prepend, Replace, Strip or StripAccents")
		}
	}
	return n, nil
}

func prependStep(prefix string) normalizerStep {
	return normalizerStep{shrink: 1, prefix: true, apply: func(text string) string {
		if text == "" {
			return ""
		}
		return prefix + text
	}}
}

func dropMarks(text string) string {
	return strings.Map(func(r rune) rune {
		if r >= utf8.RuneSelf && unicode.Is(combiningMarks, r) {
			return -1
		}
		return r
	}, text)
}

func stripStep(left, right bool) normalizerStep {
	return normalizerStep{apply: func(text string) string {
		if left {
			text = strings.TrimLeftFunc(text, unicode.IsSpace)
		}
		if right {
			text = strings.TrimRightFunc(text, unicode.IsSpace)
		}
		return text
	}}
}

// runsRegex matches the regular expressions that a Replace may have: alternatives that are each a character, \s or
// a list of characters, perhaps repeated. Go's engine runs those in linear time, and reads them as Oniguruma does.
var runsRegex = func() *regexp.Regexp {
	const char = `(?:\\[nrt]|[^\\\[\](){}.*+?|^$&-])`
	const run = `(?:` + char + `|\\s|\[` + char + `+\])(?:\+|\{[1-9],\})?`
	return regexp.MustCompile(`^` + run + `(?:\|` + run + `)*$`)
}()

func parseReplaceStep(step gjson.Result) (normalizerStep, error) {
	expr := step.Get("pattern.Regex").Str
	if expr == "" {
		from, to, err := parseReplace("normalizer", step)
		return replaceStep(from, to), err
	}
	// Go's \s is only ASCII.
	re, err := regexp.Compile(strings.ReplaceAll(expr, `\s`, `[\t-\r\x{85}\p{Z}]`))
	if err != nil || !runsRegex.MatchString(expr) {
		return normalizerStep{}, unsupported("normalizer Replace with Regex", expr, `a String, or a Regex for runs of characters, such as " {2,}"`)
	}
	to := step.Get("content").Str
	return normalizerStep{apply: func(text string) string { return re.ReplaceAllLiteralString(text, to) }}, nil
}

func replaceStep(from, to string) normalizerStep {
	step := normalizerStep{apply: func(text string) string { return strings.ReplaceAll(text, from, to) }}
	if to != "" {
		step.shrink = (len(from) + len(to) - 1) / len(to)
	}
	return step
}

func parseReplace(stage string, step gjson.Result) (from, to string, err error) {
	if from = step.Get("pattern.String").Str; from == "" {
		return "", "", unsupported(stage+" Replace with pattern", step.Get("pattern").Raw, "a String pattern")
	}
	return from, step.Get("content").Str, nil
}
