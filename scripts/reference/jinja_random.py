"""Random Jinja templates over the variables of jinja_probes, to compare two implementations."""

import random
import re

# A rule is a list of alternatives with "¦" or a line break between them. <name> stands for another rule.
# A rule's first line holds the alternatives that are used once a template is deep enough.
GRAMMAR = {
    "int": """0 ¦ 1 ¦ 2 ¦ 3 ¦ 5 ¦ 12 ¦ -1 ¦ -2 ¦ -7 ¦ n ¦ true ¦ false
        (<int> <operator> <int>) ¦ <seq>|length ¦ <str>|length ¦ (<str>).<finder>(<part><bounds>)""",
    "float": """0.0 ¦ -0.0 ¦ 0.5 ¦ 2.5 ¦ -1.75 ¦ 0.1 ¦ 2.675 ¦ 1e16 ¦ 1e-5 ¦ 123456.789 ¦ 1e300 ¦ 100.0 ¦ ratio
        (<number> <operator> <number>) ¦ <scalar>|float ¦ <number>|round(<int>)
        <number>|round(n, 'ceil') ¦ <number>|round(method='floor') ¦ <number>|abs ¦ (-<number>)""",
    "number": "<int> ¦ <float> ¦ 9007199254740993 ¦ 9223372036854775807 ¦ 12345",
    "operator": "+ ¦ - ¦ * ¦ / ¦ // ¦ %",
    "part": "'' ¦ ' ' ¦ 'a' ¦ 'ab' ¦ ',' ¦ 'é' ¦ 'l' ¦ '\\n' ¦ 'aa'",
    "bounds": " ¦ ¦ , <int> ¦ , <int>, <int> ¦ , none, <int>",
    "finder": "find ¦ rfind ¦ index ¦ rindex ¦ count ¦ startswith ¦ endswith",
    "str": r"""<part> ¦ text ¦ odd ¦ lines ¦ greek ¦ ' a,b , aaa ' ¦ "it's <b>" ¦ '12' ¦ ' -1_0.5e1 ' ¦ 'inf' ¦ 'Ab-c dE'
        (<str> + <str>) ¦ (<any> ~ <any>) ¦ (<str> * <int>) ¦ (<str>)[<slice>] ¦ (<str>)[<int>] ¦ <any>|<text_filter>
        (<str>).<text_method> ¦ <str>|<text_filter> ¦ <seq>|join(<part>) ¦ <part>.join(<seq>) ¦ <any>|tojson<json>
        ('<percent>' % <any>) ¦ ('<percent>|<percent>' % (<scalar>, <scalar>)) ¦ '<percent>'|format(<scalar>)
        '{:<spec>}'.format(<scalar>) ¦ '<field> <field>'.format(<any>, <any>, a=<any>) ¦ ('%(a)s<percent>' % <dict>)""",
    "text_filter": """upper ¦ lower ¦ title ¦ capitalize ¦ trim ¦ string ¦ safe ¦ e ¦ forceescape ¦ reverse ¦ wordcount
        trim(<part>) ¦ center(<int>) ¦ replace(<part>, <any>) ¦ replace(<part>, '-', <int>) ¦ indent ¦ first ¦ last
        indent(<int>, <bool>, <bool>) ¦ indent(<part>, blank=true) ¦ truncate(<int>, <bool>, <part>, <int>) ¦ truncate(7)""",
    "text_method": """upper() ¦ lower() ¦ title() ¦ capitalize() ¦ strip() ¦ lstrip() ¦ rstrip() ¦ isalpha() ¦ isdigit()
        strip(<part>) ¦ rstrip(<str>) ¦ replace(<part>, <str>) ¦ replace(<part>, '_', <int>) ¦ zfill(<int>) ¦ isalnum()
        center(<int>, '*') ¦ ljust(<int>) ¦ rjust(<int>, 'é') ¦ removeprefix(<part>) ¦ removesuffix(<part>) ¦ isspace()
        islower() ¦ isupper() ¦ isascii() ¦ isdecimal() ¦ startswith((<part>, <part>))""",
    "json": " ¦ (indent=<int>) ¦ (true) ¦ (sort_keys=true) ¦ (indent=<part>) ¦ (separators=(<part>, ':'))",
    "percent": "%<flag><flag><width><precision><verb> ¦ %s ¦ %d ¦ %r ¦ %%%s",
    "flag": " ¦ ¦ - ¦ + ¦ 0",
    "width": " ¦ ¦ 1 ¦ 7 ¦ 12",
    "precision": " ¦ ¦ .0 ¦ .2 ¦ .10",
    "verb": "s ¦ d ¦ f ¦ e ¦ g ¦ G ¦ x ¦ X ¦ o",
    "spec": "<align><flag><width><grouping><precision><kind>",
    "align": " ¦ ¦ < ¦ > ¦ ^ ¦ *^ ¦ é= ¦ 0>",
    "grouping": " ¦ ¦ ¦ , ¦ _",
    "kind": " ¦ ¦ <verb> ¦ <verb> ¦ % ¦ b",
    "field": "{} ¦ {} ¦ {0} ¦ {1!r} ¦ {a} ¦ {a!s:>5} ¦ {a.role} ¦ {a[0]} ¦ {0[a]} ¦ {[0]} ¦ {{ ¦ }} ¦ {!r} ¦ }",
    "slice": "<bound>:<bound> ¦ <bound>:<bound>:<bound>",
    "bound": " ¦ <int> ¦ <int> ¦ none",
    "seq": """[] ¦ numbers ¦ words ¦ messages ¦ rows ¦ (1, 'a') ¦ range(4) ¦ missing ¦ text
        [<any>, <any>] ¦ [<number>, <number>, <number>] ¦ (<any>,) ¦ range(<int>, <int>, <int>) ¦ (<seq>)[<slice>]
        (<seq> + <seq>) ¦ (<seq> * <int>) ¦ <seq>|list ¦ <seq>|<list_filter> ¦ <seq>|<list_filter>|list
        <seq>|<list_filter>|list ¦ <dict> ¦ (<dict>).items() ¦ (<dict>).keys() ¦ (<dict>).values() ¦ <dict>|items|list
        <dict>|dictsort ¦ <dict>|dictsort(<bool>, 'value', <bool>) ¦ (<str>).<splitter>""",
    "splitter": """split() ¦ rsplit() ¦ splitlines() ¦ splitlines(true) ¦ split(<part>) ¦ partition(<part>)
        split(<part>, <int>) ¦ rsplit(<part>, <int>) ¦ split(none, <int>) ¦ rsplit(maxsplit=<int>) ¦ rpartition(<part>)""",
    "list_filter": """sort ¦ reverse ¦ unique ¦ select ¦ reject ¦ batch(2) ¦ batch(3, 0) ¦ map('upper') ¦ map('length')
        sort(<bool>, <bool>) ¦ sort(attribute=<path>) ¦ sort(true, attribute='k,v') ¦ unique(attribute=<path>)
        select('<test>') ¦ reject('<relation>', <any>) ¦ selectattr(<path>) ¦ rejectattr(<path>, '<test>')
        selectattr(<path>, '<relation>', <scalar>) ¦ map(attribute=<path>) ¦ map(attribute=<path>, default=<any>)
        groupby(<path>) ¦ groupby(<path>, default='z') ¦ slice(n) ¦ slice(2, 0) ¦ map('default', <any>, true)""",
    "path": "'role' ¦ 'content' ¦ 'k' ¦ 'v' ¦ 0 ¦ '0' ¦ 'content.0' ¦ 'name'",
    "dict": """{} ¦ table ¦ messages[0] ¦ rows[1]
        {<scalar>: <any>, <scalar>: <any>} ¦ {'a': <any>, (1, <scalar>): 2} ¦ dict(<seq>) ¦ dict(<dict>, a=<any>)""",
    "bool": """true ¦ false
        (<any> <comparison> <any>) ¦ (<number> <comparison> <number> <comparison> <number>) ¦ (not <any>)
        (<any> is <test>) ¦ (<any> is not <relation>(<any>)) ¦ (<scalar> in <seq>) ¦ (<seq> <comparison> <seq>)""",
    "comparison": "== ¦ != ¦ < ¦ <= ¦ > ¦ >= ¦ in ¦ not in",
    "test": """defined ¦ undefined ¦ none ¦ true ¦ false ¦ boolean ¦ integer ¦ float ¦ number ¦ string ¦ escaped
        mapping ¦ sequence ¦ iterable ¦ callable ¦ lower ¦ upper ¦ odd ¦ even ¦ filter ¦ test""",
    "relation": "eq ¦ ne ¦ lt ¦ ge ¦ in ¦ sameas ¦ divisibleby",
    "scalar": "<int> ¦ <number> ¦ <float> ¦ <str> ¦ <str> ¦ none",
    "any": """<scalar> ¦ <str> ¦ <seq> ¦ <dict> ¦ <bool> ¦ missing
        <seq>|<reducer> ¦ <any>|<reducer> ¦ (<any>)[<scalar>] ¦ (<any>).<attribute> ¦ (<any>)['<attribute>']
        (<any> <operator> <any>) ¦ (<any> and <any>) ¦ (<any> or <any>) ¦ (<any> if <any> else <any>) ¦ (<any> if <any>)
        <any>|default(<any>, <bool>) ¦ (<dict>).get(<any>, 1) ¦ (<seq>).count(<any>) ¦ (<seq>).index(<scalar>) ¦ <loose>
        <any>|attr('<attribute>') ¦ <any>|<list_filter>|list ¦ <scalar>|int ¦ <any>|float(7) ¦ (<small> ** <small>)""",
    "small": "0 ¦ 2 ¦ 3 ¦ -1 ¦ -2 ¦ 0.5 ¦ 2.0 ¦ 4 ¦ n ¦ ratio",
    "reducer": "first ¦ last ¦ min ¦ max ¦ sum ¦ length ¦ max(true) ¦ min(attribute=<path>) ¦ sum('v', 0.5)",
    "attribute": "a ¦ role ¦ items ¦ pop ¦ title ¦ count ¦ 0 ¦ _x ¦ __class__ ¦ real ¦ list ¦ grouper ¦ append",
    # Operators without parentheses, for their precedence.
    "loose": "<operand> <infix> <operand> ¦ <operand> <infix> <operand> <infix> <operand> <infix> <operand>",
    "operand": "1 ¦ 2 ¦ n ¦ -3 ¦ not 0 ¦ n|abs ¦ -n|abs ¦ 2 is odd ¦ n is eq 3 ¦ numbers.0 ¦ 0",
    "infix": "<operator> ¦ <operator> ¦ ~ ¦ == ¦ < ¦ and ¦ or ¦ if ¦ if 0 else",
    # Statements share a few names, of which n is also an input, for the rules of scope.
    "name": "x ¦ y ¦ n",
    "value": """<name> ¦ <name> ¦ 1 ¦ 'b' ¦ 0 ¦ ns.v ¦ <name> ~ <name> ¦ <name> is defined
        loop.<state> if loop is defined ¦ f(<value>) ¦ f() ¦ f(y=<value>) ¦ varargs ¦ kwargs ¦ caller() if caller""",
    "state": """index ¦ index0 ¦ revindex ¦ revindex0 ¦ first ¦ last ¦ length ¦ previtem ¦ nextitem ¦ depth
        cycle(1, 2) ¦ changed(<name>)""",
    "items": "[] ¦ [1, 0, 2] ¦ 'ab' ¦ numbers|select ¦ table ¦ g",
    "body": "<statement> ¦ <statement><statement> ¦ <statement><statement><statement>",
    "turn": "<body> ¦ <body>{% if <value> %}{% break %}{% endif %}<body> ¦ <body>{% if <value> %}{% continue %}{% endif %}.",
    "statement": """[{{ <value> }}] ¦ [{{ <value> }}] ¦ {% set <name> = <value> %} ¦ {% set ns.v = <value> %}
        {% if <value> %}<body>{% endif %} ¦ {% if <value> %}<body>{% elif <value> %}<body>{% else %}<body>{% endif %}
        {% for <name> in <items> %}<turn>{% endfor %} ¦ {% for <name> in <items> if <value> %}<turn>{% endfor %}
        {% for <name> in <items> %}<turn>{% else %}<body>{% endfor %} ¦ {% set <name>, ns.v = <value>, <value> %}
        {% for x, y in table.items() if <value> %}<turn>{% endfor %} ¦ {% with <name> = <value> %}<body>{% endwith %}
        {% set <name> %}<body>{% endset %} ¦ {% set <name> | replace('[', <value>) %}<body>{% endset %}
        {% filter replace(']', <value>) %}<body>{% endfilter %} ¦ {% generation %}<body>{% endgeneration %}
        {% macro m(x, y=<value>) %}<body>{% endmacro %}<body>{{ m(<value>) }} ¦ {% call f(1) %}<body>{% endcall %}""",
    "program": "{% set ns = namespace(v=0) %}{% set g = words|unique %}<macro><body><body>",
    "macro": "{% macro f(x=2, y=x) %}({{ <name> }}{{ caller() if caller }}){% endmacro %}",
    "spacing": "<gap><tag><gap><tag><gap> ¦ <gap><tag><gap><tag><gap><tag><gap>",
    "gap": "<blank><blank><blank>",
    "blank": " ¦ ␣ ¦ ␣ ¦ ␊ ¦ ␊ ¦ ␉ ¦ ␍ ¦ a ¦ { ¦ \u3000",
    "tag": """{{<sign> 1 <sign>}} ¦ {%<sign> set x = 1 <sign>%} ¦ {#<sign><blank><sign>#} ¦ <raw>""",
    "raw": "{%<sign> raw <sign>%}<gap>{%<sign> endraw <sign>%}",
    "sign": " ¦ ¦ ¦ - ¦ +",
}
VISIBLE = str.maketrans("␣␊␉␍", " \n\t\r")
STARTS = ["{{ <any> }}", "{{ [<any>] }}", "{{ <str> }}", "{{ <seq> }}", "{{ <float> }}", "<program>", "<spacing>"]


def alternatives(lines: list[str]) -> list[str]:
    return [alternative.strip(" ") for line in lines for alternative in line.split("¦")]


class Generator:
    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.all = {name: alternatives(rule.split("\n")) for name, rule in GRAMMAR.items()}
        self.shallow = {name: alternatives(rule.split("\n")[:1]) for name, rule in GRAMMAR.items()}
        self.reference = re.compile(f"<({'|'.join(GRAMMAR)})>")

    def template(self) -> str:
        start = self.rng.choice(STARTS)
        depth = self.rng.randint(2, 4) + 3 * (start == "<program>")
        return self.expand(start, depth).translate(VISIBLE)

    def expand(self, text: str, depth: int) -> str:
        rules = self.all if depth > 0 else self.shallow
        return self.reference.sub(lambda match: self.expand(self.rng.choice(rules[match[1]]), depth - 1), text)
