package jinja

import "slices"

// A filter is a filter, a test or a method: a function of a subject and arguments.
type filter func(r *renderer, subject Value, a arguments) Value

// A method is a filter with its subject, as in text.strip.
type method struct {
	name    string
	subject Value
	filter  filter
}

// A function is one of the globals, such as range.
type function struct {
	name string
	call func(r *renderer, a arguments) Value
}

func (r *renderer) call(callee Value, a arguments) Value {
	switch c := callee.(type) {
	case *method:
		a.callee = c.name
		r.spend(stepsPerObject)
		return c.filter(r, c.subject, a)
	case *macro:
		return c.call(r, a)
	case *loop:
		a.callee = "loop"
		return c.recurse(r, a)
	case *function:
		a.callee = c.name
		r.spend(stepsPerObject)
		return c.call(r, a)
	case Func:
		a.callee = "the function"
		argument := needString(a.bind(parameter{"format", required})[0], "the function's argument")
		r.spend(stepsPerObject * (1 + len(argument)))
		text, err := c(argument)
		if err != nil {
			panic(failure{err})
		}
		r.allocate(1, len(text))
		return text
	}
	panic(wrongType("what is called", "a function", callee))
}

// arguments are those of one call.
type arguments struct {
	callee string
	list   []Value
	named  *Dict // nil if there are none
}

func (a *arguments) add(r *renderer, name string, v Value) {
	if name == "_loop_vars" || name == "_block_vars" { // Jinja2 takes them for its own
		panic(unsupported("the argument %q", name))
	}
	if a.named == nil {
		a.named = r.newDict()
	}
	if _, ok := r.get(a.named, name); ok {
		panic(errorf("the argument %.40q is given twice", name))
	}
	r.put(a.named, name, v)
}

func (a arguments) keywords() []entry {
	if a.named == nil {
		return nil
	}
	return a.named.entries
}

// A parameter of a built-in has a default or is required. One without a name can only be given by position.
type parameter struct {
	name     string
	fallback Value
}

type noDefault struct{}

var required Value = noDefault{}

// bind returns the value of each parameter.
func (a arguments) bind(parameters ...parameter) (values [4]Value) {
	if len(a.list) > len(parameters) {
		panic(errorf("%s takes at most %d arguments, not %d", a.callee, len(parameters), len(a.list)))
	}
	for i, p := range parameters {
		values[i] = p.fallback
	}
	copy(values[:], a.list)
	for _, e := range a.keywords() {
		i := slices.IndexFunc(parameters, func(p parameter) bool { return p.name != "" && p.name == e.key })
		if i < len(a.list) {
			panic(errorf("%s cannot take the argument %.40q here", a.callee, e.key))
		}
		values[i] = e.value
	}
	for i := range parameters {
		if _, missing := values[i].(noDefault); missing {
			panic(errorf("%s needs at least %d arguments", a.callee, i+1))
		}
	}
	return values
}

// only returns the one argument, which has no name.
func (a arguments) only() Value { return a.bind(parameter{"", required})[0] }

// plain makes a filter that takes no arguments.
func plain[T any](f func(*renderer, Value) T) filter {
	return func(r *renderer, v Value, a arguments) Value {
		a.bind()
		return f(r, v)
	}
}

// lookUp returns a filter or test, or one that fails if there is none of that name.
func lookUp(table map[string]filter, kind, name string) filter {
	if f := table[name]; f != nil {
		return f
	}
	return func(*renderer, Value, arguments) Value { panic(errorf("no %s is named %.40q", kind, name)) }
}

// refuse stands for a filter or method that Jinja2 has, and that is left out.
func refuse(_ *renderer, _ Value, a arguments) Value { panic(unsupported("%q", a.callee)) }
