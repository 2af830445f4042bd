package jinja

import (
	"math"
	"strconv"
	"strings"
	"unicode/utf8"
)

// A field says how % or str.format writes one value.
type field struct {
	fill             string
	align, verb      byte // or 0; the align '=' puts the fill after the sign
	sign, grouping   string
	width, precision int // the precision is -1 if it is not given
}

// take removes the first byte of s and returns it, if it is in set. Otherwise it returns 0.
func take(s *string, set string) byte {
	if *s == "" || strings.IndexByte(set, (*s)[0]) < 0 {
		return 0
	}
	c := (*s)[0]
	*s = (*s)[1:]
	return c
}

// takeNumber removes the digits at the start of s and returns their value, or -1 if there are none.
func takeNumber(s *string) int {
	rest := strings.TrimLeft(*s, "0123456789")
	digits := (*s)[:len(*s)-len(rest)]
	if digits == "" {
		return -1
	}
	n, err := strconv.Atoi(digits)
	if err != nil {
		panic(errBigInteger)
	}
	*s = rest
	return n
}

// percent is Python's format % values.
func (r *renderer) percent(format string, values Value) string {
	r.decode(format)
	pending := []Value{values}
	if t, ok := values.(tuple); ok {
		pending = t.items
	}
	w := r.newBuffer()
	for {
		text, rest, found := strings.Cut(format, "%")
		w.write(text)
		if !found {
			break
		}
		r.spend(2 * stepsPerObject)
		if take(&rest, "%") != 0 {
			w.write("%")
			format = rest
			continue
		}
		if take(&rest, "(") != 0 {
			var key string
			key, rest, _ = strings.Cut(rest, ")")
			pending = []Value{r.formatKey(values, key)}
		}
		f := percentField(&rest)
		if len(pending) == 0 {
			panic(errorf("the format has more fields than values"))
		}
		w.write(r.percentValue(f, pending[0]))
		format, pending = rest, pending[1:]
	}
	// Python lets a value go unused if it could have been meant as a mapping.
	if len(pending) > 0 && !is[*Dict](values) && !is[[]Value](values) && !is[span](values) && !is[undefined](values) {
		panic(errorf("the format has fewer fields than values"))
	}
	return w.String()
}

func (r *renderer) formatKey(values Value, key string) Value {
	if strings.Contains(key, "(") {
		panic(unsupported("a parenthesis in the key of a format"))
	}
	v, ok := r.get(needDict(values, "the values of a format with keys"), key)
	if !ok {
		panic(errorf("the format has no value for %.40q", key))
	}
	return v
}

func percentField(s *string) field {
	rest := strings.TrimLeft(*s, "-+ 0")
	flags := (*s)[:len(*s)-len(rest)]
	f := field{fill: " ", align: '>', width: takeNumber(&rest), precision: -1}
	if take(&rest, ".") != 0 {
		f.precision = max(takeNumber(&rest), 0)
	}
	if f.verb = take(&rest, "srdiuxXofFeEgG"); f.verb == 0 {
		panic(unsupported("the format %.12q", "%"+*s))
	}
	if strings.Contains(flags, "-") {
		f.align = '<'
	} else if strings.Contains(flags, "0") && f.verb != 's' && f.verb != 'r' {
		f.fill, f.align = "0", '='
	}
	if strings.Contains(flags, "+") {
		f.sign = "+"
	} else if strings.Contains(flags, " ") {
		f.sign = " "
	}
	*s = rest
	return f
}

func (r *renderer) percentValue(f field, v Value) string {
	switch f.verb {
	case 's':
		return r.formatText(f, r.str(v))
	case 'r':
		return r.formatText(f, r.repr(v))
	case 'd', 'i', 'u':
		f.verb = 'd'
		if x, ok := v.(float64); ok {
			v = truncate(x)
		}
		return r.formatInteger(f, needInt(v, "the value for %d"))
	case 'x', 'X', 'o':
		return r.formatInteger(f, needInt(v, "the value for %x or %o"))
	}
	x, ok := asFloat(v)
	if !ok {
		panic(wrongType("the value for %"+string(f.verb), "a number", v))
	}
	return r.formatFloat(f, x)
}

// formatMethod is Python's str.format.
func formatMethod(r *renderer, format string, a arguments) Value {
	r.decode(format)
	w := r.newBuffer()
	automatic, manual := 0, false
	for {
		i := strings.IndexAny(format, "{}")
		if i < 0 {
			w.write(format)
			return w.String()
		}
		r.spend(2 * stepsPerObject)
		w.write(format[:i])
		brace, rest := format[i:i+1], format[i+1:]
		if take(&rest, brace) != 0 {
			w.write(brace)
			format = rest
			continue
		}
		inside, rest, closed := strings.Cut(rest, "}")
		if brace == "}" || !closed {
			panic(errorf("the format has a single %q", brace))
		}
		name, spec, _ := strings.Cut(inside, ":")
		name, conversion, converted := strings.Cut(name, "!")
		if strings.Contains(inside, "{") || converted && conversion != "s" && conversion != "r" {
			panic(unsupported("the field {%.20s} in a format", inside))
		}
		if name == "" {
			name = strconv.Itoa(automatic)
			automatic++
		} else if strings.TrimLeft(name, "0123456789") == "" {
			manual = true
		}
		if manual && automatic > 0 {
			panic(errorf("the format has fields both with and without numbers"))
		}
		v := r.fieldValue(name, a)
		if conversion == "r" {
			v = r.repr(v)
		} else if converted {
			v = r.str(v)
		}
		w.write(r.formatValue(v, spec))
		format = rest
	}
}

// fieldValue returns the value that a field such as 0, user.name or rows[2] names.
func (r *renderer) fieldValue(path string, a arguments) Value {
	cutName := func(stops string) (name string) {
		end := strings.IndexAny(path, stops)
		if end < 0 {
			end = len(path)
		}
		if end == 0 {
			panic(unsupported("an empty name in the field of a format"))
		}
		name, path = path[:end], path[end:]
		return name
	}
	var v Value
	found := false
	key := r.pathKey(cutName(".["))
	if i, ok := key.(int); ok && i < len(a.list) {
		v, found = a.list[i], true
	} else if a.named != nil {
		v, found = r.get(a.named, key)
	}
	if !found {
		panic(errorf("the format has no value for %.40s", r.repr(key)))
	}
	for path != "" {
		r.spend(stepsPerObject)
		if take(&path, ".") != 0 {
			v = r.dot(v, cutName(".["))
			continue
		}
		if take(&path, "[") == 0 || !strings.Contains(path, "]") {
			panic(unsupported("a field of a format with %.20q", path))
		}
		v = r.item(v, r.pathKey(cutName("]")))
		path = path[1:]
	}
	return v
}

// pathKey returns a part of a path as an integer if it is all digits.
func (r *renderer) pathKey(name string) Value {
	r.classify(name)
	if name == "" || strings.ContainsFunc(name, func(c rune) bool { return !isDigit(c) }) {
		return name
	}
	if !isASCII(name) {
		panic(unsupported("the index %.20q", name))
	}
	return takeNumber(&name)
}

// formatValue is Python's format(v, spec).
func (r *renderer) formatValue(v Value, spec string) string {
	if spec == "" {
		return r.str(v)
	}
	s, isString := asString(v)
	f := parseSpec(spec, isString)
	n, isInt := asInt(v)
	x, isNumber := asFloat(v)
	verbIn := func(set string) bool { return strings.IndexByte(set, f.verb) >= 0 }
	switch {
	case isString && verbIn("\x00s") && f.sign == "" && f.grouping == "" && f.align != '=':
		return r.formatText(f, s)
	case isInt && f.precision < 0 && (verbIn("\x00d") || verbIn("bxXo") && f.grouping == ""):
		return r.formatInteger(f, n)
	case isNumber && (verbIn("fFeEgG%") || f.verb == 0 && f.precision < 0):
		return r.formatFloat(f, x)
	}
	panic(unsupported("the format %.20q for %s", spec, describe(v)))
}

func parseSpec(spec string, forString bool) field {
	f := field{precision: -1}
	s := spec
	if _, size := utf8.DecodeRuneInString(s); size < len(s) && strings.IndexByte("<>^=", s[size]) >= 0 {
		f.fill, s = s[:size], s[size:]
	}
	f.align = take(&s, "<>^=")
	if sign := take(&s, "+- "); sign != 0 {
		f.sign = string(sign)
	}
	zero := f.fill == "" && take(&s, "0") != 0
	if zero {
		f.fill = "0"
	} else if f.fill == "" {
		f.fill = " "
	}
	switch {
	case f.align != 0:
	case forString:
		f.align = '<'
	case zero:
		f.align = '='
	default:
		f.align = '>'
	}
	f.width = takeNumber(&s)
	if separator := take(&s, ",_"); separator != 0 {
		f.grouping = string(separator)
	}
	hasPrecision := take(&s, ".") != 0
	if hasPrecision {
		f.precision = takeNumber(&s)
	}
	f.verb = take(&s, "sdbxXofFeEgG%")
	if s != "" || hasPrecision && f.precision < 0 || f.grouping != "" && f.fill == "0" && f.align == '=' {
		panic(unsupported("the format %.20q", spec))
	}
	return f
}

func (r *renderer) formatText(f field, s string) string {
	if f.precision >= 0 {
		s = r.substring(s, 0, f.precision)
	}
	return r.pad(s, f.width, f.fill, f.align)
}

func (r *renderer) formatInteger(f field, n int) string {
	base := 10
	switch f.verb {
	case 'b':
		base = 2
	case 'o':
		base = 8
	case 'x', 'X':
		base = 16
	}
	digits := strings.TrimPrefix(strconv.FormatInt(int64(n), base), "-")
	return r.formatDigits(f, n < 0, r.pad(digits, f.precision, "0", '>'))
}

// maxPrecision bounds the digits that are asked of a float.
const maxPrecision = 100

func (r *renderer) formatFloat(f field, x float64) string {
	r.spend(10 * bigNumberSteps)
	if f.precision > maxPrecision {
		panic(unsupported("a precision over %d", maxPrecision))
	}
	if f.precision < 0 {
		f.precision = 6
	}
	verb, size, suffix := f.verb|('a'-'A'), math.Abs(x), ""
	if f.verb == '%' {
		verb, size, suffix = 'f', size*100, "%"
	}
	digits := r.floatRepr(size)
	if f.verb != 0 && !math.IsNaN(size) && !math.IsInf(size, 0) {
		digits = strconv.FormatFloat(size, verb, f.precision, 64)
	}
	return r.formatDigits(f, math.Signbit(x) && !math.IsNaN(x), digits+suffix)
}

// formatDigits adds a number's sign, grouping and fill.
func (r *renderer) formatDigits(f field, negative bool, digits string) string {
	r.decode(digits)
	if 'A' <= f.verb && f.verb <= 'Z' {
		digits = r.upper(digits)
	}
	if f.grouping != "" {
		whole := len(digits) - len(strings.TrimLeft(digits, "0123456789"))
		for i := whole - 3; i > 0; i -= 3 {
			digits = digits[:i] + f.grouping + digits[i:]
		}
	}
	sign := strings.TrimPrefix(f.sign, "-")
	if negative {
		sign = "-"
	}
	if f.align == '=' {
		return r.concat(sign, r.pad(digits, f.width-len(sign), f.fill, '>'))
	}
	return r.pad(r.concat(sign, digits), f.width, f.fill, f.align)
}
