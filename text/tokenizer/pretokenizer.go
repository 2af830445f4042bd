package tokenizer

import (
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

// A preTokenizer cuts text into words, across which tokens never reach.
type preTokenizer struct {
	splitters      []splitter
	byteLevel      bool // the model is to read words as bytes
	removes        bool // some text never reaches the model
	replacesSpaces bool
}

// A splitter passes the parts of a piece to next.
type splitter func(p piece, next sink) error

// chain returns a sink that runs pieces through the splitters and into last.
func chain(splitters []splitter, last sink) sink {
	for _, split := range slices.Backward(splitters) {
		next := last
		last = func(p piece) error { return split(p, next) }
	}
	return last
}

func parsePreTokenizer(stage gjson.Result) (preTokenizer, error) {
	var pre preTokenizer
	for _, step := range steps(stage, "pretokenizers") {
		if err := pre.add(step); err != nil {
			return preTokenizer{}, err
		}
	}
	return pre, nil
}

func (pre *preTokenizer) add(step gjson.Result) error {
	kind := step.Get("type").Str
	if pre.byteLevel {
		return unsupported("pre-tokenizer", kind+" after ByteLevel", "ByteLevel last")
	}
	switch kind {
	case "ByteLevel":
		pre.byteLevel = true
		if flag(step, "add_prefix_space", true) {
			pre.splitters = append(pre.splitters, prefixSpace)
		}
		if flag(step, "use_regex", true) {
			pre.splitters = append(pre.splitters, splitOn(scanned(scanGPT2), isolated, false))
		}
	case "BertPreTokenizer":
		pre.removes, pre.splitters = true, append(pre.splitters, splitBert)
	case "WhitespaceSplit":
		pre.removes, pre.splitters = true, append(pre.splitters, splitOn(spaceChars, removed, false))
	case "Digits":
		how := contiguous
		if flag(step, "individual_digits", false) {
			how = isolated
		}
		pre.splitters = append(pre.splitters, splitOn(numericChars, how, false))
	case "Split":
		return pre.addSplit(step)
	case "Metaspace":
		return pre.addMetaspace(step)
	default:
		return unsupported("pre-tokenizer", kind, "BertPreTokenizer, ByteLevel, Digits, Metaspace, Split or WhitespaceSplit")
	}
	return nil
}

func prefixSpace(p piece, next sink) error {
	if p.text[0] != ' ' {
		p.text = " " + p.text
	}
	return next(p)
}

func (pre *preTokenizer) addSplit(step gjson.Result) error {
	find, err := parsePattern(step.Get("pattern"))
	if err != nil {
		return err
	}
	how, err := parseBehavior(step.Get("behavior").Str)
	if err != nil {
		return err
	}
	pre.removes = pre.removes || how == removed
	pre.splitters = append(pre.splitters, splitOn(find, how, flag(step, "invert", false)))
	return nil
}

func (pre *preTokenizer) addMetaspace(step gjson.Result) error {
	mark, scheme, err := parseMetaspace(step)
	if err != nil {
		return err
	}
	pre.replacesSpaces = true
	pre.splitters = append(pre.splitters, func(p piece, next sink) error {
		p.text = strings.ReplaceAll(p.text, " ", mark)
		if (scheme == "always" || scheme == "first" && p.first) && !strings.HasPrefix(p.text, mark) {
			p.text = mark + p.text
		}
		return next(p)
	})
	if flag(step, "split", true) {
		pre.splitters = append(pre.splitters, splitOn(literal(mark), mergedWithNext, false))
	}
	return nil
}

// parseMetaspace returns the character that stands for a space, and to which
// pieces one is prepended: "always", "first" or "never".
func parseMetaspace(step gjson.Result) (mark, scheme string, err error) {
	mark, scheme = step.Get("replacement").Str, step.Get("prepend_scheme").Str
	if utf8.RuneCountInString(mark) != 1 {
		return "", "", fmt.Errorf("the Metaspace replacement %q must be one character", mark)
	}
	switch {
	case !flag(step, "add_prefix_space", true):
		return mark, "never", nil
	case scheme == "":
		return mark, "always", nil
	case scheme == "always" || scheme == "first" || scheme == "never":
		return mark, scheme, nil
	}
	return "", "", unsupported("Metaspace prepend_scheme", scheme, "always, first or never")
}
