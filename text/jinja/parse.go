package jinja

import (
	"fmt"
	"slices"
	"strings"
)

// A parser turns tokens into statements, and notes the variables of each scope.
type parser struct {
	reads   map[string]*reads
	tokens  []token
	line    int
	nesting int
	scope   *scope
	macros  []*macroDefinition // those that enclose this place
	inFor   bool               // anywhere inside a for, even in a macro
	canExit bool               // break and continue are allowed
	unknown []token            // filters and tests that do not exist, and that no condition guards
}

func (p *parser) template() *Template {
	t := &Template{root: block{scope: newScope(nil)}}
	t.root.body, _ = p.statementsIn(t.root.scope)
	if len(p.unknown) > 0 {
		p.line = p.unknown[0].line
		panic(errorf("no filter or test is named %.40q", p.unknown[0].text))
	}
	globals := map[string]*address{}
	t.root.scope.resolve(func(name string) *address {
		if globals[name] == nil {
			globals[name] = &address{slot: len(t.globals)}
			t.globals = append(t.globals, name)
		}
		return globals[name]
	}, &p.line)
	t.reads = p.reads
	return t
}

func (p *parser) peek() token { return p.tokens[0] }

func (p *parser) peekSecond() token { return p.tokens[min(1, len(p.tokens)-1)] }

func (p *parser) next() token {
	t := p.peek()
	p.line = t.line
	if t.kind != endToken {
		p.tokens = p.tokens[1:]
	}
	return t
}

func (p *parser) skip(text string) bool {
	found := p.peek().is(text)
	if found {
		p.next()
	}
	return found
}

func (p *parser) expected(what string) failure {
	t := p.next()
	if t.kind == endToken {
		return errorf("expected %s before %s", what, t.text)
	}
	return errorf("expected %s, not %.40q", what, t.text)
}

func (p *parser) expect(text string) {
	if !p.skip(text) {
		panic(p.expected(fmt.Sprintf("%q", text)))
	}
}

func (p *parser) name() string {
	if p.peek().kind != nameToken {
		panic(p.expected("a name"))
	}
	return p.next().text
}

// deepen counts a level of the tree. A function that calls it defers restoreNesting.
func (p *parser) deepen() {
	p.nesting++
	if p.nesting > maxNesting {
		panic(errorf("its nesting is %w of %d levels", ErrLimit, maxNesting))
	}
}

func (p *parser) restoreNesting(nesting int) { p.nesting = nesting }

// in runs parse with s as the current scope.
func (p *parser) in(s *scope, parse func()) {
	outer := p.scope
	p.scope = s
	parse()
	p.scope = outer
}

// statementsIn parses up to one of the tags in ends, and returns its name.
// With no ends, it parses the rest of the template.
func (p *parser) statementsIn(s *scope, ends ...string) (body []statement, end string) {
	defer p.restoreNesting(p.nesting)
	p.deepen()
	defer func(outer *scope) { p.scope = outer }(p.scope)
	p.scope = s
	for {
		switch t := p.next(); {
		case t.kind == endToken && len(ends) == 0:
			return body, ""
		case t.kind == endToken:
			panic(errorf("expected %s before %s", strings.Join(ends, " or "), t.text))
		case t.kind == textToken:
			body = append(body, statement{printAction{constant{t.text}}, t.line})
		case t.is("{{"):
			body = append(body, statement{printAction{p.tuple(p.expression)}, t.line})
			p.expect("}}")
		default:
			tag := p.name()
			if slices.Contains(ends, tag) {
				return body, tag
			}
			body = append(body, statement{p.tag(tag), t.line})
			p.expect("%}")
		}
	}
}

// body parses the end of an opening tag, and the statements after it.
func (p *parser) body(s *scope, ends ...string) ([]statement, string) {
	p.skip(":")
	p.expect("%}")
	return p.statementsIn(s, ends...)
}

func (p *parser) block(s *scope, end string) block {
	body, _ := p.body(s, end)
	return block{s, body}
}

func (p *parser) tag(name string) action {
	switch name {
	case "if":
		return p.ifTag()
	case "for":
		return p.forTag()
	case "set":
		return p.setTag()
	case "with":
		return p.withTag()
	case "filter":
		return p.filterTag()
	case "macro":
		return p.macroTag()
	case "call":
		return p.callTag()
	case "generation":
		definition := &macroDefinition{name: "generation", block: block{scope: newScope(p.scope)}}
		p.macroBody(definition, "endgeneration")
		return printAction{&callExpr{callee: definition}}
	case "print":
		return printAction{concatExpr(p.items("%}", false))}
	case "break", "continue":
		if !p.canExit {
			panic(errorf("%s is outside a loop", name))
		}
		if name == "break" {
			return breakLoop
		}
		return continueLoop
	case "autoescape", "block", "extends", "from", "import", "include":
		panic(unsupported("the tag %q", name))
	}
	panic(errorf("unexpected tag %.40q", name))
}

func (p *parser) ifTag() action {
	p.scope.ifs++
	var branches ifAction
	for end := "elif"; end != "endif"; {
		b := branch{test: constant{true}, line: p.line}
		if end == "elif" {
			b.test = p.tuple(p.or)
			b.body, end = p.body(p.scope, "elif", "else", "endif")
		} else {
			b.body, end = p.body(p.scope, "endif")
		}
		branches = append(branches, b)
	}
	p.scope.ifs--
	return branches
}

func (p *parser) forTag() action {
	inFor, canExit := p.inFor, p.canExit
	p.inFor = true
	loop := &forAction{block: block{scope: newScope(p.scope)}}
	names := p.targets(false)
	loop.target = names.bind(loop.scope.declare)
	p.expect("in")
	loop.items = p.tuple(p.or)
	if p.skip("if") {
		loop.testScope = newScope(p.scope)
		loop.testTarget = names.bind(loop.testScope.declare)
		p.in(loop.testScope, func() { loop.test = p.expression() })
	}
	loop.recursive = p.skip("recursive")
	loop.variable = loop.scope.declare("loop")
	p.canExit = true
	var end string
	loop.body, end = p.body(loop.scope, "endfor", "else")
	if end == "else" {
		p.canExit = canExit && !loop.recursive
		loop.otherwise = p.block(newScope(p.scope), "endfor")
	}
	p.inFor, p.canExit = inFor, canExit
	return loop
}

func (p *parser) setTag() action {
	names := p.targets(true)
	if p.skip("=") {
		value := p.tuple(p.expression)
		return &setAction{names.bind(p.scope.store), value}
	}
	set := &captureAction{target: names.bind(p.scope.store)}
	s := newScope(p.scope)
	for p.skip("|") {
		p.in(s, func() { set.filters = append(set.filters, p.filter(nil)) })
	}
	// Jinja2 overlooks the variables of these filters, and fails if nothing else mentions them.
	s.ordered = nil
	clear(s.byName)
	set.block = p.block(s, "endset")
	return set
}

func (p *parser) filterTag() action {
	filtered := &captureAction{}
	s := newScope(p.scope)
	for more := true; more; more = p.skip("|") {
		p.in(s, func() { filtered.filters = append(filtered.filters, p.filter(nil)) })
	}
	for _, v := range s.ordered {
		p.scope.mention(v.name)
	}
	filtered.block = p.block(s, "endfilter")
	return filtered
}

func (p *parser) withTag() action {
	with := &withAction{}
	s := newScope(p.scope)
	for !p.peek().is("%}") {
		if len(with.bindings) > 0 {
			p.expect(",")
		}
		target := p.targets(false).bind(s.declare)
		p.expect("=")
		with.bindings = append(with.bindings, setAction{target, p.expression()})
	}
	with.block = p.block(s, "endwith")
	return with
}

func (p *parser) macroTag() action {
	definition := &macroDefinition{name: p.newName(), block: block{scope: newScope(p.scope)}}
	target := &target{variable: p.scope.store(definition.name)}
	p.signature(definition)
	p.macroBody(definition, "endmacro")
	return &setAction{target, definition}
}

func (p *parser) callTag() action {
	definition := &macroDefinition{name: "caller", block: block{scope: newScope(p.scope)}}
	if p.peek().is("(") {
		p.signature(definition)
	}
	call, ok := p.expression().(*callExpr)
	if !ok {
		panic(errorf("the call tag needs a call"))
	}
	call.arguments.named = append(call.arguments.named, keywordExpr{"caller", definition})
	p.macroBody(definition, "endcall")
	return callAction{call}
}

func (p *parser) signature(m *macroDefinition) {
	p.expect("(")
	hasDefaults := false
	for !p.skip(")") {
		if len(m.parameters) > 0 {
			p.expect(",")
		}
		name := p.newName()
		if v := m.scope.byName[name]; name == "caller" || v != nil && v.parameter {
			panic(unsupported("the parameter %.40q here", name))
		}
		param := macroParameter{variable: m.scope.declare(name)}
		if p.skip("=") {
			hasDefaults = true
			p.in(m.scope, func() { param.fallback = p.expression() })
		} else if hasDefaults {
			panic(errorf("the parameter %.40q needs a default, as an earlier one has", name))
		}
		m.parameters = append(m.parameters, param)
	}
}

func (p *parser) macroBody(m *macroDefinition, end string) {
	canExit := p.canExit
	p.canExit = false
	p.macros = append(p.macros, m)
	m.block = p.block(m.scope, end)
	p.macros = p.macros[:len(p.macros)-1]
	p.canExit = canExit
}

// newName parses the name of a variable that is about to get a value.
func (p *parser) newName() string {
	name := p.name()
	if _, isLiteral := literal(name); isLiteral || name == "loop" && p.inFor {
		panic(errorf("cannot assign to %q", name))
	}
	if isImplicit(name) && len(p.macros) > 0 {
		panic(unsupported("assigning to %q inside a macro", name))
	}
	return name
}

// targets parses what set, for or with assigns to. Its variables are not yet bound to a scope.
func (p *parser) targets(namespaces bool) *target {
	defer p.restoreNesting(p.nesting)
	p.deepen()
	first := p.target(namespaces)
	if !p.peek().is(",") {
		return first
	}
	all := &target{parts: []*target{first}}
	for p.skip(",") && !p.atTupleEnd() {
		all.parts = append(all.parts, p.target(namespaces))
	}
	return all
}

func (p *parser) target(namespaces bool) *target {
	switch {
	case p.skip("("):
		inner := p.targets(false)
		p.expect(")")
		return inner
	case namespaces && p.peekSecond().is("."):
		namespace := p.variable(p.name())
		p.next()
		return &target{namespace: namespace, name: p.name()}
	}
	return &target{name: p.newName()}
}
