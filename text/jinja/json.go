package jinja

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf16"

	"github.com/go-json-experiment/json/jsontext"
)

// The limits of FromJSON.
const (
	maxJSONDepth  = 32
	maxJSONValues = 200_000
)

// FromJSON reads a JSON value as Python does: keys keep their order, and 1 differs
// from 1.0. Its errors about limits are worded to follow the name of what was read.
func FromJSON(data []byte) (Value, error) {
	d := jsontext.NewDecoder(bytes.NewBuffer(data), jsontext.AllowDuplicateNames(true))
	return (&jsonReader{Decoder: d}).value()
}

type jsonReader struct {
	*jsontext.Decoder
	values int
}

func (d *jsonReader) value() (Value, error) {
	t, err := d.ReadToken()
	d.values++
	switch {
	case err != nil:
		return nil, fmt.Errorf("must be valid JSON: %w", err)
	case d.values > maxJSONValues:
		return nil, fmt.Errorf("must not hold more than %d values", maxJSONValues)
	case d.StackDepth() > maxJSONDepth:
		return nil, fmt.Errorf("must not nest more than %d deep", maxJSONDepth)
	}
	switch t.Kind() {
	case 't', 'f':
		return t.Bool(), nil
	case '"':
		return t.String(), nil
	case '0':
		return jsonNumber(t.String())
	case '[', '{':
		return d.container(t.Kind() == '{')
	}
	return nil, nil
}

func (d *jsonReader) container(isObject bool) (Value, error) {
	var items []Value // of an object, its keys and values in turn
	for d.PeekKind() != ']' && d.PeekKind() != '}' {
		item, err := d.value()
		if err != nil {
			return nil, err
		}
		items = append(items, item)
	}
	if _, err := d.ReadToken(); err != nil {
		return nil, fmt.Errorf("must be valid JSON: %w", err)
	}
	if !isObject {
		return items, nil
	}
	object := NewDict(len(items) / 2)
	for pair := range slices.Chunk(items, 2) {
		object.Set(pair[0].(string), pair[1])
	}
	return object, nil
}

func jsonNumber(text string) (Value, error) {
	if strings.ContainsAny(text, ".eE") {
		f, _ := strconv.ParseFloat(text, 64) // too large a one is infinite, as in Python
		return f, nil
	}
	n, err := strconv.Atoi(text)
	if err != nil {
		return nil, fmt.Errorf("must not hold an integer of more than 64 bits, such as %.30s", text)
	}
	return n, nil
}

// toJSON is Transformers' tojson, which is Python's json.dumps with ensure_ascii off by default.
func toJSON(r *renderer, v Value, a arguments) Value {
	p := a.bind(parameter{"ensure_ascii", false}, parameter{"indent", nil}, parameter{"separators", nil}, parameter{"sort_keys", false})
	w := jsonWriter{r: r, out: r.newBuffer(), ascii: truth(p[0]), sortKeys: truth(p[3]), comma: ", ", colon: ": "}
	if p[1] != nil {
		w.multiline, w.comma, w.indent = true, ",", r.indentation(p[1])
	}
	if p[2] != nil {
		pair := r.unpack(p[2], 2)
		w.comma, w.colon = needPlainString(pair[0], "a separator"), needPlainString(pair[1], "a separator")
	}
	w.value(v, 0)
	return w.out.String()
}

// indentation returns an indent that is given as a string or as a count of spaces.
func (r *renderer) indentation(v Value) string {
	if n, ok := asInt(v); ok {
		return r.repeat(" ", n)
	}
	return needPlainString(v, "the indent")
}

// needPlainString is for a string that Python adds to others, which markup would escape.
func needPlainString(v Value, what string) string {
	if is[markup](v) {
		panic(unsupported("a string marked safe as %s", what))
	}
	return needString(v, what)
}

type jsonWriter struct {
	r                          *renderer
	out                        *buffer
	comma, colon, indent       string
	multiline, ascii, sortKeys bool
}

func (w *jsonWriter) value(v Value, depth int) {
	w.r.spend(4)
	if s, ok := asString(v); ok {
		w.string(s)
	} else if items, ok := asItems(v); ok {
		w.container("[]", len(items), depth, func(i int) Value { return items[i] })
	} else if d, ok := v.(*Dict); ok {
		w.object(d, depth)
	} else {
		w.out.write(w.scalar(v))
	}
}

func (w *jsonWriter) scalar(v Value) string {
	switch v := v.(type) {
	case nil:
		return "null"
	case bool:
		return strconv.FormatBool(v)
	case int:
		return strconv.Itoa(v)
	case float64:
		if math.IsNaN(v) {
			return "NaN"
		}
		return strings.Replace(w.r.floatRepr(v), "inf", "Infinity", 1)
	case undefined:
		panic(errorf("tojson: %w", v.failure().error))
	}
	panic(errorf("tojson cannot write %s here", describe(v)))
}

func (w *jsonWriter) object(d *Dict, depth int) {
	entries := d.entries
	if w.sortKeys {
		w.r.allocate(len(entries), objectBytes)
		entries = slices.Clone(entries)
		slices.SortFunc(entries, func(a, b entry) int { return w.r.order(a.key, b.key) })
	}
	w.container("{}", len(entries), depth, func(i int) Value {
		key, ok := asString(entries[i].key)
		if !ok {
			key = w.scalar(entries[i].key)
		}
		w.string(key)
		w.out.write(w.colon)
		return entries[i].value
	})
}

// container writes n members between brackets. member writes a key, if there is
// one, and returns the value.
func (w *jsonWriter) container(brackets string, n, depth int, member func(int) Value) {
	w.r.descend()
	w.out.write(brackets[:1])
	for i := range n {
		if i > 0 {
			w.out.write(w.comma)
		}
		w.newline(depth + 1)
		w.value(member(i), depth+1)
	}
	if n > 0 {
		w.newline(depth)
	}
	w.out.write(brackets[1:])
	w.r.ascend()
}

func (w *jsonWriter) newline(depth int) {
	if !w.multiline {
		return
	}
	w.r.spend(depth)
	w.out.write("\n")
	for range depth {
		w.out.write(w.indent)
	}
}

func (w *jsonWriter) string(s string) {
	w.out.write(`"`)
	w.r.writeEscaped(w.out, s, func(c rune) string {
		if c >= ' ' && c != '"' && c != '\\' && (c <= '~' || !w.ascii) {
			return ""
		}
		if i := strings.IndexRune("\"\\\b\f\n\r\t", c); i >= 0 {
			return `\"\\\b\f\n\r\t`[2*i : 2*i+2]
		}
		if c > 0xffff {
			high, low := utf16.EncodeRune(c)
			return fmt.Sprintf(`\u%04x\u%04x`, high, low)
		}
		return fmt.Sprintf(`\u%04x`, c)
	})
	w.out.write(`"`)
}
