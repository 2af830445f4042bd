package jinja

import "slices"

// missingElse names the value of "a if b" when b is false, which is meant to print as nothing.
const missingElse = "the missing else"

// Strict returns a template that fails where t would print None, or nothing for an undefined value.
func (t *Template) Strict() *Template {
	strict := *t
	strict.strict = true
	return &strict
}

func checkPrintable(v Value) {
	if u, ok := v.(undefined); ok && u.name != missingElse {
		panic(u.failure())
	} else if v == nil {
		panic(errorf(`it prints a null; to allow that, write {{ value or "" }}`))
	}
}

// Variables lists the names that t may read from its variables, but for those that Jinja defines itself.
func (t *Template) Variables() []string {
	return slices.DeleteFunc(slices.Clone(t.globals), func(name string) bool { return !is[undefined](builtin(name)) })
}

// Mentions reports whether t may read a variable, which may also be one that Jinja defines.
func (t *Template) Mentions(name string) bool { return slices.Contains(t.globals, name) }

// Keys lists the constant keys that t looks up in a variable, as in row["a b"]. only is false if it also uses it otherwise.
func (t *Template) Keys(variable string) (keys []string, only bool) {
	if r := t.reads[variable]; r != nil {
		return r.keys, r.others == 0
	}
	return nil, true
}

// reads is how a template uses a name.
type reads struct {
	keys   []string
	others int
}

func (p *parser) readsOf(name string) *reads {
	if p.reads == nil {
		p.reads = map[string]*reads{}
	}
	if p.reads[name] == nil {
		p.reads[name] = &reads{}
	}
	return p.reads[name]
}

func (p *parser) noteKey(subject, key expr) {
	variable, named := subject.(*nameExpr)
	c, _ := key.(constant)
	name, isText := c.value.(string)
	if named && isText && !slices.Contains([]string{"items", "keys", "values", "get"}, name) {
		r := p.readsOf(variable.name)
		r.keys, r.others = append(r.keys, name), r.others-1
	}
}
