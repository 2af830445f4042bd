package jinja

import (
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

// stringMethods holds every public method of Python's str. The tables of this
// package are filled by init, since their functions refer back to them.
var stringMethods map[string]filter

func init() {
	stringMethods = map[string]filter{}
	for name, m := range map[string]func(*renderer, string, arguments) Value{
		"strip": strip, "lstrip": strip, "rstrip": strip,
		"startswith": hasAffix, "endswith": hasAffix,
		"removeprefix": removeAffix, "removesuffix": removeAffix,
		"split": split, "rsplit": split,
		"partition": partition, "rpartition": partition,
		"find": find, "rfind": find, "index": find, "rindex": find, "count": find,
		"ljust": justify, "rjust": justify, "center": justify,
		"zfill":      zeroFill,
		"splitlines": splitLines,
		"join":       joinMethod,
		"replace":    replaceMethod,
		"format":     formatMethod,
		"upper":      plainMethod((*renderer).upper),
		"lower":      plainMethod((*renderer).lower),
		"title":      plainMethod((*renderer).title),
		"capitalize": plainMethod((*renderer).capitalize),
		"islower":    plainMethod(func(r *renderer, s string) bool { return r.hasOnlyCase(s, isLower) }),
		"isupper":    plainMethod(func(r *renderer, s string) bool { return r.hasOnlyCase(s, isUpper) }),
		"isascii":    plainMethod(func(r *renderer, s string) bool { return r.characters(s) == len(s) }),
		"isspace":    allAre(isSpace),
		"isalpha":    allAre(unicode.IsLetter),
		"isalnum":    allAre(isAlphanumeric),
		"isdecimal":  allAre(unicode.IsDigit),
		"isdigit":    allAre(isDigit),
	} {
		stringMethods[name] = func(r *renderer, v Value, a arguments) Value {
			s, _ := asString(v)
			return m(r, s, a)
		}
	}
	for name := range strings.FieldsSeq(`casefold encode expandtabs format_map isidentifier isnumeric
		isprintable istitle maketrans swapcase translate`) {
		stringMethods[name] = refuse
	}
}

// markupMethod returns a method of a string marked safe, or nil. Those that escape their arguments are left out.
func markupMethod(name string) filter {
	m := stringMethods[name]
	switch name {
	case "startswith", "endswith", "find", "rfind", "index", "rindex", "count":
		return m
	case "strip", "lstrip", "rstrip", "upper", "lower":
		return func(r *renderer, v Value, a arguments) Value { return markup(m(r, v, a).(string)) }
	}
	if m == nil && name != "escape" && name != "unescape" && name != "striptags" {
		return nil
	}
	return func(*renderer, Value, arguments) Value { panic(unsupported("%s on a string marked safe", name)) }
}

func plainMethod[T any](f func(*renderer, string) T) func(*renderer, string, arguments) Value {
	return func(r *renderer, s string, a arguments) Value {
		a.bind()
		return f(r, s)
	}
}

func allAre(class func(rune) bool) func(*renderer, string, arguments) Value {
	return plainMethod(func(r *renderer, s string) bool {
		return s != "" && !strings.ContainsFunc(s, func(c rune) bool {
			r.spend(2)
			return !class(c)
		})
	})
}

func isDigit(c rune) bool {
	if unicode.Is(unicode.No, c) { // Python counts some of these, by a property that Go lacks
		panic(unsupported("isdigit of %q", c))
	}
	return unicode.IsDigit(c)
}

func strip(r *renderer, s string, a arguments) Value {
	return r.strip(s, a.bind(parameter{"", nil})[0], a.callee != "rstrip", a.callee != "lstrip")
}

func (r *renderer) strip(s string, characters Value, left, right bool) string {
	var set string
	if characters != nil {
		set = needString(characters, "the characters to strip")
	}
	unwanted := func(c rune) bool {
		r.scan(set)
		if characters == nil {
			return isSpace(c)
		}
		return strings.ContainsRune(set, c)
	}
	if left {
		s = strings.TrimLeftFunc(s, unwanted)
	}
	if right {
		s = strings.TrimRightFunc(s, unwanted)
	}
	return s
}

// window returns s[start:end] and its position, for the methods that take those
// bounds. It returns false if start is past the end, where even "" is not found.
func (r *renderer) window(s string, start, end Value) (part string, position int, ok bool) {
	if start == nil && end == nil {
		return s, 0, true
	}
	n := r.characters(s)
	chosen := positions(n, start, end, nil)
	if from, _ := asInt(start); from > n || chosen.start > chosen.stop {
		return "", 0, false
	}
	return r.substring(s, chosen.start, chosen.stop), chosen.start, true
}

func hasAffix(r *renderer, s string, a arguments) Value {
	p := a.bind(parameter{"", required}, parameter{"", nil}, parameter{"", nil})
	s, _, ok := r.window(s, p[1], p[2])
	has := strings.HasPrefix
	if a.callee == "endswith" {
		has = strings.HasSuffix
	}
	affixes := p[:1]
	if t, isTuple := p[0].(tuple); isTuple {
		affixes = t.items
	}
	for _, v := range affixes {
		affix := needString(v, "a prefix or suffix")
		r.scan(affix)
		if ok && has(s, affix) {
			return true
		}
	}
	return false
}

func removeAffix(r *renderer, s string, a arguments) Value {
	affix := needString(a.only(), "a prefix or suffix")
	r.scan(affix)
	if a.callee == "removeprefix" {
		return strings.TrimPrefix(s, affix)
	}
	return strings.TrimSuffix(s, affix)
}

// find serves find, rfind, index, rindex and count.
func find(r *renderer, s string, a arguments) Value {
	p := a.bind(parameter{"", required}, parameter{"", nil}, parameter{"", nil})
	part := needString(p[0], "what is sought in a string")
	s, position, ok := r.window(s, p[1], p[2])
	if a.callee == "count" {
		if !ok {
			return 0
		}
		return r.count(s, part)
	}
	r.search(s, part)
	if before, _, found := r.cut(s, part, a.callee[0] == 'r'); ok && found {
		return position + r.characters(before)
	}
	if strings.HasSuffix(a.callee, "index") {
		panic(errorf("%s did not find the text", a.callee))
	}
	return -1
}

// cut splits s at the first or last separator. The caller pays for a search of s.
func (r *renderer) cut(s, separator string, last bool) (before, after string, found bool) {
	if !last {
		return strings.Cut(s, separator)
	}
	i := strings.LastIndex(s, separator)
	r.decode(s[max(i, 0):]) // it is slower than a search forwards
	if i < 0 {
		return "", s, false
	}
	return s[:i], s[i+len(separator):], true
}

func needSeparator(v Value) string {
	separator := needString(v, "the separator")
	if separator == "" {
		panic(errorf("the separator is empty"))
	}
	return separator
}

func partition(r *renderer, s string, a arguments) Value {
	middle := a.only()
	separator := needSeparator(middle)
	r.search(s, separator)
	before, after, found := r.cut(s, separator, a.callee == "rpartition")
	if !found {
		middle = ""
	}
	return tuple{items: append(r.newList(3), before, middle, after)}
}

func split(r *renderer, s string, a arguments) Value {
	p := a.bind(parameter{"sep", nil}, parameter{"maxsplit", -1})
	limit, fromRight := needInt(p[1], "maxsplit"), a.callee == "rsplit"
	var parts []Value
	if p[0] == nil {
		parts = r.splitAtSpace(s, limit, fromRight)
	} else {
		parts = r.splitAt(s, needSeparator(p[0]), limit, fromRight)
	}
	if fromRight {
		slices.Reverse(parts)
	}
	return parts
}

// splitAt and splitAtSpace return the parts in the order in which they are cut off.
func (r *renderer) splitAt(s, separator string, limit int, fromRight bool) []Value {
	r.search(s, separator)
	parts := r.newList(0)
	for len(parts) != limit {
		part, rest, found := r.cut(s, separator, fromRight)
		if !found {
			break
		}
		if fromRight {
			part, rest = rest, part
		}
		parts, s = r.push(parts, part), rest
	}
	return r.push(parts, s)
}

func (r *renderer) splitAtSpace(s string, limit int, fromRight bool) []Value {
	r.decode(s)
	parts := r.newList(0)
	inWord := func(c rune) bool { return !isSpace(c) }
	trim := strings.TrimLeftFunc
	if fromRight {
		trim = strings.TrimRightFunc
	}
	for s = trim(s, isSpace); s != ""; s = trim(s, isSpace) {
		if len(parts) == limit {
			return r.push(parts, s)
		}
		rest := trim(s, inWord)
		if fromRight {
			parts = r.push(parts, s[len(rest):])
		} else {
			parts = r.push(parts, s[:len(s)-len(rest)])
		}
		s = rest
	}
	return parts
}

func splitLines(r *renderer, s string, a arguments) Value {
	return r.lines(s, needInt(a.bind(parameter{"keepends", false})[0], "keepends") != 0)
}

func joinMethod(r *renderer, separator string, a arguments) Value {
	return r.join(a.only(), separator, func(item Value) string { return needString(item, "an item to join") })
}

func (r *renderer) join(items Value, separator string, text func(Value) string) string {
	w := r.newBuffer()
	between := ""
	for item := range r.iterate(items).all {
		w.write(between)
		w.write(text(item))
		between = separator
	}
	return w.String()
}

func replaceMethod(r *renderer, s string, a arguments) Value {
	p := a.bind(parameter{"", required}, parameter{"", required}, parameter{"", -1})
	const what = "an argument of replace"
	return r.replace(s, needString(p[0], what), needString(p[1], what), needInt(p[2], "the count of replace"))
}

func justify(r *renderer, s string, a arguments) Value {
	p := a.bind(parameter{"", required}, parameter{"", " "})
	width, fill := needInt(p[0], "the width"), needString(p[1], "the fill")
	if len(fill) > utf8.UTFMax || utf8.RuneCountInString(fill) != 1 {
		panic(errorf("the fill of %s must be one character", a.callee))
	}
	switch a.callee {
	case "ljust":
		return r.pad(s, width, fill, '<')
	case "rjust":
		return r.pad(s, width, fill, '>')
	}
	return r.center(s, width, fill)
}

// center puts an odd fill on the left if the width is odd.
func (r *renderer) center(s string, width int, fill string) string {
	if n := r.characters(s); width > n && width%2 == 1 && n%2 == 0 {
		s = r.concat(fill, s)
	}
	return r.pad(s, width, fill, '^')
}

func zeroFill(r *renderer, s string, a arguments) Value {
	width, sign := max(needInt(a.only(), "the width"), 0), signLength(s)
	return r.concat(s[:sign], r.pad(s[sign:], width-sign, "0", '>'))
}
