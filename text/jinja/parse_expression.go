package jinja

import (
	"slices"
	"strconv"
	"strings"
)

// The functions from expression to primary go from the loosest operator to the tightest.

func (p *parser) atTupleEnd() bool {
	return p.peek().is("}}") || p.peek().is("%}") || p.peek().is(")")
}

// tuple parses one item, or several with commas between them.
func (p *parser) tuple(item func() expr) expr {
	first := item()
	if !p.peek().is(",") {
		return first
	}
	items := []expr{first}
	for p.skip(",") && !p.atTupleEnd() {
		items = append(items, item())
	}
	return newSequenceExpr(items, true)
}

// separated calls item for each of the items before end, which it leaves unread.
func (p *parser) separated(end string, trailingComma bool, item func()) {
	for first := true; !p.peek().is(end); first = false {
		if !first {
			p.expect(",")
			if trailingComma && p.peek().is(end) {
				return
			}
		}
		item()
	}
}

func (p *parser) items(end string, trailingComma bool) (items []expr) {
	p.separated(end, trailingComma, func() { items = append(items, p.expression()) })
	return items
}

func (p *parser) expression() expr {
	defer p.restoreNesting(p.nesting)
	p.deepen()
	unknown := len(p.unknown)
	e := p.or()
	for p.skip("if") {
		p.deepen()
		conditional := &conditionalExpr{then: e, test: p.or(), otherwise: constant{undefined{name: missingElse}}}
		if p.skip("else") {
			conditional.otherwise = p.expression()
		}
		e = conditional
		p.unknown = p.unknown[:unknown]
	}
	return e
}

// chain parses operators of one precedence, which group from the left.
func (p *parser) chain(operand func() expr, operators ...string) expr {
	defer p.restoreNesting(p.nesting)
	e := operand()
	for slices.ContainsFunc(operators, p.peek().is) {
		p.deepen()
		switch operator := p.next().text; operator {
		case "and", "or":
			e = &logicalExpr{e, operand(), operator == "or"}
		default:
			e = &arithmeticExpr{e, operand(), operator}
		}
	}
	return e
}

func (p *parser) or() expr  { return p.chain(p.and, "or") }
func (p *parser) and() expr { return p.chain(p.not, "and") }

func (p *parser) not() expr {
	if !p.skip("not") {
		return p.comparison()
	}
	defer p.restoreNesting(p.nesting)
	p.deepen()
	return notExpr{p.not()}
}

func (p *parser) comparison() expr {
	e := &comparisonExpr{first: p.sum()}
	for {
		var operator string
		switch t := p.peek(); {
		case slices.ContainsFunc([]string{"==", "!=", "<", "<=", ">", ">=", "in"}, t.is):
			operator = p.next().text
		case t.is("not") && p.peekSecond().is("in"):
			operator = p.next().text + " " + p.next().text
		case len(e.rest) == 0:
			return e.first
		default:
			return e
		}
		e.rest = append(e.rest, comparand{operator, p.sum()})
	}
}

func (p *parser) sum() expr { return p.chain(p.concatenation, "+", "-") }

func (p *parser) concatenation() expr {
	parts := concatExpr{p.product()}
	for p.skip("~") {
		parts = append(parts, p.product())
	}
	if len(parts) == 1 {
		return parts[0]
	}
	return parts
}

func (p *parser) product() expr { return p.chain(p.power, "*", "/", "//", "%") }
func (p *parser) power() expr   { return p.chain(p.filtered, "**") }

func (p *parser) filtered() expr {
	defer p.restoreNesting(p.nesting)
	e := p.signed()
	for {
		switch {
		case p.skip("|"):
			e = p.filter(e)
		case p.skip("is"):
			e = p.test(e)
		case p.peek().is("("):
			e = &callExpr{e, p.arguments()}
		default:
			return e
		}
		p.deepen()
	}
}

func (p *parser) signed() expr {
	if !p.peek().is("-") && !p.peek().is("+") {
		return p.postfix(p.primary())
	}
	p.deepen()
	negative := p.next().is("-")
	return &signExpr{p.signed(), negative}
}

func (p *parser) postfix(e expr) expr {
	for {
		switch {
		case p.skip("."):
			if p.peek().kind == integerToken {
				e = &itemExpr{e, p.primary()}
			} else {
				name := p.name()
				p.noteKey(e, constant{name})
				e = &attributeExpr{e, name}
			}
		case p.skip("["):
			e = p.subscript(e)
			p.expect("]")
		case p.peek().is("("):
			e = &callExpr{e, p.arguments()}
		default:
			return e
		}
		p.deepen()
	}
}

func (p *parser) subscript(subject expr) expr {
	bound := func() expr {
		if p.peek().is(":") || p.peek().is("]") {
			return constant{}
		}
		return p.expression()
	}
	if p.peek().is("]") {
		panic(unsupported("an empty subscript"))
	}
	first := bound()
	if p.peek().is(",") {
		panic(unsupported("a subscript with a comma"))
	}
	if !p.skip(":") {
		p.noteKey(subject, first)
		return &itemExpr{subject, first}
	}
	slice := &sliceExpr{subject, first, bound(), constant{}}
	if p.skip(":") {
		slice.step = bound()
	}
	return slice
}

func literal(name string) (Value, bool) {
	switch name {
	case "true", "True":
		return true, true
	case "false", "False":
		return false, true
	}
	return nil, name == "none" || name == "None"
}

func (p *parser) primary() expr {
	switch t := p.peek(); {
	case t.kind == nameToken:
		if v, ok := literal(p.next().text); ok {
			return constant{v}
		}
		return p.variable(t.text)
	case t.kind == stringToken:
		var text strings.Builder
		for p.peek().kind == stringToken {
			text.WriteString(p.next().text)
		}
		return constant{text.String()}
	case t.kind == integerToken:
		n, err := strconv.ParseInt(p.next().text, 0, 64)
		if err != nil {
			panic(errBigInteger)
		}
		return constant{int(n)}
	case t.kind == floatToken:
		f, err := strconv.ParseFloat(p.next().text, 64)
		if err != nil {
			panic(unsupported("the number %.40s", t.text))
		}
		return constant{f}
	case p.skip("("):
		if p.skip(")") {
			return constant{tuple{}}
		}
		e := p.tuple(p.expression)
		p.expect(")")
		return e
	case p.skip("["):
		items := p.items("]", true)
		p.next()
		return newSequenceExpr(items, false)
	case p.skip("{"):
		var pairs dictExpr
		p.separated("}", true, func() {
			key := p.expression()
			p.expect(":")
			pairs = append(pairs, [2]expr{key, p.expression()})
		})
		p.next()
		return pairs
	}
	panic(p.expected("an expression"))
}

func (p *parser) variable(name string) *nameExpr {
	e := &nameExpr{name: name, line: p.line}
	p.readsOf(name).others++
	p.scope.mention(name)
	p.scope.uses = append(p.scope.uses, e)
	if isImplicit(name) {
		for _, m := range p.macros {
			m.accept(name)
		}
	}
	return e
}

func (p *parser) arguments() (a argumentExprs) {
	p.expect("(")
	seen := map[string]bool{}
	p.separated(")", true, func() {
		switch {
		case a.moreNamed != nil:
			panic(errorf("an argument follows **"))
		case p.skip("**"):
			a.moreNamed = p.expression()
		case p.peek().kind == nameToken && p.peekSecond().is("="):
			name := p.name()
			if seen[name] {
				panic(errorf("the argument %.40q is given twice", name))
			}
			seen[name] = true
			p.next()
			a.named = append(a.named, keywordExpr{name, p.expression()})
		case a.more == nil && p.skip("*"):
			a.more = p.expression()
		case a.more != nil || len(a.named) > 0:
			panic(errorf("an argument without a name follows * or a named one"))
		default:
			a.list = append(a.list, p.expression())
		}
	})
	p.next()
	return a
}

// applied parses the name of a filter or test, and any arguments in parentheses.
// One that does not exist fails at once, unless a condition may keep it from running.
func (p *parser) applied(subject expr, kind string, table map[string]filter) (e *filterExpr, hasArguments bool) {
	t := p.peek()
	name := p.name()
	if p.peek().is(".") {
		panic(unsupported("a dot after the %s %.40q", kind, name))
	}
	if table[name] == nil && p.scope.ifs == 0 {
		p.unknown = append(p.unknown, t)
	}
	e = &filterExpr{subject: subject, name: name, filter: lookUp(table, kind, name)}
	if hasArguments = p.peek().is("("); hasArguments {
		e.arguments = p.arguments()
	}
	return e, hasArguments
}

func (p *parser) filter(subject expr) *filterExpr {
	e, _ := p.applied(subject, "filter", filters)
	return e
}

func (p *parser) test(subject expr) expr {
	negated := p.skip("not")
	e, hasArguments := p.applied(subject, "test", tests)
	t := p.peek()
	startsValue := t.kind != symbolToken || t.is("[") || t.is("{")
	if !hasArguments && startsValue && !t.is("else") && !t.is("or") && !t.is("and") {
		if t.is("is") {
			panic(errorf("a test cannot follow a test"))
		}
		e.arguments.list = []expr{p.postfix(p.primary())}
	}
	if negated {
		return notExpr{e}
	}
	return e
}
