package jinja

import (
	"regexp"
	"strconv"
	"strings"
	"sync"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

type tokenKind uint8

const (
	textToken   tokenKind = iota // outside the tags
	nameToken                    // a variable or a keyword
	symbolToken                  // an operator, or the start or end of a tag
	stringToken                  // with its escapes resolved
	integerToken
	floatToken
	endToken
)

type token struct {
	kind tokenKind
	text string
	line int
}

// is reports whether t is this keyword or symbol.
func (t token) is(text string) bool {
	return (t.kind == nameToken || t.kind == symbolToken) && t.text == text
}

type lexer struct {
	source string
	pos    int
	line   *int
	tokens []token
}

// lex splits source into tokens, without the comments and the white space that
// the tags strip. It keeps line up to date, for errors.
func lex(source string, line *int) []token {
	*line = 1
	if !utf8.ValidString(source) {
		panic(errorf("the template is not valid UTF-8"))
	}
	source = strings.ReplaceAll(strings.ReplaceAll(source, "\r\n", "\n"), "\r", "\n")
	l := lexer{source: strings.TrimSuffix(source, "\n"), line: line}
	for {
		start := findTag(l.rest())
		if start < 0 {
			l.emit(textToken, l.rest(), len(l.rest()))
			l.emit(endToken, "the end of the template", 0)
			return l.tokens
		}
		switch open := l.openTag(start); {
		case open == "{#":
			l.comment()
		case open == "{{":
			l.code(open, "}}")
		case !l.raw():
			l.code(open, "%}")
		}
	}
}

func findTag(s string) int {
	for i := range len(s) - 1 {
		if s[i] == '{' && (s[i+1] == '{' || s[i+1] == '%' || s[i+1] == '#') {
			return i
		}
	}
	return -1
}

func (l *lexer) rest() string { return l.source[l.pos:] }

func (l *lexer) advance(n int) {
	*l.line += strings.Count(l.rest()[:n], "\n")
	l.pos += n
}

func (l *lexer) emit(kind tokenKind, text string, length int) {
	if kind != textToken || text != "" {
		l.tokens = append(l.tokens, token{kind, text, *l.line})
	}
	l.advance(length)
}

func (l *lexer) skipSpace() { l.advance(len(l.rest()) - len(trimLeftSpace(l.rest()))) }

func signLength(s string) int {
	if strings.HasPrefix(s, "-") || strings.HasPrefix(s, "+") {
		return 1
	}
	return 0
}

// openTag emits the text before the tag at start, and passes the tag's opening and sign.
func (l *lexer) openTag(start int) string {
	text, open, after := l.rest()[:start], l.rest()[start:start+2], l.rest()[start+2:]
	switch sign := after[:signLength(after)]; {
	case sign == "-":
		text = strings.TrimRightFunc(text, isSpace)
	case sign == "" && open != "{{":
		lineStart := strings.LastIndexByte(text, '\n') + 1
		startsLine := lineStart > 0 || l.pos == 0 || l.source[l.pos-1] == '\n'
		if startsLine && trimLeftSpace(text[lineStart:]) == "" {
			text = text[:lineStart]
		}
	}
	l.emit(textToken, text, start+2+signLength(after))
	return open
}

// closeTag passes the end of a tag and the white space that it strips, if it comes next.
func (l *lexer) closeTag(end string) bool {
	sign := l.rest()[:signLength(l.rest())]
	if !strings.HasPrefix(l.rest()[len(sign):], end) || sign == "+" && end == "}}" {
		return false
	}
	l.advance(len(sign) + len(end))
	if sign == "-" {
		l.skipSpace()
	} else if sign == "" && end != "}}" && strings.HasPrefix(l.rest(), "\n") {
		l.advance(1)
	}
	return true
}

func (l *lexer) comment() {
	end := strings.Index(l.rest(), "#}")
	if end < 0 {
		panic(errorf("a comment is never closed"))
	}
	if end > 0 {
		end -= signLength(l.rest()[end-1:])
	}
	l.advance(end)
	l.closeTag("#}")
}

// afterWord returns what follows a word and the white space around it.
func afterWord(s, word string) (string, bool) {
	s, ok := strings.CutPrefix(trimLeftSpace(s), word)
	return trimLeftSpace(s), ok
}

// raw reads a raw block, if the tag that was just opened starts one.
func (l *lexer) raw() bool {
	after, ok := afterWord(l.rest(), "raw")
	switch {
	case ok && strings.HasPrefix(after, "%}"):
		after = after[2:]
	case ok && strings.HasPrefix(after, "-%}"):
		after = trimLeftSpace(after[3:])
	default:
		return false
	}
	l.advance(len(l.rest()) - len(after))
	for {
		if _, after, ok = strings.Cut(after, "{%"); !ok {
			panic(errorf("a raw block is never closed"))
		}
		if end, ok := afterWord(after[signLength(after):], "endraw"); ok && strings.HasPrefix(end[signLength(end):], "%}") {
			l.openTag(len(l.rest()) - len(after) - 2)
			l.advance(len(l.rest()) - len(end))
			return l.closeTag("%}")
		}
	}
}

// code reads the tokens of a tag. Inside brackets, nothing ends it.
func (l *lexer) code(open, end string) {
	l.emit(symbolToken, open, 0)
	brackets := 0
	for {
		l.skipSpace()
		if line := *l.line; brackets <= 0 && l.closeTag(end) {
			l.tokens = append(l.tokens, token{symbolToken, end, line})
			return
		}
		switch first, _ := utf8.DecodeRuneInString(l.rest()); {
		case l.rest() == "":
			panic(errorf("a tag is never closed with %s", end))
		case '0' <= first && first <= '9':
			l.number()
		case first == '_' || unicode.IsLetter(first):
			l.name()
		case first == '"' || first == '\'':
			l.string()
		default:
			l.symbol()
			switch first {
			case '(', '[', '{':
				brackets++
			case ')', ']', '}':
				brackets--
			}
		}
	}
}

var (
	floatPattern = sync.OnceValue(func() *regexp.Regexp {
		return regexp.MustCompile(`^(?i)\d(_?\d)*((\.\d(_?\d)*)?e[-+]?\d(_?\d)*|\.\d(_?\d)*)`)
	})
	integerPattern = sync.OnceValue(func() *regexp.Regexp {
		return regexp.MustCompile(`^(?i)(0b(_?[01])+|0o(_?[0-7])+|0x(_?[\da-f])+|[1-9](_?\d)*|0(_?0)*)`)
	})
)

// maxNumberLength bounds the text that is read as one number.
const maxNumberLength = 400

func (l *lexer) number() {
	window := l.rest()[:min(len(l.rest()), maxNumberLength)]
	kind, text := floatToken, ""
	if !strings.HasSuffix(l.source[:l.pos], ".") { // a.0.1 is two subscripts
		text = floatPattern().FindString(window)
	}
	if text == "" {
		kind, text = integerToken, integerPattern().FindString(window)
	}
	if len(text) > maxNumberLength/2 {
		panic(unsupported("a number of %d characters or more", len(text)))
	}
	l.emit(kind, strings.ReplaceAll(text, "_", ""), len(text))
}

func (l *lexer) name() {
	after := strings.TrimLeftFunc(l.rest(), func(c rune) bool {
		return c == '_' || unicode.In(c, unicode.L, unicode.Nd, unicode.Mn, unicode.Mc)
	})
	name := l.rest()[:len(l.rest())-len(after)]
	if !norm.NFKC.IsNormalString(name) { // Python would take it for its normal form, in some places
		panic(unsupported("the name %.40q, which is not in Unicode's NFKC form,", name))
	}
	l.emit(nameToken, name, len(name))
}

func (l *lexer) symbol() {
	for _, symbol := range []string{"**", "//", "==", "!=", "<=", ">="} {
		if strings.HasPrefix(l.rest(), symbol) {
			l.emit(symbolToken, symbol, 2)
			return
		}
	}
	if !strings.Contains("+-*/%~[](){}<>=.:|,", l.rest()[:1]) {
		panic(errorf("unexpected character %.1q", l.rest()))
	}
	l.emit(symbolToken, l.rest()[:1], 1)
}

func (l *lexer) string() {
	quote, s := l.rest()[0], l.rest()[1:]
	var text strings.Builder
	for s != "" {
		switch {
		case s[0] == quote:
			l.emit(stringToken, text.String(), len(l.rest())-len(s)+1)
			return
		case s[0] == '\\' && len(s) > 1:
			s = unescape(&text, s)
		default:
			text.WriteByte(s[0])
			s = s[1:]
		}
	}
	panic(errorf("a string is never closed"))
}

// unescape writes what the escape at the start of s stands for, and returns the rest.
func unescape(text *strings.Builder, s string) string {
	switch c := s[1]; {
	case c == '\n':
	case c == '\'' || c == '"':
		text.WriteByte(c)
	case '0' <= c && c <= '7':
		digits := s[1:min(len(s), 4)]
		digits = digits[:len(digits)-len(strings.TrimLeft(digits, "01234567"))]
		code, _ := strconv.ParseInt(digits, 8, 32)
		text.WriteRune(rune(code))
		return s[1+len(digits):]
	case strings.IndexByte(`\abfnrtvxuU`, c) >= 0:
		code, _, rest, err := strconv.UnquoteChar(s, 0)
		if err != nil {
			panic(unsupported("the escape at %.10q", s))
		}
		text.WriteRune(code)
		return rest
	case c == 'N' || c >= utf8.RuneSelf:
		panic(unsupported("the escape %.2q", s))
	default:
		text.WriteString(s[:2])
	}
	return s[2:]
}
