package jinja

import "strings"

// tests holds every test of Jinja2, as in "x is defined".
var tests map[string]filter

func init() {
	tests = map[string]filter{
		"defined":   typeTest(func(v Value) bool { return !is[undefined](v) }),
		"undefined": typeTest(is[undefined]),
		"none":      typeTest(func(v Value) bool { return v == nil }),
		"true":      typeTest(func(v Value) bool { return is[bool](v) && truth(v) }),
		"false":     typeTest(func(v Value) bool { return is[bool](v) && !truth(v) }),
		"boolean":   typeTest(is[bool]),
		"integer":   typeTest(is[int]),
		"float":     typeTest(is[float64]),
		"number":    typeTest(isNumber),
		"string":    typeTest(func(v Value) bool { return is[string](v) || is[markup](v) }),
		"escaped":   typeTest(is[markup]),
		"mapping":   typeTest(is[*Dict]),
		"sequence":  typeTest(hasItems),
		"iterable":  typeTest(func(v Value) bool { return hasItems(v) || is[view](v) || is[*generator](v) || is[*loop](v) }),
		"callable":  typeTest(isCallable),

		"lower":  plain(func(r *renderer, v Value) bool { return r.hasOnlyCase(r.str(v), isLower) }),
		"upper":  plain(func(r *renderer, v Value) bool { return r.hasOnlyCase(r.str(v), isUpper) }),
		"odd":    plain(func(r *renderer, v Value) bool { return r.equal(r.arithmetic("%", v, 2), 1) }),
		"even":   plain(func(r *renderer, v Value) bool { return r.equal(r.arithmetic("%", v, 2), 0) }),
		"filter": plain(func(r *renderer, v Value) bool { return r.isNameIn(filters, v) }),
		"test":   plain(func(r *renderer, v Value) bool { return r.isNameIn(tests, v) }),
		"divisibleby": func(r *renderer, v Value, a arguments) Value {
			return r.equal(r.arithmetic("%", v, a.bind(parameter{"num", required})[0]), 0)
		},
		"in": func(r *renderer, v Value, a arguments) Value {
			return r.contains(a.bind(parameter{"seq", required})[0], v)
		},
		"sameas": sameAs,
	}
	for operator, names := range map[string]string{
		"==": "== eq equalto", "!=": "!= ne", "<": "< lt lessthan", "<=": "<= le", ">": "> gt greaterthan", ">=": ">= ge",
	} {
		for name := range strings.FieldsSeq(names) {
			tests[name] = func(r *renderer, v Value, a arguments) Value { return r.compare(operator, v, a.only()) }
		}
	}
}

func typeTest(test func(Value) bool) filter {
	return plain(func(_ *renderer, v Value) bool { return test(v) })
}

// hasItems reports whether v has a length and can be subscripted, which is Jinja2's "sequence".
func hasItems(v Value) bool { return isSequence(v) || is[*Dict](v) || is[undefined](v) }

func isCallable(v Value) bool {
	switch v.(type) {
	case *method, *function, Func, *macro, *loop, undefined:
		return true
	}
	return false
}

func (r *renderer) isNameIn(table map[string]filter, v Value) bool {
	name, _ := r.needHash(v).(string)
	return table[name] != nil
}

// sameAs is Python's "is". Whether two equal values are one object is up to Python, so that is refused.
func sameAs(r *renderer, v Value, a arguments) Value {
	other := a.bind(parameter{"other", required})[0]
	switch {
	case v == nil || other == nil || is[bool](v) || is[bool](other) || is[*namespace](v) || is[*macro](v):
		return v == other
	case describe(v) != describe(other) || !r.equalItems(v, other):
		return false
	}
	panic(unsupported("sameas on %s", describe(v)))
}
