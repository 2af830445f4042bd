"""Templates that each try a few of Jinja's constructs. None of them may be refused as unsupported."""

from typing import Any

VARIABLES: dict[str, Any] = {
    "n": 3,
    "ratio": 0.25,
    "text": "Hello, wide world",
    "odd": "\x1f é\u0301'\"\\\x00\x7f\xa0\u2028😀\ue000\U000f0000 ",
    "lines": "one\n\n two\r\nthree\x0b\n",
    "greek": "ǆİß ΟΔΟΣ ΑΣ'Σ. Σ ﬁn ŉa",
    "numbers": [3, 0, 1.5, -2, 3.0],
    "words": ["b", "A", "a", "", "B"],
    "table": {"a": 1, "items": "own", "B": [None, True], "pop": {}},
    "rows": [{"k": "b", "v": 2}, {"k": "A", "v": 3}, {"k": "a", "v": 1}],
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": " Hi ", "name": "Ada"},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1.0}}}]},
    ],
    "größe": 7,
}

# Each line is a template.
PROBES = r"""
{{ 'Hi %s' % 'x' }} {{ '%s=%05.1f%%' % ('a', 2.25) }} {{ '%(a)d' % table }} {{ '%s and %r'|format(1, 'b') }}
{{ '{a}'.format(a=1) }} {{ '{} {:>4} {{}}'.format(1, 'b') }} {{ '{0.role} {0[content]!r} {1:,.2f}'.format(messages[0], 1e6) }}
{% set x | trim | upper %} a {% endset %}[{{ x }}]
{{ messages.0.role }} {{ table.B.1 }} {{ [[1, 2]].0.1 }} {{ größe }}
{{ text|first }}{{ text|last }}{{ table|first }}{{ table|last }}{{ []|first }}{{ odd|last }}
{% for k, v in table.items() if v %}{{ k }}={{ v }} {{ loop.index }}/{{ loop.length }}{{ loop.previtem }};{% endfor %}
{{ messages }} {{ [odd, "it's", 'a"b'] }} {{ (1,) }} {{ () }} {{ table.keys() }} {{ range(1, 9, 2) }} {{ [missing] }}
{{ odd }}|{{ odd|trim }}|{{ odd|tojson }}|{{ odd|tojson(true) }}|{{ odd|length }}|{{ odd[::-1] }}|{{ odd|upper }}
{{ greek|upper }} {{ greek|lower }} {{ greek|title }} {{ greek.title() }} {{ greek|capitalize }} {{ greek[4:]|capitalize }}
{{ -7 // 2 }} {{ -7 % 2 }} {{ 7 % -2 }} {{ 7.5 // -2 }} {{ 2 ** 10 }} {{ 2 ** -1 }} {{ 2 ** 3 ** 2 }} {{ 9 ** 0.5 }}
{{ 1e16 }} {{ 1e15 }} {{ 0.00001 }} {{ 0.1 + 0.2 }} {{ 1_000 }} {{ 0x1f }} {{ 0o17 }} {{ 0b11 }} {{ true + true }}
{{ 2.5|round }} {{ 2.675|round(2) }} {{ 3|round }} {{ 2.11|round(1, 'ceil') }} {{ '3.9'|int }} {{ 'ff'|int(base=16) }}
{{ 1 < 2 < 2 }} {{ 1 == 1.0 == true }} {{ [1, 2] < [1, 3] }} {{ (1,) == [1] }} {{ {1: 'a', 1.0: 'b', true: 'c'} }}
{{ 0 or 'a' }} {{ 1 and [] }} {{ not 1 == 2 }} {{ 1 + 2 * 3 }} {{ 1 ~ 2 * 3 }} {{ -n|abs }} {{ 'a' * -1 }} {{ 2 * [0] }}
{{ 'a<' + '<b>'|safe }} {{ 'a<' ~ '<b>'|safe }} {{ '<&>'|e|e }} {{ messages[0]|tojson|safe + '"' }} {{ ['a'|safe] }}
{{ table['items'] }} {{ table.items is callable }} {{ table.pop is defined }} {{ table['pop'] }} {{ rows[0]['items'].a }}
{{ 'yes' if []|select else 'no' }}{% set g = words|select %}{{ g|first }}{{ g|list }}{{ g|list }}
{{ words|select|length }}
{{ words|sort }} {{ words|sort(true) }} {{ words|sort(case_sensitive=true) }} {{ words|unique|list }} {{ words|max }}
{{ rows|sort(attribute='k,v') }} {{ rows|sum('v') }} {{ rows|join('+', 'k') }} {{ rows|min(attribute='v') }}
{% for key, group in rows|groupby('k') %}{{ key }}{{ group }}{% endfor %}{{ (rows|groupby('k'))[0].grouper }}
{{ messages|selectattr('role', 'in', ['user'])|map(attribute='content')|map('trim')|list }} {{ rows[0]|dictsort }}
{{ messages|map(attribute='tool_calls.0.function.name', default='-')|join }} {{ range(5)|batch(2, 'x')|list }}
{{ messages[2].tool_calls[0].function.arguments|tojson }} {{ {1: 2, none: (3,), 1.5: true}|tojson(indent=0) }}
{{ lines|indent }}|{{ lines|indent(2, true, true) }}|{{ text|truncate(9) }}|{{ 'a'|center(4) }}|{{ text|wordcount }}
{{ text.rsplit(' ', 1) }} {{ text.partition(',') }} {{ lines.splitlines() }} {{ odd.split() }} {{ text.find('o', 5) }}
{{ missing|default('a') }}{{ none|default('b') }}{{ ''|default('c', true) }}{{ missing|length }}{{ 1 in missing }}
{{ missing.a }}
{{ missing + 'a' }}
{{ 'a' + none }}
{{ 'a' + 1 }}
{{ 1 < 'a' }}
{{ 1 / 0 }}
{{ 1 in 'a' }}
{{ ''.join([1]) }}
{{ range(100001) }}
{% for x in none %}{% endfor %}
{% set x = [] %}{{ x.append(1) }}
{{ table.update(a=2) }}
{% set table.a = 2 %}
{% set ns = namespace(_a=1) %}
{{ 1|nothing }}
{% if false %}{{ 1|nothing }}{{ 1|wordwrap }}{% endif %}{{ 1|nothing if false }}{{ 'trim' is filter }}
{% if false %}{% for x in [] %}{{ 1|nothing }}{% endfor %}{% endif %}
{{ ''.__class__ }}{{ table.__len__ is defined }}{{ text.title is defined }}{{ text.role is defined }}{{ none.a }}
{% for i in [1] %}[{{ n }}]{% endfor %}{% set n = 5 %}{{ n }}
{% for i in [1] %}[{{ n }}]{% endfor %}{% if true %}{% set n = 5 %}{% endif %}{{ n }}
{% macro f() %}{{ x }}{% endmacro %}{% set x = 1 %}{{ f() }}{% set x = 2 %}{% for x in [3] %}{{ f() }}{% endfor %}
{% for i in [1, 2] %}{{ x }}{% set x = i %}{% endfor %}{% with a = 1, n = n + 1 %}{{ a }}{{ n }}{% endwith %}{{ a }}{{ n }}
{% for i in [1, 2] %}{{ i }}{% continue %}{% else %}else{% endfor %}{% for i in [] %}{% else %}none{% endfor %}
{% set ns = namespace(on=true) %}{% for i in range(4) if ns.on %}{{ i }}{% set ns.on = i < 1 %}{% endfor %}
{% for x in [1, [2, [3]], 4] recursive %}{{ loop.depth }}:{{ loop(x) if x is iterable else x }} {% endfor %}
{% for w in words %}{{ loop.cycle('x', 'y') }}{{ loop.changed(w|lower) }}{{ loop.nextitem }}{{ loop.revindex }}{% endfor %}
{% for (a, b), c in [((1, 2), 3), ('xy', 4)] %}{{ a }}{{ b }}{{ c }}{% endfor %}
{% macro f(a, b=a) %}{{ a }}{{ b }}{{ varargs }}{{ kwargs }}{% endmacro %}{{ f(1) }}{{ f(*[1, 2, 3], **{'c': 4}) }}
{% macro f(a) %}{% endmacro %}{{ f(1, 2) }}
{% macro f(a) %}{% endmacro %}{{ f(1, a=2) }}
{% macro f(i) %}{{ i }}{{ f(i - 1) if i }}{% endmacro %}{{ f(100) }}
{% macro each(all) %}{% for x in all %}{{ caller(x) }}{% endfor %}{% endmacro %}{% call(w) each(words) %}<{{ w }}>{% endcall %}
{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}
{% for i in [1] %}{% generation %}{% break %}{% endgeneration %}{% endfor %}
{% set comma = joiner() %}{% for w in 'abc' %}{{ comma() }}{{ w }}{% endfor %}{% print 1, 2 %}{% if 1: %}!{% endif %}
{{ dict([('a', 1)], b=2) }} {{ namespace({'a': 1}).a }} {{ table.get('z', 0) }} {{ words.index('a') }} {{ 1, 2 }}
{% set a = 'x' * 2000 + 'a' %}{% set b, c = a + 'b', a + 'c' %}{{ a[-2:] }} {{ b[-2:] }} {{ c[-2:] }} {{ (b + b)[2000:2003] }}
{% set a = [0] * 99 + [1] %}{% set b, c, d = a + [2], a + [3], a[:-1] + [4] %}{{ a[98:] }}{{ b[98:] }}{{ c[98:] }}{{ d[98:] }}
{% set c = cycler('a', 'b') %}{{ c.next() }}{{ c.current }}{{ c.next() }}{{ c.next() }}{{ c.reset() }}{{ c.next() }}
{{ range(7)|slice(3)|list }} {{ range(7)|slice(3, 'x')|list }} {{ {'__typename': 1}.__typename }}
{{ 1 is defined if 1 }}
{{ none is sameas none }} {{ 0 is sameas false }} {{ missing is sequence }} {{ 9 is divisibleby 3 }} {{ true is integer }}
""".strip().split("\n")
