package jinja

import (
	"unicode/utf8"
)

// Besides the types of Value, a template can make those of this file, and a
// *namespace, *cycler, *loop, *macro, *method or *function.

// undefined is the value of a variable, attribute or item that does not exist.
// It is false, empty and prints as nothing, but most operations fail on it.
type undefined struct {
	name      string
	forbidden bool // it exists in Python, and the sandbox hides it
}

func (u undefined) failure() failure {
	if u.forbidden {
		return errorf("the sandbox forbids %.40q; to change a value, set an attribute of a namespace", u.name)
	}
	return errorf("%.40q is undefined", u.name)
}

// markup is a string that the filter safe or escape marked. Adding it to another escapes that one as HTML.
type markup string

type tuple struct {
	items []Value
	group bool // made by groupby, so its two items have names
}

// A span is Python's range.
type span struct{ start, stop, step int }

func (s span) length() int {
	switch {
	case s.step > 0 && s.start < s.stop:
		return (subtract(s.stop, s.start)-1)/s.step + 1
	case s.step < 0 && s.start > s.stop:
		return 1 - (subtract(s.start, s.stop)-1)/s.step
	}
	return 0
}

func (s span) at(i int) int { return add(s.start, multiply(i, s.step)) }

// A view is the keys, values or items of a dict.
type view struct {
	part string
	dict *Dict
}

func (v view) at(r *renderer, i int) Value {
	switch e := v.dict.entries[i]; v.part {
	case "keys":
		return e.key
	case "values":
		return e.value
	default:
		return tuple{items: append(r.newList(2), e.key, e.value)}
	}
}

// A generator is the result of a filter such as map. It works only as its items
// are needed, gives them once, has no length, and is true even if it is empty.
type generator struct{ next iterator }

// An iterator returns the next item, or false from then on.
type iterator func() (Value, bool)

func (next iterator) all(yield func(Value) bool) {
	for {
		if item, ok := next(); !ok || !yield(item) {
			return
		}
	}
}

// generate returns a generator that calls start when its first item is needed.
func (r *renderer) generate(start func() iterator) *generator {
	r.newObject()
	var next iterator
	done := false
	return &generator{func() (item Value, ok bool) {
		if done {
			return nil, false
		}
		r.spend(2)
		r.descend()
		if next == nil {
			r.newObject()
			next = start()
		}
		item, ok = next()
		r.ascend()
		done = !ok
		return item, ok
	}}
}

// indexed returns the length of a value whose items have positions, and a way to get them.
func (r *renderer) indexed(v Value) (n int, at func(int) Value, ok bool) {
	switch v := v.(type) {
	case []Value:
		return len(v), func(i int) Value { return v[i] }, true
	case tuple:
		return r.indexed(v.items)
	case span:
		return v.length(), func(i int) Value { return v.at(i) }, true
	case *Dict:
		return r.indexed(view{"keys", v})
	case view:
		return len(v.dict.entries), func(i int) Value { return v.at(r, i) }, true
	}
	_, ok = v.(undefined)
	return 0, nil, ok
}

func (r *renderer) iterate(v Value) iterator {
	r.spend(stepsPerObject)
	if g, ok := v.(*generator); ok {
		return g.next
	}
	if s, ok := asString(v); ok {
		return func() (Value, bool) {
			r.spend(3)
			_, size := utf8.DecodeRuneInString(s)
			character := s[:size]
			s = s[size:]
			return character, size > 0
		}
	}
	n, at, ok := r.indexed(v)
	if !ok {
		panic(wrongType("what is iterated", "a list, a dict or a string", v))
	}
	i := 0
	return func() (Value, bool) {
		if i == n {
			return nil, false
		}
		r.spend(2)
		i++
		return at(i - 1), true
	}
}

// list returns the items of v. The caller must not change them.
func (r *renderer) list(v Value) []Value {
	if items, ok := asItems(v); ok {
		return items
	}
	items := r.newList(0)
	for item := range r.iterate(v).all {
		items = r.push(items, item)
	}
	return items
}

func (r *renderer) unpack(v Value, n int) []Value {
	r.spend(n)
	items := r.list(v)
	if len(items) != n {
		panic(errorf("cannot unpack %d values into %d", len(items), n))
	}
	return items
}

func (r *renderer) length(v Value) int {
	if s, ok := asString(v); ok {
		return r.characters(s)
	}
	if items, ok := asItems(v); ok {
		return len(items)
	}
	r.spend(2)
	n, _, ok := r.indexed(v)
	if !ok {
		panic(wrongType("what is measured", "a list, a dict or a string", v))
	}
	return n
}

func truth(v Value) bool {
	switch v := v.(type) {
	case nil, undefined:
		return false
	case bool:
		return v
	case int:
		return v != 0
	case float64:
		return v != 0
	case string:
		return v != ""
	case markup:
		return v != ""
	case []Value:
		return len(v) > 0
	case tuple:
		return len(v.items) > 0
	case span:
		return v.length() > 0
	case *Dict:
		return len(v.entries) > 0
	case view:
		return len(v.dict.entries) > 0
	case *loop:
		if v.checkRunning(); v.size < 0 { // Jinja2 would test all the items now
			panic(unsupported("the truth of a filtered loop"))
		}
	}
	return true
}

func asString(v Value) (string, bool) {
	if m, ok := v.(markup); ok {
		return string(m), true
	}
	s, ok := v.(string)
	return s, ok
}

// asInt takes a bool for 0 or 1, as Python does.
func asInt(v Value) (int, bool) {
	if b, ok := v.(bool); ok {
		if b {
			return 1, true
		}
		return 0, true
	}
	n, ok := v.(int)
	return n, ok
}

func asFloat(v Value) (float64, bool) {
	if n, ok := asInt(v); ok {
		return float64(n), true
	}
	f, ok := v.(float64)
	return f, ok
}

// asItems returns the items of a list or tuple.
func asItems(v Value) ([]Value, bool) {
	if t, ok := v.(tuple); ok {
		return t.items, true
	}
	items, ok := v.([]Value)
	return items, ok
}

func is[T any](v Value) bool {
	_, ok := v.(T)
	return ok
}

// like returns s as markup if model is.
func like(model Value, s string) Value {
	if is[markup](model) {
		return markup(s)
	}
	return s
}

// likeItems returns items as a tuple if model is one.
func likeItems(model Value, items []Value) Value {
	if is[tuple](model) {
		return tuple{items: items}
	}
	return items
}

func needString(v Value, what string) string {
	s, ok := asString(v)
	if !ok {
		panic(wrongType(what, "a string", v))
	}
	return s
}

func needInt(v Value, what string) int {
	n, ok := asInt(v)
	if !ok {
		panic(wrongType(what, "an integer", v))
	}
	return n
}

func needDict(v Value, what string) *Dict {
	d, ok := v.(*Dict)
	if !ok {
		panic(wrongType(what, "a dict", v))
	}
	return d
}

func wrongType(what, want string, v Value) failure {
	switch v := v.(type) {
	case undefined:
		return v.failure()
	case *loop: // Python can measure and iterate it
		return unsupported("the loop as %s", what)
	}
	return errorf("%s must be %s, not %s", what, want, describe(v))
}

// describe names the type of v.
func describe(v Value) string {
	switch v := v.(type) {
	case nil:
		return "none"
	case undefined:
		return "an undefined value"
	case bool:
		return "a boolean"
	case int:
		return "an integer"
	case float64:
		return "a float"
	case string, markup:
		return "a string"
	case []Value:
		return "a list"
	case tuple:
		return "a tuple"
	case span:
		return "a range"
	case *Dict:
		return "a dict"
	case view:
		return "the " + v.part + " of a dict"
	case *generator:
		return "a generator (add |list)"
	case *namespace:
		return "a namespace"
	case *cycler:
		return "a cycler"
	case *loop:
		return "the loop"
	case *macro:
		return "a macro"
	case *method:
		return "the method " + v.name
	}
	return "a function"
}
