package jinja

import (
	"strings"
	"unicode/utf8"
)

// filters holds every filter of Jinja2.
var filters map[string]filter

func init() {
	escape := plain((*renderer).escape)
	length := plain((*renderer).length)
	filters = map[string]filter{
		"default": defaultFilter, "d": defaultFilter,
		"escape": escape, "e": escape,
		"length": length, "count": length,
		"attr":   attrFilter,
		"tojson": toJSON,

		"string":      textFilter(func(_ *renderer, s string) string { return s }),
		"upper":       textFilter((*renderer).upper),
		"lower":       textFilter((*renderer).lower),
		"capitalize":  textFilter((*renderer).capitalize),
		"safe":        plain(func(r *renderer, v Value) markup { return markup(r.str(v)) }),
		"forceescape": plain(func(r *renderer, v Value) markup { return r.escape(r.str(v)) }),
		"title":       plain(titleFilter),
		"wordcount":   plain(wordCount),
		"center":      centerFilter,
		"format":      formatFilter,
		"indent":      indentFilter,
		"replace":     replaceFilter,
		"trim":        trimFilter,
		"truncate":    truncateFilter,

		"abs":   plain(absFilter),
		"float": floatFilter,
		"int":   intFilter,
		"round": roundFilter,

		"select": selectFilter, "reject": selectFilter, "selectattr": selectFilter, "rejectattr": selectFilter,
		"min": extremeFilter, "max": extremeFilter,
		"list":     plain((*renderer).list),
		"first":    plain(firstFilter),
		"last":     plain(lastFilter),
		"reverse":  plain(reverseFilter),
		"items":    plain(itemsFilter),
		"batch":    batchFilter,
		"dictsort": dictsortFilter,
		"groupby":  groupbyFilter,
		"join":     joinFilter,
		"map":      mapFilter,
		"slice":    sliceFilter,
		"sort":     sortFilter,
		"sum":      sumFilter,
		"unique":   uniqueFilter,
	}
	for name := range strings.FieldsSeq("filesizeformat pprint random striptags urlencode urlize wordwrap xmlattr") {
		filters[name] = refuse
	}
}

func defaultFilter(_ *renderer, v Value, a arguments) Value {
	p := a.bind(parameter{"default_value", ""}, parameter{"boolean", false})
	if is[undefined](v) || truth(p[1]) && !truth(v) {
		return p[0]
	}
	return v
}

func attrFilter(r *renderer, v Value, a arguments) Value {
	name := needString(a.bind(parameter{"name", required})[0], "the name of an attribute")
	if found, ok := r.attribute(v, name); ok {
		return found
	}
	return undefined{name: name}
}

// textFilter makes a filter that changes a value's text, and keeps it marked safe if it was.
func textFilter(change func(*renderer, string) string) filter {
	return plain(func(r *renderer, v Value) Value { return like(v, change(r, r.str(v))) })
}

func trimFilter(r *renderer, v Value, a arguments) Value {
	return like(v, r.strip(r.str(v), a.bind(parameter{"chars", nil})[0], true, true))
}

func centerFilter(r *renderer, v Value, a arguments) Value {
	return like(v, r.center(r.str(v), needInt(a.bind(parameter{"width", 80})[0], "the width"), " "))
}

func replaceFilter(r *renderer, v Value, a arguments) Value {
	p := a.bind(parameter{"old", required}, parameter{"new", required}, parameter{"count", nil})
	limit := -1
	if p[2] != nil {
		limit = needInt(p[2], "the count of replace")
	}
	return r.replace(r.str(v), r.str(p[0]), r.str(p[1]), limit)
}

func formatFilter(r *renderer, v Value, a arguments) Value {
	var values Value = tuple{items: a.list}
	if a.named != nil {
		if len(a.list) > 0 {
			panic(errorf("format cannot take values both with and without names"))
		}
		values = a.named
	}
	return r.arithmetic("%", like(v, r.str(v)), values)
}

// titleFilter differs from str.title: a word starts only after a space, a hyphen or an opening bracket.
func titleFilter(r *renderer, v Value) string {
	s := r.str(v)
	r.classify(s)
	isBoundary := func(c rune) bool { return isSpace(c) || strings.ContainsRune("-({[<", c) }
	w := r.newBuffer()
	for s != "" {
		word := strings.TrimLeftFunc(s, isBoundary)
		w.write(s[:len(s)-len(word)])
		s = strings.TrimLeftFunc(word, func(c rune) bool { return !isBoundary(c) })
		word = word[:len(word)-len(s)]
		_, size := utf8.DecodeRuneInString(word)
		w.write(r.upper(word[:size]))
		w.write(r.lower(word[size:]))
	}
	return w.String()
}

func wordCount(r *renderer, v Value) (count int) {
	s := r.str(v)
	r.classify(s)
	for range strings.FieldsFuncSeq(s, func(c rune) bool { return c != '_' && !isAlphanumeric(c) }) {
		count++
	}
	return count
}

func indentFilter(r *renderer, v Value, a arguments) Value {
	p := a.bind(parameter{"width", 4}, parameter{"first", false}, parameter{"blank", false})
	indent, first, blank := r.indentation(p[0]), truth(p[1]), truth(p[2])
	w := r.newBuffer()
	for i, line := range r.lines(r.concat(needString(v, "what is indented"), "\n"), false) {
		if i > 0 {
			w.write("\n")
		}
		if i == 0 && first || i > 0 && (blank || line != "") {
			w.write(indent)
		}
		w.write(line.(string))
	}
	return like(v, w.String())
}

func truncateFilter(r *renderer, v Value, a arguments) Value {
	p := a.bind(parameter{"length", 255}, parameter{"killwords", false}, parameter{"end", "..."}, parameter{"leeway", nil})
	length, end, leeway := needInt(p[0], "the length"), needPlainString(p[2], "the end of truncate"), 5
	if p[3] != nil {
		leeway = needInt(p[3], "the leeway")
	}
	if length < r.characters(end) || leeway < 0 {
		panic(errorf("truncate needs a length that holds its end, and a leeway that is not negative"))
	}
	if r.length(v) <= add(length, leeway) {
		return v
	}
	kept := r.substring(needPlainString(v, "what is truncated"), 0, length-r.characters(end))
	if space := strings.LastIndexByte(kept, ' '); space >= 0 && !truth(p[1]) {
		kept = kept[:space]
	}
	return r.concat(kept, end)
}
