package jinja

import (
	"math"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"unicode"
)

func absFilter(_ *renderer, v Value) Value {
	if x, ok := v.(float64); ok {
		return math.Abs(x)
	}
	n := needInt(v, "the subject of abs")
	return max(n, multiply(n, -1))
}

// truncate is Python's int of a float.
func truncate(x float64) int {
	if math.IsNaN(x) || math.IsInf(x, 0) {
		panic(errorf("%v has no integer value", x))
	}
	if math.Abs(x) >= 1<<63 {
		panic(errBigInteger)
	}
	return int(x)
}

var numberPattern = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^[-+]?(?i:(\d(_?\d)*(\.(\d(_?\d)*)?)?|\.\d(_?\d)*)(e[-+]?\d(_?\d)*)?|inf|infinity|nan)$`)
})

// numberText returns s in the form that strconv reads, if Python's float reads it.
func (r *renderer) numberText(s string) (string, bool) {
	r.spend(stepsPerObject * (2 + len(s)))
	s = strings.TrimSpace(s)
	if strings.ContainsFunc(s, func(c rune) bool { return c > unicode.MaxASCII && unicode.IsDigit(c) }) {
		panic(unsupported("reading a number from digits other than 0 to 9"))
	}
	if !numberPattern().MatchString(s) {
		return "", false
	}
	return strings.ReplaceAll(s, "_", ""), true
}

// toFloat is Python's float.
func (r *renderer) toFloat(v Value) (float64, bool) {
	if u, ok := v.(undefined); ok {
		panic(u.failure())
	}
	s, ok := asString(v)
	if !ok {
		return asFloat(v)
	}
	if s, ok = r.numberText(s); !ok {
		return 0, false
	}
	if strings.EqualFold(s[signLength(s):], "nan") {
		return math.NaN(), true
	}
	r.spend(10 * bigNumberSteps)
	x, _ := strconv.ParseFloat(s, 64) // too large a one is infinite, as in Python
	return x, true
}

func floatFilter(r *renderer, v Value, a arguments) Value {
	fallback := a.bind(parameter{"default", 0.0})[0]
	if x, ok := r.toFloat(v); ok {
		return x
	}
	return fallback
}

func intFilter(r *renderer, v Value, a arguments) Value {
	p := a.bind(parameter{"default", 0}, parameter{"base", 10})
	if n, ok := asInt(v); ok {
		return n
	}
	s, isString := asString(v)
	if base, _ := p[1].(int); isString && base != 10 {
		r.decode(s)
		n, err := strconv.ParseInt(s, base, 64)
		if err != nil || base == 0 {
			panic(unsupported("int of %.20q in a base other than 10", s))
		}
		return int(n)
	}
	if text, ok := r.numberText(s); ok && strings.TrimLeft(text, "+-0123456789") == "" {
		n, err := strconv.Atoi(text)
		if err != nil {
			panic(errBigInteger)
		}
		return n
	}
	x, ok := r.toFloat(v)
	if !ok || math.IsNaN(x) || isString && math.IsInf(x, 0) {
		return p[0]
	}
	return truncate(x)
}

func roundFilter(r *renderer, v Value, a arguments) Value {
	const maxDigits = 15
	p := a.bind(parameter{"precision", 0}, parameter{"method", "common"})
	x, ok := asFloat(v)
	if !ok {
		panic(wrongType("what is rounded", "a number", v))
	}
	digits, ok := asInt(p[0])
	if !ok || digits < 0 || digits > maxDigits {
		panic(unsupported("round with a precision other than 0 to %d", maxDigits))
	}
	method := needString(p[1], "the method of round")
	n, isInt := asInt(v)
	scale := int(math.Pow10(digits))
	switch {
	case method != "common" && method != "ceil" && method != "floor":
		panic(errorf("the method of round must be common, ceil or floor"))
	case method == "common" && isInt:
		return n
	case method == "common":
		r.spend(10 * bigNumberSteps)
		rounded, _ := strconv.ParseFloat(strconv.FormatFloat(x, 'f', digits, 64), 64)
		return rounded
	case isInt:
		return x
	case method == "ceil":
		return r.onIntegers("/", truncate(math.Ceil(x*float64(scale))), scale)
	}
	return r.onIntegers("/", truncate(math.Floor(x*float64(scale))), scale)
}
