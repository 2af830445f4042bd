package jinja

type expr interface {
	eval(r *renderer, f *frame) Value
}

func (r *renderer) eval(e expr, f *frame) Value {
	r.spend(1)
	stack := r.stack
	r.hold(nodeBytes)
	v := e.eval(r, f)
	r.stack = stack
	return v
}

type constant struct{ value Value }

func (e constant) eval(*renderer, *frame) Value { return e.value }

type nameExpr struct {
	name    string
	line    int
	address address
}

func (e *nameExpr) eval(r *renderer, f *frame) Value { return r.load(f, e.address) }

type sequenceExpr struct {
	items   []expr
	isTuple bool
}

// newSequenceExpr makes a list or tuple of constants only once.
func newSequenceExpr(items []expr, isTuple bool) expr {
	e := &sequenceExpr{items, isTuple}
	values := make([]Value, len(items))
	for i, item := range items {
		c, ok := item.(constant)
		if !ok {
			return e
		}
		values[i] = c.value
	}
	return constant{e.wrap(values)}
}

func (e *sequenceExpr) wrap(items []Value) Value {
	if e.isTuple {
		return tuple{items: items}
	}
	return items
}

func (e *sequenceExpr) eval(r *renderer, f *frame) Value {
	items := r.newList(len(e.items))
	for _, item := range e.items {
		items = append(items, r.eval(item, f))
	}
	return e.wrap(items)
}

type dictExpr [][2]expr

func (e dictExpr) eval(r *renderer, f *frame) Value {
	d := r.newDict()
	for _, pair := range e {
		r.put(d, r.eval(pair[0], f), r.eval(pair[1], f))
	}
	return d
}

type conditionalExpr struct{ test, then, otherwise expr }

func (e *conditionalExpr) eval(r *renderer, f *frame) Value {
	if truth(r.eval(e.test, f)) {
		return r.eval(e.then, f)
	}
	return r.eval(e.otherwise, f)
}

type logicalExpr struct {
	left, right expr
	isOr        bool
}

func (e *logicalExpr) eval(r *renderer, f *frame) Value {
	if left := r.eval(e.left, f); truth(left) == e.isOr {
		return left
	}
	return r.eval(e.right, f)
}

type notExpr struct{ operand expr }

func (e notExpr) eval(r *renderer, f *frame) Value { return !truth(r.eval(e.operand, f)) }

// A comparisonExpr is a chain such as a < b <= c.
type comparisonExpr struct {
	first expr
	rest  []comparand
}

type comparand struct {
	operator string
	value    expr
}

func (e *comparisonExpr) eval(r *renderer, f *frame) Value {
	left := r.eval(e.first, f)
	for _, c := range e.rest {
		right := r.eval(c.value, f)
		if r.strict {
			checkComparable(left, right)
		}
		if !r.compare(c.operator, left, right) {
			return false
		}
		left = right
	}
	return true
}

type arithmeticExpr struct {
	left, right expr
	operator    string
}

func (e *arithmeticExpr) eval(r *renderer, f *frame) Value {
	return r.arithmetic(e.operator, r.eval(e.left, f), r.eval(e.right, f))
}

type signExpr struct {
	operand  expr
	negative bool
}

func (e *signExpr) eval(r *renderer, f *frame) Value {
	v := r.eval(e.operand, f)
	if _, ok := asFloat(v); !ok {
		panic(wrongType("the operand of a sign", "a number", v))
	}
	if e.negative {
		return r.arithmetic("*", v, -1)
	}
	return r.arithmetic("*", v, 1)
}

// A concatExpr is a ~ b ~ c.
type concatExpr []expr

func (e concatExpr) eval(r *renderer, f *frame) Value {
	text := ""
	for _, part := range e {
		if s := r.str(r.eval(part, f)); text == "" {
			text = s
		} else {
			text = r.concat(text, s)
		}
	}
	return text
}

type attributeExpr struct {
	subject expr
	name    string
}

func (e *attributeExpr) eval(r *renderer, f *frame) Value {
	return r.dot(r.eval(e.subject, f), e.name)
}

type itemExpr struct{ subject, key expr }

func (e *itemExpr) eval(r *renderer, f *frame) Value {
	return r.item(r.eval(e.subject, f), r.eval(e.key, f))
}

type sliceExpr struct{ subject, start, stop, step expr }

func (e *sliceExpr) eval(r *renderer, f *frame) Value {
	return r.slice(r.eval(e.subject, f), r.eval(e.start, f), r.eval(e.stop, f), r.eval(e.step, f))
}

type callExpr struct {
	callee    expr
	arguments argumentExprs
}

func (e *callExpr) eval(r *renderer, f *frame) Value {
	return r.call(r.eval(e.callee, f), e.arguments.eval(r, f))
}

// A filterExpr applies a filter or a test.
type filterExpr struct {
	subject   expr
	name      string
	filter    filter
	arguments argumentExprs
}

func (e *filterExpr) eval(r *renderer, f *frame) Value { return e.apply(r, f, r.eval(e.subject, f)) }

func (e *filterExpr) apply(r *renderer, f *frame, v Value) Value {
	a := e.arguments.eval(r, f)
	a.callee = e.name
	return e.filter(r, v, a)
}

type argumentExprs struct {
	list            []expr
	named           []keywordExpr
	more, moreNamed expr // after * and **
}

type keywordExpr struct {
	name  string
	value expr
}

func (e *argumentExprs) eval(r *renderer, f *frame) (a arguments) {
	r.spend(2)
	if len(e.list) > 0 {
		r.spend(2 + len(e.list))
		r.hold(len(e.list) * slotBytes)
		a.list = make([]Value, len(e.list))
	}
	for i, item := range e.list {
		a.list[i] = r.eval(item, f)
	}
	if e.more != nil {
		for item := range r.iterate(r.eval(e.more, f)).all {
			a.list = r.push(a.list, item)
		}
	}
	for _, k := range e.named {
		a.add(r, k.name, r.eval(k.value, f))
	}
	if e.moreNamed != nil {
		for _, entry := range needDict(r.eval(e.moreNamed, f), "the value after **").entries {
			a.add(r, needString(entry.key, "a key of the value after **"), entry.value)
		}
	}
	return a
}
