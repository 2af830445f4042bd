package jinja

import (
	"slices"
	"strconv"
	"strings"
)

// missingElse names the value of "a if b" when b is false, which is meant to print as nothing.
const missingElse = "the missing else"

// Strict returns a template that fails where t would print None, or nothing for an undefined value, or would compare a number with its text.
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

// Variables lists the names that t may read from its variables, but for those that it or Jinja may define.
func (t *Template) Variables() []string {
	return slices.DeleteFunc(slices.Clone(t.globals), func(name string) bool { return !is[undefined](builtin(name)) || t.root.scope.assigns(name) })
}

// Mentions reports whether t may read a variable, which may also be one that Jinja defines.
func (t *Template) Mentions(name string) bool { return slices.Contains(t.globals, name) }

// Keys lists the constant keys that t looks up in a variable, as in row["a b"]. only is false if it also uses it otherwise.
func (t *Template) Keys(variable string) (keys []string, only bool) {
	if t.root.scope.assigns(variable) {
		return nil, false
	} else if r := t.reads[variable]; r != nil {
		return r.keys, r.others == 0
	}
	return nil, true
}

// assigns reports whether s or a scope inside it gives a name a value.
func (s *scope) assigns(name string) bool {
	v := s.byName[name]
	return v != nil && (v.set || v.parameter) || slices.ContainsFunc(s.children, func(inner *scope) bool { return inner.assigns(name) })
}

// checkComparable fails on "5" == 5, which is false though it is meant to hold.
func checkComparable(a, b Value) {
	for _, pair := range [...][2]Value{{a, b}, {b, a}} {
		text, _ := pair[0].(string)
		if _, err := strconv.ParseFloat(text, 64); err == nil && strings.ContainsAny(text, "0123456789") && (is[int](pair[1]) || is[float64](pair[1])) {
			panic(errorf("it compares the text %.40q with a number; convert that with | int or | float", text))
		}
	}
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
