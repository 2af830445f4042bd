package jinja

import (
	"slices"
	"strings"
)

// getter returns a function that follows a path such as "user.name" from an
// item. Unless fallback is none, it stands in for each step that is undefined.
func (r *renderer) getter(attribute, fallback Value) func(Value) Value {
	var path []Value
	if s, ok := asString(attribute); ok {
		for part := range strings.SplitSeq(s, ".") {
			path = r.push(path, r.pathKey(part))
		}
	} else if attribute != nil {
		path = []Value{attribute}
	}
	return func(v Value) Value {
		for _, key := range path {
			r.spend(2)
			if v = r.item(v, key); fallback != nil && is[undefined](v) {
				v = fallback
			}
		}
		return v
	}
}

// keyGetter is getter for a key to compare, which is in lower case unless case matters.
func (r *renderer) keyGetter(attribute, fallback, caseSensitive Value) func(Value) Value {
	get, fold := r.getter(attribute, fallback), !truth(caseSensitive)
	return func(v Value) Value {
		v = get(v)
		if s, ok := asString(v); ok && fold {
			return r.lower(s)
		}
		return v
	}
}

func firstFilter(r *renderer, v Value) Value {
	if item, ok := r.iterate(v)(); ok {
		return item
	}
	return undefined{name: "the first item"}
}

func lastFilter(r *renderer, v Value) Value {
	if isSequence(v) {
		return r.item(v, -1)
	}
	n, at, ok := r.indexed(v)
	if !ok {
		panic(wrongType("the subject of last", "a list, a dict or a string", v))
	}
	if n == 0 {
		return undefined{name: "the last item"}
	}
	return at(n - 1)
}

func reverseFilter(r *renderer, v Value) Value {
	if _, ok := asString(v); ok {
		return r.slice(v, nil, nil, -1)
	}
	n, at, ok := r.indexed(v)
	if !ok {
		return r.slice(r.list(v), nil, nil, -1)
	}
	return r.generate(func() iterator {
		return func() (Value, bool) {
			if n == 0 {
				return nil, false
			}
			n--
			return at(n), true
		}
	})
}

func itemsFilter(r *renderer, v Value) Value {
	return r.generate(func() iterator {
		if is[undefined](v) {
			return r.iterate(v)
		}
		return r.iterate(view{"items", needDict(v, "the subject of items")})
	})
}

func joinFilter(r *renderer, v Value, a arguments) Value {
	p := a.bind(parameter{"d", ""}, parameter{"attribute", nil})
	get := r.getter(p[1], nil)
	return r.join(v, r.str(p[0]), func(item Value) string { return r.str(get(item)) })
}

func sumFilter(r *renderer, v Value, a arguments) Value {
	p := a.bind(parameter{"attribute", nil}, parameter{"start", 0})
	get, total := r.getter(p[0], nil), p[1]
	if _, ok := asString(total); ok {
		panic(errorf("sum cannot add strings; use join"))
	}
	for item := range r.iterate(v).all {
		total = r.arithmetic("+", total, get(item))
	}
	return total
}

// extremeFilter serves min and max.
func extremeFilter(r *renderer, v Value, a arguments) Value {
	p := a.bind(parameter{"case_sensitive", false}, parameter{"attribute", nil})
	key, better := r.keyGetter(p[1], nil, p[0]), "<"
	if a.callee == "max" {
		better = ">"
	}
	next := r.iterate(v)
	best, ok := next()
	if !ok {
		return undefined{name: "the " + a.callee + " of nothing"}
	}
	bestKey := key(best)
	for item := range next.all {
		if k := key(item); r.compare(better, k, bestKey) {
			best, bestKey = item, k
		}
	}
	return best
}

// transform returns a generator of what a step makes of each item, without the
// items for which it returns false. A subject that is false has no items.
func (r *renderer) transform(v Value, prepare func() func(Value) (Value, bool)) *generator {
	return r.generate(func() iterator {
		if !truth(v) {
			return r.iterate(undefined{})
		}
		step, source := prepare(), r.iterate(v)
		return func() (Value, bool) {
			for item := range source.all {
				if result, ok := step(item); ok {
					return result, true
				}
			}
			return nil, false
		}
	})
}

// byName returns the filter or test that the first argument names, with the other arguments bound.
func (r *renderer) byName(table map[string]filter, kind string, a arguments) func(Value) Value {
	name := needString(a.list[0], "the name of a "+kind)
	r.scan(name)
	r.allocate(len(a.list), itemBytes)
	f := lookUp(table, kind, name)
	return func(v Value) Value {
		r.spend(3)
		return f(r, v, arguments{name, a.list[1:], a.named})
	}
}

func mapFilter(r *renderer, v Value, a arguments) Value {
	r.allocate(len(a.list), itemBytes)
	return r.transform(v, func() func(Value) (Value, bool) {
		var apply func(Value) Value
		if len(a.list) > 0 {
			apply = r.byName(filters, "filter", a)
		} else {
			p := a.bind(parameter{"attribute", required}, parameter{"default", nil})
			apply = r.getter(p[0], p[1])
		}
		return func(item Value) (Value, bool) { return apply(item), true }
	})
}

// selectFilter serves select, reject, selectattr and rejectattr.
func selectFilter(r *renderer, v Value, a arguments) Value {
	r.allocate(len(a.list), itemBytes)
	return r.transform(v, func() func(Value) (Value, bool) {
		var attribute Value
		if strings.HasSuffix(a.callee, "attr") {
			if len(a.list) == 0 {
				panic(errorf("%s needs an attribute", a.callee))
			}
			attribute, a.list = a.list[0], a.list[1:]
		}
		get, wanted := r.getter(attribute, nil), strings.HasPrefix(a.callee, "select")
		test := func(v Value) Value { return v }
		if len(a.list) > 0 {
			test = r.byName(tests, "test", a)
		}
		return func(item Value) (Value, bool) { return item, truth(test(get(item))) == wanted }
	})
}

func uniqueFilter(r *renderer, v Value, a arguments) Value {
	p := a.bind(parameter{"case_sensitive", false}, parameter{"attribute", nil})
	return r.generate(func() iterator {
		key, seen, source := r.keyGetter(p[1], nil, p[0]), r.newDict(), r.iterate(v)
		return func() (Value, bool) {
			for item := range source.all {
				before := len(seen.entries)
				if r.put(seen, key(item), nil); len(seen.entries) > before {
					return item, true
				}
			}
			return nil, false
		}
	})
}

func batchFilter(r *renderer, v Value, a arguments) Value {
	p := a.bind(parameter{"linecount", required}, parameter{"fill_with", nil})
	size, ok := p[0].(int)
	if !ok || size < 1 {
		panic(unsupported("batch with a size that is not a positive integer"))
	}
	return r.generate(func() iterator {
		source := r.iterate(v)
		var batch []Value
		return func() (Value, bool) {
			for item := range source.all {
				if full := batch; len(full) == size {
					batch = r.push(nil, item)
					return full, true
				}
				batch = r.push(batch, item)
			}
			last := batch
			batch = nil
			for len(last) > 0 && len(last) < size && p[1] != nil {
				last = r.push(last, p[1])
			}
			return last, len(last) > 0
		}
	})
}

// sliceFilter deals the items into columns. The first ones take any that are left over.
func sliceFilter(r *renderer, v Value, a arguments) Value {
	p := a.bind(parameter{"slices", required}, parameter{"fill_with", nil})
	return r.generate(func() iterator {
		rest, columns := r.list(v), needInt(p[0], "the number of slices")
		if columns == 0 {
			panic(errZero)
		}
		size, longer := len(rest)/columns, len(rest)%columns
		return func() (column Value, ok bool) {
			if columns <= 0 {
				return nil, false
			}
			columns--
			longer--
			if longer >= 0 {
				column, rest = rest[:size+1], rest[size+1:]
			} else if p[1] != nil {
				column, rest = r.concatItems(rest[:size], []Value{p[1]}), rest[size:]
			} else {
				column, rest = rest[:size], rest[size:]
			}
			return column, true
		}
	})
}

// sorted returns the items of v in the order of their keys. Equal ones keep their order, even in reverse.
func (r *renderer) sorted(v Value, key func(Value) Value, reverse Value) []Value {
	items := r.list(v)
	type keyed struct {
		key      Value
		position int
	}
	r.allocate(len(items), itemBytes)
	keys := make([]keyed, len(items))
	for i, item := range items {
		keys[i] = keyed{key(item), i}
	}
	direction := 1
	if needInt(reverse, "reverse") != 0 {
		direction = -1
	}
	slices.SortFunc(keys, func(a, b keyed) int {
		r.spend(2)
		if order := r.order(a.key, b.key); order != 0 {
			return direction * order
		}
		return a.position - b.position
	})
	result := r.newList(len(items))
	for _, k := range keys {
		result = append(result, items[k.position])
	}
	return result
}

func sortFilter(r *renderer, v Value, a arguments) Value {
	p := a.bind(parameter{"reverse", false}, parameter{"case_sensitive", false}, parameter{"attribute", nil})
	attributes := []Value{p[2]}
	if s, ok := asString(p[2]); ok {
		attributes = r.splitAt(s, ",", -1, false)
	}
	var getters []func(Value) Value
	for _, attribute := range attributes {
		r.newObject()
		getters = append(getters, r.keyGetter(attribute, nil, p[1]))
	}
	return r.sorted(v, func(item Value) Value {
		key := r.newList(len(getters))
		for _, get := range getters {
			key = append(key, get(item))
		}
		return key
	}, p[0])
}

func dictsortFilter(r *renderer, v Value, a arguments) Value {
	p := a.bind(parameter{"case_sensitive", false}, parameter{"by", "key"}, parameter{"reverse", false})
	position := r.position([]Value{"key", "value"}, p[1])
	if position < 0 {
		panic(errorf(`dictsort sorts by "key" or "value"`))
	}
	return r.sorted(view{"items", needDict(v, "the subject of dictsort")}, r.keyGetter(position, nil, p[0]), p[2])
}

func groupbyFilter(r *renderer, v Value, a arguments) Value {
	p := a.bind(parameter{"attribute", required}, parameter{"default", nil}, parameter{"case_sensitive", false})
	key, label := r.keyGetter(p[0], p[1], p[2]), r.getter(p[0], p[1])
	groups := r.newList(0)
	for rest := r.sorted(v, key, false); len(rest) > 0; {
		first, n := key(rest[0]), 1
		for n < len(rest) && r.equalItems(first, key(rest[n])) {
			n++
		}
		groups = r.push(groups, tuple{append(r.newList(2), label(rest[0]), rest[:n]), true})
		rest = rest[n:]
	}
	return groups
}
