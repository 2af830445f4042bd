package jinja

import "strings"

type statement struct {
	action
	line int
}

type action interface {
	run(r *renderer, f *frame) flow
}

// A flow says how a statement ended. It is also the action of break and continue.
type flow uint8

const (
	proceed flow = iota
	breakLoop
	continueLoop
)

func (exit flow) run(*renderer, *frame) flow { return exit }

func (r *renderer) run(body []statement, f *frame) flow {
	stack := r.stack
	for _, s := range body {
		r.line = s.line
		r.spend(1)
		exit := s.run(r, f)
		r.stack = stack
		if exit != proceed {
			return exit
		}
	}
	return proceed
}

// capture returns what write prints.
func (r *renderer) capture(write func()) string {
	outer, line := r.out, r.line
	r.out = r.newBuffer()
	write()
	text := r.out.String()
	r.out, r.line = outer, line
	return text
}

// A block is statements with a scope of their own.
type block struct {
	scope *scope
	body  []statement
}

func (b block) run(r *renderer, outer *frame) flow {
	f := r.newFrame(b.scope, outer)
	defer f.end()
	return r.run(b.body, f)
}

type printAction struct{ value expr }

func (a printAction) run(r *renderer, f *frame) flow {
	r.out.write(r.str(r.eval(a.value, f)))
	return proceed
}

// A callAction is the call tag.
type callAction struct{ call *callExpr }

func (a callAction) run(r *renderer, f *frame) flow {
	r.out.write(needString(r.eval(a.call, f), "the result of a call block"))
	return proceed
}

type ifAction []branch

type branch struct {
	test expr
	body []statement
	line int
}

func (a ifAction) run(r *renderer, f *frame) flow {
	for i := range a {
		r.line = a[i].line
		if truth(r.eval(a[i].test, f)) {
			return r.run(a[i].body, f)
		}
	}
	return proceed
}

type setAction struct {
	target *target
	value  expr
}

func (a *setAction) run(r *renderer, f *frame) flow {
	a.target.assign(r, f, r.eval(a.value, f))
	return proceed
}

type withAction struct {
	block
	bindings []setAction
}

func (a *withAction) run(r *renderer, outer *frame) flow {
	f := r.newFrame(a.scope, outer)
	defer f.end()
	for _, b := range a.bindings {
		b.target.assign(r, f, r.eval(b.value, outer))
	}
	return r.run(a.body, f)
}

// A captureAction filters the text of a block. A set block assigns the result,
// and a filter block, which has no target, prints it.
type captureAction struct {
	block
	filters []*filterExpr
	target  *target
}

func (a *captureAction) run(r *renderer, outer *frame) flow {
	f := r.newFrame(a.scope, outer)
	defer f.end()
	var exit flow
	var v Value = r.capture(func() { exit = r.run(a.body, f) })
	if exit != proceed {
		return exit
	}
	for _, filter := range a.filters {
		v = filter.apply(r, f, v)
	}
	if a.target != nil {
		a.target.assign(r, outer, v)
	} else {
		r.out.write(needString(v, "the result of a filter block"))
	}
	return proceed
}

// A target is a variable, an attribute of a namespace, or several targets to unpack into.
type target struct {
	name      string
	variable  *variable
	namespace *nameExpr
	parts     []*target
}

// bind returns a copy of t with the variables that find gives for its names.
func (t *target) bind(find func(name string) *variable) *target {
	switch {
	case t.namespace != nil:
		return t
	case t.parts == nil:
		return &target{variable: find(t.name)}
	}
	bound := &target{}
	for _, part := range t.parts {
		bound.parts = append(bound.parts, part.bind(find))
	}
	return bound
}

func (t *target) assign(r *renderer, f *frame, v Value) {
	switch {
	case t.variable != nil:
		f.set(t.variable, v)
	case t.namespace != nil:
		ns, ok := r.eval(t.namespace, f).(*namespace)
		if !ok {
			panic(errorf("cannot set an attribute of %.40q, which is not a namespace", t.namespace.name))
		}
		ns.set(r, t.name, v)
	default:
		for i, item := range r.unpack(v, len(t.parts)) {
			t.parts[i].assign(r, f, item)
		}
	}
}

// read returns the values of t's variables, in t's shape.
func (t *target) read(r *renderer, f *frame) Value {
	if t.variable != nil {
		return r.load(f, t.variable.home)
	}
	items := r.newList(len(t.parts))
	for _, part := range t.parts {
		items = append(items, part.read(r, f))
	}
	return tuple{items: items}
}

// A namespace is the one value that a template can change.
type namespace struct{ attributes Dict }

func (ns *namespace) set(r *renderer, key, v Value) {
	if name, _ := asString(key); strings.HasPrefix(name, "_") {
		panic(errorf("the attribute %.40q of a namespace cannot start with an underscore", name))
	}
	r.put(&ns.attributes, key, v)
}
