package jinja

// A macroDefinition is a macro, or the body of a call or generation block.
type macroDefinition struct {
	block
	name       string
	parameters []macroParameter

	// The implicit parameters, which a macro has only if its body names them.
	caller, varargs, kwargs *variable
}

type macroParameter struct {
	variable *variable
	fallback expr // or nil
}

func isImplicit(name string) bool { return name == "caller" || name == "varargs" || name == "kwargs" }

// accept adds an implicit parameter, unless one of that name is declared.
func (m *macroDefinition) accept(name string) {
	if m.scope.mention(name).parameter {
		return
	}
	switch v := m.scope.declare(name); name {
	case "caller":
		m.caller = v
	case "varargs":
		m.varargs = v
	default:
		m.kwargs = v
	}
}

func (m *macroDefinition) eval(r *renderer, f *frame) Value {
	r.spend(stepsPerObject)
	return &macro{m, f}
}

type macro struct {
	*macroDefinition
	outer *frame
}

func (m *macro) call(r *renderer, a arguments) Value {
	r.descend()
	defer r.ascend()
	f := r.newFrame(m.scope, m.outer)
	defer f.end()
	for _, p := range m.pass(r, f, a) {
		f.set(p.variable, r.eval(p.fallback, f))
	}
	return r.capture(func() { r.run(m.body, f) })
}

// pass puts the arguments in f, and returns the parameters that need their defaults.
func (m *macro) pass(r *renderer, f *frame, a arguments) (missing []macroParameter) {
	var taken map[Value]bool
	take := func(v *variable) bool {
		if a.named == nil {
			return false
		}
		value, ok := r.get(a.named, v.name)
		if !ok {
			return false
		}
		if taken == nil {
			taken = map[Value]bool{}
		}
		r.spend(stepsPerObject)
		taken[v.name] = true
		if value != nil || v != m.caller { // a caller of none is no caller
			f.set(v, value)
		}
		return true
	}
	for i, p := range m.parameters {
		if i < len(a.list) {
			f.set(p.variable, a.list[i])
		} else if !take(p.variable) && p.fallback != nil {
			missing = append(missing, p)
		}
	}
	if m.caller != nil {
		take(m.caller)
	}
	extra := a.list[min(len(m.parameters), len(a.list)):]
	if m.varargs != nil {
		r.allocate(len(extra), itemBytes)
		f.set(m.varargs, tuple{items: extra})
	} else if len(extra) > 0 {
		panic(errorf("the macro %.40q takes at most %d arguments, not %d", m.name, len(m.parameters), len(a.list)))
	}
	var others *Dict
	if m.kwargs != nil {
		others = r.newDict()
		f.set(m.kwargs, others)
	}
	for _, e := range a.keywords() {
		if taken[e.key] {
			continue
		}
		if others == nil {
			panic(errorf("the macro %.40q cannot take the argument %.40q here", m.name, e.key))
		}
		r.put(others, e.key, e.value)
	}
	return missing
}
