package tokenizer

import (
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/tidwall/gjson"
	"golang.org/x/text/unicode/norm"
)

// bertNormalizer returns the steps that a BertNormalizer's options turn on.
func bertNormalizer(options gjson.Result) (n normalizer) {
	add := func(on bool, apply func(string) string) {
		if on {
			n = append(n, normalizerStep{apply: apply})
		}
	}
	lower := flag(options, "lowercase", true)
	add(flag(options, "clean_text", true), cleanText)
	add(flag(options, "handle_chinese_chars", true), padIdeographs)
	add(flag(options, "strip_accents", lower), stripAccents)
	add(lower, lowercase)
	return n
}

// cleanText drops control characters and turns white space into spaces.
func cleanText(text string) string {
	return strings.Map(func(r rune) rune {
		switch {
		case r == '\t' || r == '\n' || r == '\r':
			return ' '
		case r < ' ' || r == 0x7f || r >= utf8.RuneSelf && unicode.Is(bertControls, r):
			return -1
		case unicode.IsSpace(r):
			return ' '
		}
		return r
	}, text)
}

func padIdeographs(text string) string {
	var out []byte
	done := 0
	for i, r := range text {
		if r >= utf8.RuneSelf && unicode.Is(bertIdeographs, r) {
			out = append(append(out, text[done:i]...), ' ')
			out, done = append(utf8.AppendRune(out, r), ' '), i+utf8.RuneLen(r)
		}
	}
	if out == nil {
		return text
	}
	return string(out) + text[done:]
}

func stripAccents(text string) string {
	return strings.Map(func(r rune) rune {
		if r >= utf8.RuneSelf && unicode.Is(bertAccents, r) {
			return -1
		}
		return r
	}, unicodeForm{norm.NFD, norm.NFD}.apply(text))
}

// lowercase maps each character alone, so a final sigma is not special. Only the
// dotted capital I becomes two.
func lowercase(text string) string {
	return strings.Map(func(r rune) rune {
		if r < utf8.RuneSelf {
			return unicode.ToLower(r)
		}
		return recentCases.ToLower(r)
	}, strings.ReplaceAll(text, "\u0130", "i\u0307"))
}

// splitBert drops white space and makes a word of each punctuation mark.
func splitBert(p piece, next sink) error {
	start := 0
	for i, r := range p.text {
		isSpace := unicode.IsSpace(r)
		if !isSpace && !isBertPunctuation(r) {
			continue
		}
		if start < i {
			if err := next(p.slice(start, i)); err != nil {
				return err
			}
		}
		if start = i + utf8.RuneLen(r); !isSpace {
			if err := next(p.slice(i, start)); err != nil {
				return err
			}
		}
	}
	if start < len(p.text) {
		return next(p.slice(start, len(p.text)))
	}
	return nil
}

// isBertPunctuation counts ASCII's symbols, such as $ and +, as punctuation.
func isBertPunctuation(r rune) bool {
	if r < utf8.RuneSelf {
		return ' ' < r && r < 0x7f && classOf(r) == other
	}
	return unicode.Is(bertPunctuation, r)
}

// A wordPieceDecoder puts a space before each token that starts a word.
type wordPieceDecoder struct {
	prefix  string
	cleanup bool // it drops the space before some punctuation and contractions
}

// spell returns how a token reads in the middle of a text and at its start.
func (w *wordPieceDecoder) spell(name string) (middle, opening string) {
	middle, continues := strings.CutPrefix(name, w.prefix)
	if !continues {
		middle = " " + name
	}
	return w.clean(middle), w.clean(name)
}

func (w *wordPieceDecoder) clean(text string) string {
	if !w.cleanup || !strings.Contains(text, " ") {
		return text
	}
	for _, pair := range [...][2]string{
		{" .", "."}, {" ?", "?"}, {" !", "!"}, {" ,", ","}, {" ' ", "'"}, {" n't", "n't"},
		{" 'm", "'m"}, {" do not", " don't"}, {" 's", "'s"}, {" 've", "'ve"}, {" 're", "'re"},
	} {
		text = strings.ReplaceAll(text, pair[0], pair[1])
	}
	return text
}
