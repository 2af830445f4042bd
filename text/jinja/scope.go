package jinja

// A scope is a part of a template with variables of its own: the whole, or the
// body of a loop, a macro or another block, except that of an if.
//
// Jinja2 decides what a name means when it compiles. A variable that a scope sets
// is its own from the scope's start, and begins as a copy of the variable of that
// name in an outer scope, if one mentions it. Otherwise it begins as the template's
// input, unless its first mention sets it outside any if. Then it begins undefined,
// which an inner scope that runs earlier can see.
type scope struct {
	parent   *scope
	children []*scope
	byName   map[string]*variable
	ordered  []*variable
	uses     []*nameExpr
	slots    []*variable // those of ordered that have a place in the frame
	ifs      int         // how many ifs the parser is inside, in this scope
}

type variable struct {
	name                    string
	parameter, set, setOnly bool // setOnly: its first mention sets it, outside any if
	home                    address
	source                  *address // where its first value comes from, if anywhere
	undefined               Value
}

// An address is a slot in the frame of a scope, or one of the renderer's globals.
type address struct {
	scope *scope // nil for a global
	slot  int
}

func newScope(parent *scope) *scope {
	s := &scope{parent: parent, byName: map[string]*variable{}}
	if parent != nil {
		parent.children = append(parent.children, s)
	}
	return s
}

func (s *scope) mention(name string) *variable {
	v := s.byName[name]
	if v == nil {
		v = &variable{name: name, undefined: undefined{name: name}}
		s.byName[name] = v
		s.ordered = append(s.ordered, v)
	}
	return v
}

func (s *scope) store(name string) *variable {
	first := s.byName[name] == nil
	v := s.mention(name)
	v.set = true
	if first {
		v.setOnly = s.ifs == 0
	}
	return v
}

func (s *scope) declare(name string) *variable {
	v := s.mention(name)
	v.parameter = true
	return v
}

func (s *scope) find(name string) *variable {
	for ; s != nil; s = s.parent {
		if v := s.byName[name]; v != nil {
			return v
		}
	}
	return nil
}

// resolve gives every name in s and its inner scopes an address. global returns that of an input.
func (s *scope) resolve(global func(name string) *address, line *int) {
	for _, v := range s.ordered {
		switch outer := s.parent.find(v.name); {
		case v.parameter:
		case outer != nil:
			v.source = &outer.home
		case !v.setOnly:
			v.source = global(v.name)
		}
		if v.parameter || v.set {
			v.home = address{s, len(s.slots)}
			s.slots = append(s.slots, v)
		} else {
			v.home = *v.source
		}
	}
	for _, use := range s.uses {
		v := s.find(use.name)
		if v == nil || use.name == "self" && !v.parameter {
			*line = use.line
			panic(unsupported("the variable %.40q in this place", use.name))
		}
		use.address = v.home
	}
	for _, child := range s.children {
		child.resolve(global, line)
	}
}

// A frame holds the variables of a scope while it runs. Once it has ended, it has no scope.
type frame struct {
	scope  *scope
	parent *frame
	slots  []Value
}

func (r *renderer) newFrame(s *scope, parent *frame) *frame {
	r.spend(stepsPerObject)
	r.hold(len(s.slots) * slotBytes)
	f := &frame{s, parent, make([]Value, len(s.slots))}
	r.reset(f)
	return f
}

// reset gives the variables their first values.
func (r *renderer) reset(f *frame) {
	r.spend(1 + len(f.slots))
	for i, v := range f.scope.slots {
		if v.source != nil {
			f.slots[i] = r.load(f, *v.source)
		} else {
			f.slots[i] = v.undefined
		}
	}
}

func (f *frame) end() { *f = frame{} }

func (f *frame) set(v *variable, value Value) { f.slots[v.home.slot] = value }

func (r *renderer) load(f *frame, a address) Value {
	if a.scope == nil {
		return r.globals[a.slot]
	}
	for f.scope != a.scope {
		if f.scope == nil {
			panic(unsupported("using a macro or a loop after the block that made it has ended"))
		}
		r.steps++
		f = f.parent
	}
	return f.slots[a.slot]
}
