package jinja

import (
	"cmp"
	"math"
	"strings"
)

// errNaN is for the places where Python's answer depends on which NaN object it holds.
var errNaN = unsupported("NaN as a key, or as an item that is compared,")

func (r *renderer) compare(operator string, a, b Value) bool {
	switch operator {
	case "==":
		return r.equal(a, b)
	case "!=":
		return !r.equal(a, b)
	case "in":
		return r.contains(b, a)
	case "not in":
		return !r.contains(b, a)
	}
	if isNaN(a) && isNumber(b) || isNaN(b) && isNumber(a) {
		return false
	}
	switch order := r.order(a, b); operator {
	case "<":
		return order < 0
	case "<=":
		return order <= 0
	case ">":
		return order > 0
	default:
		return order >= 0
	}
}

func isNumber(v Value) bool {
	_, ok := asFloat(v)
	return ok
}

func isNaN(v Value) bool {
	f, ok := v.(float64)
	return ok && math.IsNaN(f)
}

// compareNumbers is exact, also for an integer that no float can hold.
func compareNumbers(a, b Value) int {
	m, aIsInt := asInt(a)
	n, bIsInt := asInt(b)
	if aIsInt && bIsInt {
		return cmp.Compare(m, n)
	}
	x, _ := asFloat(a)
	y, _ := asFloat(b)
	switch {
	case x != y || !aIsInt && !bIsInt:
		return cmp.Compare(x, y)
	case bIsInt:
		return -compareNumbers(b, a)
	case y >= 1<<63:
		return -1
	}
	return cmp.Compare(m, int(y))
}

func (r *renderer) equal(a, b Value) bool {
	if s, ok := asString(a); ok {
		t, ok := asString(b)
		r.spend(min(len(s), len(t)) / bytesCopiedPerStep)
		return ok && s == t
	}
	if isNumber(a) {
		return isNumber(b) && !isNaN(a) && !isNaN(b) && compareNumbers(a, b) == 0
	}
	switch x := a.(type) {
	case undefined:
		return is[undefined](b)
	case []Value, tuple:
		first, second, ok := sameSequences(a, b)
		return ok && len(first) == len(second) && r.firstDifference(first, second) == len(first)
	case *Dict:
		y, ok := b.(*Dict)
		return ok && r.equalDicts(x, y)
	case span:
		return is[span](b) && r.equal(r.list(a), r.list(b))
	case view, *method, *function, Func:
		if describe(a) == describe(b) || is[view](a) && is[view](b) {
			panic(unsupported("comparing %s with %s", describe(a), describe(b)))
		}
		return false
	}
	return a == b // none, or a pointer
}

// sameSequences returns the items of two lists or of two tuples.
func sameSequences(a, b Value) (first, second []Value, ok bool) {
	first, aOK := asItems(a)
	second, bOK := asItems(b)
	return first, second, aOK && bOK && is[tuple](a) == is[tuple](b)
}

// equalItems compares two members of containers.
func (r *renderer) equalItems(a, b Value) bool {
	if isNaN(a) && isNaN(b) {
		panic(errNaN)
	}
	r.spend(2)
	r.descend()
	equal := r.equal(a, b)
	r.ascend()
	return equal
}

func (r *renderer) firstDifference(a, b []Value) int {
	i := 0
	for i < len(a) && i < len(b) && r.equalItems(a[i], b[i]) {
		i++
	}
	return i
}

func (r *renderer) equalDicts(a, b *Dict) bool {
	if len(a.entries) != len(b.entries) {
		return false
	}
	for _, e := range a.entries {
		if other, ok := r.get(b, e.key); !ok || !r.equalItems(e.value, other) {
			return false
		}
	}
	return true
}

// order returns the sign of a - b, for values that Python can order.
func (r *renderer) order(a, b Value) int {
	r.spend(1)
	if isNumber(a) && isNumber(b) {
		if isNaN(a) || isNaN(b) {
			panic(errNaN)
		}
		return compareNumbers(a, b)
	}
	s, aIsString := asString(a)
	t, bIsString := asString(b)
	if aIsString && bIsString {
		r.spend(min(len(s), len(t)) / bytesCopiedPerStep)
		return strings.Compare(s, t)
	}
	first, second, ok := sameSequences(a, b)
	if !ok {
		panic(wrongOperands("ordering", a, b))
	}
	i := r.firstDifference(first, second)
	if i == len(first) || i == len(second) {
		return cmp.Compare(len(first), len(second))
	}
	r.descend()
	defer r.ascend()
	return r.order(first[i], second[i])
}

func wrongOperands(operator string, a, b Value) failure {
	for _, v := range []Value{a, b} {
		switch v := v.(type) {
		case undefined:
			return v.failure()
		case view: // Python treats it as a set
			return unsupported("%s with %s", operator, describe(v))
		}
	}
	return errorf("%s does not work on %s and %s", operator, describe(a), describe(b))
}

func (r *renderer) contains(container, v Value) bool {
	if s, ok := asString(container); ok {
		part := needString(v, "what is sought in a string")
		r.search(s, part)
		return strings.Contains(s, part)
	}
	if keys, ok := container.(view); ok && keys.part == "keys" {
		container = keys.dict
	}
	if d, ok := container.(*Dict); ok {
		_, found := r.get(d, v)
		return found
	}
	if items, ok := asItems(container); ok {
		return r.position(items, v) >= 0
	}
	for item := range r.iterate(container).all {
		if r.equalItems(item, v) {
			return true
		}
	}
	return false
}

// position returns the index of the first item that equals v, or -1.
func (r *renderer) position(items []Value, v Value) int {
	for i, item := range items {
		if r.equalItems(item, v) {
			return i
		}
	}
	return -1
}
