package jinja

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"unicode"
)

// str is Python's str.
func (r *renderer) str(v Value) string {
	if r.strict {
		checkPrintable(v)
	}
	switch v := v.(type) {
	case string:
		return v
	case markup:
		return string(v)
	case undefined:
		return ""
	case int:
		r.spend(2)
		return strconv.Itoa(v)
	}
	return r.repr(v)
}

// repr is Python's repr.
func (r *renderer) repr(v Value) string {
	w := r.newBuffer()
	r.writeRepr(w, v)
	return w.String()
}

func (r *renderer) writeRepr(w *buffer, v Value) {
	r.spend(4)
	switch v := v.(type) {
	case nil:
		w.write("None")
	case undefined:
		w.write("Undefined")
	case bool:
		if v {
			w.write("True")
		} else {
			w.write("False")
		}
	case int:
		w.write(strconv.Itoa(v))
	case float64:
		w.write(r.floatRepr(v))
	case string:
		r.writeQuoted(w, v)
	case markup:
		r.writeItems(w, "Markup(", []Value{string(v)}, ")")
	case []Value:
		r.writeItems(w, "[", v, "]")
	case tuple:
		if len(v.items) == 1 {
			r.writeItems(w, "(", v.items, ",)")
		} else {
			r.writeItems(w, "(", v.items, ")")
		}
	case span:
		bounds := []Value{v.start, v.stop, v.step}
		if v.step == 1 {
			bounds = bounds[:2]
		}
		r.writeItems(w, "range(", bounds, ")")
	case view:
		r.writeItems(w, "dict_"+v.part+"([", r.list(v), "])")
	case *Dict:
		r.writeEach(w, "{", len(v.entries), "}", func(i int) {
			r.writeRepr(w, v.entries[i].key)
			w.write(": ")
			r.writeRepr(w, v.entries[i].value)
		})
	default: // for most of these, Python prints an address
		panic(unsupported("printing %s", describe(v)))
	}
}

func (r *renderer) writeItems(w *buffer, open string, items []Value, end string) {
	r.writeEach(w, open, len(items), end, func(i int) { r.writeRepr(w, items[i]) })
}

func (r *renderer) writeEach(w *buffer, open string, n int, end string, write func(int)) {
	r.descend()
	w.write(open)
	for i := range n {
		if i > 0 {
			w.write(", ")
		}
		write(i)
	}
	w.write(end)
	r.ascend()
}

func (r *renderer) floatRepr(f float64) string {
	r.spend(2 * stepsPerObject)
	switch size := math.Abs(f); {
	case math.IsNaN(f):
		return "nan"
	case math.IsInf(f, 1):
		return "inf"
	case math.IsInf(f, -1):
		return "-inf"
	case size != 0 && size < 1e-4 || size >= 1e16:
		return strconv.FormatFloat(f, 'e', -1, 64)
	}
	text := strconv.FormatFloat(f, 'f', -1, 64)
	if !strings.Contains(text, ".") {
		text += ".0"
	}
	return text
}

func (r *renderer) writeQuoted(w *buffer, s string) {
	quote := '\''
	r.scan(s)
	if strings.Contains(s, "'") && !strings.Contains(s, `"`) {
		quote = '"'
	}
	w.write(string(quote))
	r.writeEscaped(w, s, func(c rune) string {
		if c > unicode.MaxLatin1 {
			r.spend(4)
		}
		switch {
		case c == quote || c == '\\':
			return `\` + string(c)
		case unicode.IsPrint(c):
			return ""
		case c == '\n':
			return `\n`
		case c == '\r':
			return `\r`
		case c == '\t':
			return `\t`
		case c <= 0xff:
			return fmt.Sprintf(`\x%02x`, c)
		case c <= 0xffff:
			return fmt.Sprintf(`\u%04x`, c)
		}
		return fmt.Sprintf(`\U%08x`, c)
	})
	w.write(string(quote))
}

// writeEscaped writes s, with each character for which escape returns something replaced by that.
func (r *renderer) writeEscaped(w *buffer, s string, escape func(rune) string) {
	r.spend(1 + len(s)/4)
	start := 0 // of the text not yet written, or -1 just after an escape
	for i, c := range s {
		if start < 0 {
			start = i
		}
		if escaped := escape(c); escaped != "" {
			r.spend(2 * len(escaped))
			w.write(s[start:i])
			w.write(escaped)
			start = -1
		}
	}
	if start >= 0 {
		w.write(s[start:])
	}
}
