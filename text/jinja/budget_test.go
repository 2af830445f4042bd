package jinja

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"testing"
)

func TestCompileLimits(t *testing.T) {
	const n = 2 * maxNesting
	for _, source := range []string{
		strings.Repeat("a", maxSourceBytes+1),
		strings.Repeat("{% if 1 %}", n),
		"{{ " + strings.Repeat("(", n) + strings.Repeat(")", n) + " }}",
		"{{ " + strings.Repeat("not ", n) + "1 }}",
		"{{ " + strings.Repeat("-", n) + "1 }}",
		"{{ 1" + strings.Repeat("+1", n) + " }}",
		"{{ 1" + strings.Repeat(" if 1", n) + " }}",
		"{{ a" + strings.Repeat(".b", n) + " }}",
		"{{ a" + strings.Repeat("|e", n) + " }}",
		"{% set " + strings.Repeat("(", n) + "a" + strings.Repeat(")", n) + " = 1 %}",
	} {
		if _, err := Compile(source); !errors.Is(err, ErrLimit) {
			t.Errorf("%.30s: got %v, want ErrLimit", source, err)
		}
	}
}

// forever repeats some statements ten billion times.
func forever(body string) string {
	return "{% for i in range(99999) %}{% for j in range(99999) %}" + body + "{% endfor %}{% endfor %}"
}

// grown applies an expression of ns.v to itself, starting from first.
func grown(first, next, times string) string {
	return "{% set ns = namespace(v=" + first + ") %}{% for i in range(" + times + ") %}{% set ns.v = " + next + " %}{% endfor %}"
}

func TestRenderLimits(t *testing.T) {
	if testing.Short() {
		t.Skip("it spends whole budgets")
	}
	tree := grown("(1,)", "(ns.v, ns.v)", "100") // small, with 2**100 leaves
	for source, want := range map[string]string{
		forever(""):                        "steps",
		forever("a"):                       "steps",
		forever(strings.Repeat("a", 100)):  "output",
		"{{ 'a' * 10000000000 }}":          "memory",
		"{{ 'abcd' * 2 ** 62 }}":           "memory",
		"{{ [0] * 10000000000 }}":          "memory",
		"{{ 'a'.center(10000000000) }}":    "memory",
		"{{ '%9999999999d' % 1 }}":         "memory",
		"{{ '{:9999999999}'.format(1) }}":  "memory",
		"{{ [1]|tojson(indent=2 ** 40) }}": "memory",
		"{{ [1]|batch(2 ** 40, 0)|list }}": "",
		"{{ range(2 ** 40) }}":             "range",

		"{{ ('a' * 99999).replace('', 'b' * 99999) }}":                            "memory",
		"{{ range(99999)|join('b' * 99999) }}":                                    "memory",
		"{{ ('a' * 999999) in ('a' * 999998 + 'b') * 9 }}":                        "steps",
		"{{ ('a' * 999999).strip('b' * 999999 + 'a') }}":                          "steps",
		"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}":                         "recursion",
		"{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}":                 "recursion",
		"{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(99) }}": "steps",

		grown("'a'", "ns.v ~ ns.v", "99"):                      "memory",
		grown("[1]", "ns.v + ns.v", "99"):                      "memory",
		grown("'a'", "[ns.v]|string", "99"):                    "",
		grown("[]", "[ns.v]", "999") + "{{ ns.v }}":            "recursion",
		grown("[1]", "ns.v|select", "999") + "{{ ns.v|list }}": "recursion",
		tree + "{{ ns.v }}":                                    "",
		tree + "{{ ns.v|tojson }}":                             "",
		tree + "{{ ns.v == ns.v }}":                            "steps",
		tree + "{{ {ns.v: 1} }}":                               "",
	} {
		if _, err := render(t, source, nil); !errors.Is(err, ErrLimit) || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want ErrLimit naming %q", source, err, want)
		}
	}
}

func TestRecursionPaysForEachLevel(t *testing.T) {
	chains := "f()" // each chain is within the limit on nesting, and starts with all the others
	for i := range 200 {
		chains = "(" + chains + strings.Repeat("|e", 40+i) + strings.Repeat("+1", 40+i) + ")"
	}
	var variables strings.Builder
	for i := range 20_000 {
		fmt.Fprintf(&variables, "{%% set v%d = 1 %%}", i)
	}
	for name, body := range map[string]string{
		"operators": "{{ " + chains + " }}",
		"arguments": "{{ f(f()" + strings.Repeat(",n", 20_000) + ") }}",
		"variables": "{{ f() }}" + variables.String(),
	} {
		if _, err := render(t, "{% macro f() %}"+body+"{% endmacro %}{{ f() }}", nil); !errors.Is(err, errStack.error) {
			t.Errorf("%s: got %v, want %v", name, err, errStack)
		}
	}
}

func TestLongAttributeNamesArePaidFor(t *testing.T) {
	for _, lookup := range []string{"'a'[name]", "('a'|safe)[name]", "'a'|attr(name)", "{}[name]", "namespace()[name]"} {
		source := "{% set name = 'a' * 1000000 %}{% for i in range(1000) %}{{ " + lookup + " }}{% endfor %}"
		if _, err := render(t, source, nil); !errors.Is(err, ErrLimit) {
			t.Errorf("%s: got %v, want ErrLimit", lookup, err)
		}
	}
}

// Every built-in must pay for a large subject or argument, or a loop around it could run for hours.
func TestEveryBuiltinPaysForItsInput(t *testing.T) {
	const size = 1 << 14
	list := make([]Value, size)
	for i := range list {
		list[i] = "a"
	}
	large := []Value{strings.Repeat("a", size), list, size}
	for kind, table := range map[string]map[string]filter{"filter": filters, "method": stringMethods} {
		for name, f := range table {
			for _, subject := range large {
				for _, list := range [][]Value{nil, {"a"}, {size}, {"a", large[0]}} {
					r := &renderer{budget: budget{ctx: t.Context()}}
					r.allow(size)
					var err error
					allocated := bytesAllocatedBy(func() {
						defer catch(&err, &r.line)
						f(r, subject, arguments{callee: name, list: list})
					})
					if errors.Is(err, errBug) || allocated > size/2+8*r.memory+bytesCopiedPerStep*r.steps {
						t.Errorf("the %s %s of %s allocated %d bytes, and paid for %d: %v", kind, name, describe(subject), allocated, r.memory, err)
					}
				}
			}
		}
	}
}

func bytesAllocatedBy(f func()) int {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return int(after.TotalAlloc - before.TotalAlloc)
}

func conversation(messages, bytesEach int) map[string]Value {
	list := make([]Value, messages)
	for i := range list {
		m := NewDict(2)
		m.Set("role", "user")
		m.Set("content", strings.Repeat("a", bytesEach))
		list[i] = m
	}
	return map[string]Value{"messages": list}
}

func TestLongConversationsPass(t *testing.T) {
	if testing.Short() {
		t.Skip("it renders large inputs")
	}
	const (
		plain    = "{% for m in messages %}{{ '<' + m.role + '>' + m.content|trim + '\n' }}{% endfor %}"
		gathered = "{% set ns = namespace(all='') %}{% for m in messages %}" +
			"{% set ns.all = ns.all + ('<' + m.role + '>' + m.content + '\n') %}{% endfor %}{{ ns.all }}"
		listed = "{% set ns = namespace(all=[]) %}{% for m in messages %}{% set ns.all = ns.all + [m] %}{% endfor %}" +
			"{% set messages = ns.all %}" + plain
		lookingAhead = "{% for m in messages %}{% for later in messages[loop.index:] if later.role in ['tool', 'ipython'] %}" +
			"{% endfor %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
	)
	for _, c := range []struct {
		source              string
		messages, bytesEach int
	}{
		{plain, 1, 16 << 20},
		{plain, 200_000, 10},
		{gathered, 4000, 4000},
		{listed, 20_000, 10},
		{lookingAhead, 1500, 100},
	} {
		text, err := render(t, c.source, conversation(c.messages, c.bytesEach))
		if want := strings.Repeat("<user>"+strings.Repeat("a", c.bytesEach)+"\n", c.messages); text != want {
			t.Errorf("%d messages of %d bytes: got %d bytes, %v, want %d", c.messages, c.bytesEach, len(text), err, len(want))
		}
	}
}

func TestRenderStopsWithItsContext(t *testing.T) {
	template, err := Compile(forever("{{ tick('') }}"))
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	ticks := 0
	_, err = template.Render(ctx, map[string]Value{"tick": Func(func(string) (string, error) {
		ticks++
		cancel()
		return "", nil
	})})
	if !errors.Is(err, context.Canceled) || ticks > stepsPerPoll {
		t.Errorf("got %v after %d turns", err, ticks)
	}
}
