package tokenizer

import (
	"slices"
	"strings"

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
		case "Replace":
			from, to, err := parseReplace("normalizer", step)
			if err != nil {
				return nil, err
			}
			n = append(n, replaceStep(from, to))
		default:
			return nil, unsupported("normalizer", kind, "BertNormalizer, NFC, NFD, NFKC, NFKD, Prepend or Replace")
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
