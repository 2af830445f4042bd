// Package jinja renders Jinja templates as Transformers does: in Jinja2's
// immutable sandbox, with trim_blocks, lstrip_blocks, break and continue, the
// generation tag, raise_exception, and Python's json.dumps as tojson.
//
// A template gives the text that Jinja2 gives, or an error. Values behave as
// Python's do, and whatever is left out fails by name with ErrUnsupported.
// Neither a template nor its variables need be trusted: both compiling and
// rendering have limits, past which they fail with ErrLimit.
//
// Source goes through lex.go, parse.go and scope.go to a tree whose nodes
// evaluate themselves (statement.go, expression.go). Inside the package an error
// is a panic with a failure, which Compile and Render turn into a result.
package jinja

import (
	"context"
	"errors"
	"fmt"
	"strings"
)

var (
	// ErrUnsupported means that a template uses a part of Jinja2 or Python that is left out.
	ErrUnsupported = errors.New("not supported")
	// ErrLimit means that a template costs too much to compile or render.
	ErrLimit = errors.New("over the limit")
)

// A Value is nil, a bool, an int, a float64, a string, a []Value, a *Dict or a
// Func. Rendering changes none of them.
type Value = any

// A Func is a function of one string that a template can call.
type Func func(string) (string, error)

// A Template is immutable and safe for concurrent use.
type Template struct {
	root    block
	globals []string // the names that it may read from its variables
	size    int
	strict  bool
	reads   map[string]*reads // by the name of a variable
}

// Compile parses a template. Its errors start with the line.
func Compile(source string) (t *Template, err error) {
	if len(source) > maxSourceBytes {
		return nil, fmt.Errorf("its %d bytes are %w of %d", len(source), ErrLimit, maxSourceBytes)
	}
	var p parser
	defer catch(&err, &p.line)
	p.tokens = lex(source, &p.line)
	t = p.template()
	t.size = len(source)
	return t, nil
}

// Render returns the template's text for some variables. It stops soon after ctx ends.
func (t *Template) Render(ctx context.Context, variables map[string]Value) (text string, err error) {
	r := &renderer{budget: budget{ctx: ctx}, globals: make([]Value, len(t.globals)), strict: t.strict}
	defer catch(&err, &r.line)
	input := t.size
	for i, name := range t.globals {
		v, ok := variables[name]
		if ok {
			input += r.sizeOf(v)
		} else {
			v = builtin(name)
		}
		r.globals[i] = v
	}
	r.allow(input)
	r.out = &buffer{budget: &r.budget, limit: r.maxOutput}
	t.root.run(r, nil)
	return r.out.String(), nil
}

// A renderer holds the state of one call of Render.
type renderer struct {
	budget
	globals []Value
	out     *buffer
	line    int
	strict  bool

	recentStrings recent[strings.Builder]
	recentLists   recent[[]Value]
}

type failure struct{ error }

func errorf(format string, args ...any) failure { return failure{fmt.Errorf(format, args...)} }

func unsupported(format string, args ...any) failure {
	return errorf("%s is %w", fmt.Sprintf(format, args...), ErrUnsupported)
}

// errBug stands for a panic that is not a failure. It costs only the one call.
var errBug = errors.New("internal error")

func catch(err *error, line *int) {
	switch cause := recover().(type) {
	case nil:
	case failure:
		*err = fmt.Errorf("line %d: %w", *line, cause.error)
	default:
		*err = fmt.Errorf("line %d: %w: %v", *line, errBug, cause)
	}
}
