package jinja

import (
	"strings"
	"unicode/utf8"
)

// dot serves v.name, which prefers an attribute to an item.
func (r *renderer) dot(v Value, name string) Value {
	if found, ok := r.attribute(v, name); ok {
		return found
	}
	if d, ok := v.(*Dict); ok {
		if found, ok := r.getName(d, name); ok {
			if strings.HasPrefix(name, "__") && strings.HasSuffix(name, "__") { // it may be one of Python's own
				panic(unsupported("the key %.40q after a dot", name))
			}
			return found
		}
	}
	r.spend(2)
	return undefined{name: name}
}

// item serves v[key], which prefers an item to an attribute.
func (r *renderer) item(v, key Value) Value {
	switch v := v.(type) {
	case undefined:
		panic(v.failure())
	case *Dict:
		if hash, ok := r.hash(key); ok {
			if found, ok := r.getByHash(v, hash); ok {
				return found
			}
		}
	}
	if name, ok := asString(key); ok {
		if found, ok := r.attribute(v, name); ok {
			return found
		}
		r.spend(2)
		return undefined{name: name}
	}
	if i, ok := asInt(key); ok && isSequence(v) {
		n := r.length(v)
		if i < 0 {
			i += n
		}
		if 0 <= i && i < n {
			return r.element(v, i)
		}
	}
	return undefined{name: "the item"}
}

// isSequence reports whether v can be indexed by position.
func isSequence(v Value) bool {
	switch v.(type) {
	case string, markup, []Value, tuple, span:
		return true
	}
	return false
}

func (r *renderer) element(sequence Value, i int) Value {
	if s, ok := asString(sequence); ok {
		return like(sequence, r.substring(s, i, i+1))
	}
	if items, ok := asItems(sequence); ok {
		return items[i]
	}
	return sequence.(span).at(i)
}

// attribute returns what Python's getattr finds. It knows the name of every public
// attribute, even of those that are left out, since none may pass for undefined.
func (r *renderer) attribute(v Value, name string) (Value, bool) {
	var f filter
	switch v := v.(type) {
	case undefined:
		if strings.HasPrefix(name, "_") { // it may be one of Python's own
			panic(unsupported("the attribute %.40q of %s", name, describe(v)))
		}
		panic(v.failure())
	case *loop:
		return v.attribute(r, name), true
	case *cycler:
		return v.attribute(name), true
	case *namespace:
		return r.getName(&v.attributes, name)
	case *Dict:
		switch name {
		case "get":
			f = dictGet
		case "keys", "values", "items":
			f = dictView
		case "copy":
			f = copyMethod
		case "fromkeys":
			f = refuse
		case "clear", "pop", "popitem", "setdefault", "update":
			return undefined{name, true}, true
		}
	case string:
		r.scan(name)
		f = stringMethods[name]
	case markup:
		r.scan(name)
		f = markupMethod(name)
	case []Value:
		switch name {
		case "copy":
			f = copyMethod
		case "append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort":
			return undefined{name, true}, true
		default:
			f = sequenceMethod(name)
		}
	case tuple:
		if v.group && name == "grouper" {
			return v.items[0], true
		}
		if v.group && name == "list" {
			return v.items[1], true
		}
		f = sequenceMethod(name)
	case nil, *method:
	default:
		if hasOtherAttribute(v, name) {
			panic(unsupported("the attribute %.40q of %s", name, describe(v)))
		}
	}
	if f == nil {
		return nil, false
	}
	r.spend(4)
	return &method{name, v, f}, true
}

// hasOtherAttribute reports whether a type whose attributes are all left out may have this one.
func hasOtherAttribute(v Value, name string) bool {
	switch v.(type) {
	case bool, int, float64:
		switch name {
		case "real", "imag", "numerator", "denominator", "conjugate", "as_integer_ratio", "is_integer",
			"bit_count", "bit_length", "to_bytes", "from_bytes", "hex", "fromhex", "from_number":
			return true
		}
	case span:
		return name == "start" || name == "stop" || name == "step" || name == "count" || name == "index"
	case view:
		return name == "isdisjoint" || name == "mapping"
	case *generator:
		return name == "close" || name == "send" || name == "throw" || strings.HasPrefix(name, "gi_")
	default:
		return true
	}
	return false
}

func dictGet(r *renderer, v Value, a arguments) Value {
	p := a.bind(parameter{"", required}, parameter{"", nil})
	if found, ok := r.get(v.(*Dict), p[0]); ok {
		return found
	}
	return p[1]
}

func dictView(_ *renderer, v Value, a arguments) Value {
	a.bind()
	return view{a.callee, v.(*Dict)}
}

// copyMethod need not copy, since nothing can change a list or dict.
func copyMethod(_ *renderer, v Value, a arguments) Value {
	a.bind()
	return v
}

func sequenceMethod(name string) filter {
	switch name {
	case "count":
		return func(r *renderer, v Value, a arguments) Value {
			sought, count := a.only(), 0
			for _, item := range r.list(v) {
				if r.equalItems(item, sought) {
					count++
				}
			}
			return count
		}
	case "index":
		return func(r *renderer, v Value, a arguments) Value {
			if len(a.list) > 1 {
				panic(unsupported("index of a list with a start"))
			}
			i := r.position(r.list(v), a.only())
			if i < 0 {
				panic(errorf("index did not find the item"))
			}
			return i
		}
	}
	return nil
}

// positions returns those that a slice selects from n items.
func positions(n int, start, stop, step Value) span {
	s := span{0, n, 1}
	if step != nil {
		s.step = needInt(step, "the step of a slice")
	}
	if s.step == 0 {
		panic(errorf("the step of a slice cannot be zero"))
	}
	lowest, highest := 0, n
	if s.step < 0 {
		lowest, highest = -1, n-1
		s.start, s.stop = highest, lowest
	}
	clamp := func(bound Value, fallback int) int {
		if bound == nil {
			return fallback
		}
		i := needInt(bound, "the bound of a slice")
		if i < 0 {
			i += n
		}
		return min(max(i, lowest), highest)
	}
	return span{clamp(start, s.start), clamp(stop, s.stop), s.step}
}

func (r *renderer) slice(v, start, stop, step Value) Value {
	if !isSequence(v) {
		panic(wrongType("what is sliced", "a list or a string", v))
	}
	r.spend(stepsPerObject)
	chosen := positions(r.length(v), start, stop, step)
	n := chosen.length()
	if s, ok := v.(span); ok {
		return span{s.at(chosen.start), s.at(chosen.stop), multiply(s.step, chosen.step)}
	}
	if items, ok := asItems(v); ok {
		if chosen.step == 1 {
			return likeItems(v, items[chosen.start:chosen.start+n])
		}
		picked := r.newList(n)
		for i := range n {
			picked = append(picked, items[chosen.at(i)])
		}
		return likeItems(v, picked)
	}
	s, _ := asString(v)
	if chosen.step == 1 {
		return like(v, r.substring(s, chosen.start, chosen.start+n))
	}
	r.decode(s)
	r.allocate(len(s), 1+utf8.UTFMax)
	characters := []rune(s)
	var picked strings.Builder
	for i := range n {
		picked.WriteRune(characters[chosen.at(i)])
	}
	return like(v, picked.String())
}
