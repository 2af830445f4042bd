package jinja

// builtin returns the value of a name that is not among the template's variables.
func builtin(name string) Value {
	switch name {
	case "range":
		return &function{name, callRange}
	case "dict":
		return &function{name, func(r *renderer, a arguments) Value { return callDict(r, a) }}
	case "namespace":
		return &function{name, callNamespace}
	case "joiner":
		return &function{name, callJoiner}
	case "raise_exception":
		return &function{name, func(r *renderer, a arguments) Value {
			panic(errorf("%.2000s", r.str(a.bind(parameter{"message", required})[0])))
		}}
	case "cycler":
		return &function{name, callCycler}
	case "lipsum":
		return &function{name, func(r *renderer, a arguments) Value { return refuse(r, nil, a) }}
	}
	return undefined{name: name}
}

// maxRange is the longest range that Jinja2's sandbox allows.
const maxRange = 100_000

func callRange(_ *renderer, a arguments) Value {
	p := a.bind(parameter{"", required}, parameter{"", nil}, parameter{"", 1})
	if len(a.list) == 1 {
		p[0], p[1] = 0, p[0]
	}
	const what = "an argument of range"
	s := span{needInt(p[0], what), needInt(p[1], what), needInt(p[2], what)}
	if s.step == 0 {
		panic(errorf("the step of range cannot be zero"))
	}
	if s.length() > maxRange {
		panic(errorf("the range is %w of %d numbers", ErrLimit, maxRange))
	}
	return s
}

func callDict(r *renderer, a arguments) *Dict {
	d := r.newDict()
	source := arguments{callee: a.callee, list: a.list}.bind(parameter{"", tuple{}})[0]
	switch source := source.(type) {
	case *Dict:
		for _, e := range source.entries {
			r.put(d, e.key, e.value)
		}
	case undefined:
		panic(source.failure())
	default:
		for item := range r.iterate(source).all {
			pair := r.unpack(item, 2)
			r.put(d, pair[0], pair[1])
		}
	}
	for _, e := range a.keywords() {
		r.put(d, e.key, e.value)
	}
	return d
}

func callNamespace(r *renderer, a arguments) Value {
	ns := &namespace{}
	for _, e := range callDict(r, a).entries {
		ns.set(r, e.key, e.value)
	}
	return ns
}

// callJoiner returns a function that gives nothing at first, and then a separator.
func callJoiner(r *renderer, a arguments) Value {
	r.newObject()
	separator := a.bind(parameter{"sep", ", "})[0]
	var next Value = ""
	return &function{"joiner", func(_ *renderer, a arguments) Value {
		a.bind()
		now := next
		next = separator
		return now
	}}
}

// A cycler gives its items in turn, without end.
type cycler struct {
	items    []Value
	position int
}

func callCycler(r *renderer, a arguments) Value {
	if len(a.list) == 0 || a.named != nil {
		panic(errorf("cycler needs values without names"))
	}
	r.allocate(len(a.list), itemBytes)
	return &cycler{items: a.list}
}

func (c *cycler) attribute(name string) Value {
	switch name {
	case "current":
		return c.items[c.position]
	case "next":
		return &method{name, c, plain(func(*renderer, Value) Value {
			item := c.items[c.position]
			c.position = (c.position + 1) % len(c.items)
			return item
		})}
	case "reset":
		return &method{name, c, plain(func(*renderer, Value) Value {
			c.position = 0
			return nil
		})}
	}
	panic(unsupported("the attribute %.40q of a cycler", name))
}
