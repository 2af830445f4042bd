package jinja

import (
	"encoding/json"
	"errors"
	"maps"
	"os"
	"strings"
	"testing"
)

// A recording is what Jinja2 rendered, as scripts/reference/jinja_cases.py writes it.
type recording struct {
	Variables         json.RawMessage
	Probes, Generated []recordedCase
}

type recordedCase struct{ Source, Text, Error string }

func readRecording(t testing.TB, path string) (recording, map[string]Value) {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	var r recording
	if err := json.Unmarshal(data, &r); err != nil || len(r.Probes) == 0 || len(r.Generated) == 0 {
		t.Fatalf("%s holds no cases: %v", path, err)
	}
	variables, err := FromJSON(r.Variables)
	if err != nil {
		t.Fatal(err)
	}
	return r, maps.Collect(variables.(*Dict).All())
}

func render(t testing.TB, source string, variables map[string]Value) (string, error) {
	template, err := Compile(source)
	if err != nil {
		return "", err
	}
	return template.Render(t.Context(), variables)
}

func TestMatchesJinja2(t *testing.T) { checkRecording(t, "testdata/cases.json") }

// checkRecording wants Jinja2's text, or an error where Jinja2 fails. A few of the random templates may be refused.
func checkRecording(t *testing.T, path string) {
	r, variables := readRecording(t, path)
	refused := 0
	for i, c := range append(r.Probes, r.Generated...) {
		text, err := render(t, c.Source, variables)
		if i >= len(r.Probes) && c.Error == "" && (errors.Is(err, ErrUnsupported) || errors.Is(err, ErrLimit)) {
			refused++
		} else if text != c.Text || (err != nil) != (c.Error != "") || errors.Is(err, errBug) {
			t.Errorf("%q\n got %q, %v\nwant %q, %s", c.Source, text, err, c.Text, c.Error)
		}
	}
	if refused > len(r.Generated)/25 {
		t.Errorf("%d of %d random templates were refused", refused, len(r.Generated))
	}
}

func TestRefusalsNameTheConstruct(t *testing.T) {
	for source, want := range map[string]string{
		"{% include 'a' %}":                        "include",
		"{% block a %}{% endblock %}":              "block",
		"{% autoescape true %}{% endautoescape %}": "autoescape",
		"{{ 'a'|wordwrap }}":                       "wordwrap",
		"{{ [1]|map('random')|list }}":             "random",
		"{{ 'a'.swapcase() }}":                     "swapcase",
		"{{ ('a'|safe).replace('a', '<') }}":       "replace",
		"{{ lipsum(1) }}":                          "lipsum",
		"{{ self }}":                               "self",
		"{{ (1).real }}":                           "real",
		"{{ [1]|select }}":                         "generator",
		"{{ {}.items }}":                           "items",
		"{{ 2 ** 64 }}":                            "64 bits",
		"{{ 9223372036854775807 + 1 }}":            "64 bits",
		"{{ 2 ** 0.5 }}":                           "**",
		"{{ '%c' % 65 }}":                          "%c",
		"{{ '{:#x}'.format(1) }}":                  "#x",
		`{{ '\N{BULLET}' }}`:                       `\N`,
		"{{ 'a' is sameas 'a' }}":                  "sameas",
		"{% set ns = namespace() %}{% for i in [1] %}{% set ns.l = loop %}{% endfor %}{{ ns.l.index }}":                             "loop",
		"{% set ns = namespace() %}{% with a = 1 %}{% macro f() %}{{ a }}{% endmacro %}{% set ns.f = f %}{% endwith %}{{ ns.f() }}": "macro",
	} {
		_, err := render(t, "\n"+source, nil)
		if !errors.Is(err, ErrUnsupported) || !strings.Contains(err.Error(), want) || !strings.HasPrefix(err.Error(), "line 2: ") {
			t.Errorf("%s: got %v, want a refusal of %s at line 2", source, err, want)
		}
	}
}

// FuzzRender checks that no template panics or escapes its budget. It measures
// memory, and the fuzzer itself fails an input that runs for ten seconds.
func FuzzRender(f *testing.F) {
	r, variables := readRecording(f, "testdata/cases.json")
	for _, c := range r.Probes {
		f.Add(c.Source)
	}
	f.Add(forever("{{ text|replace('l', odd * 99)|length }}"))
	f.Add(grown("words", "(ns.v + ns.v)|sort", "99"))
	f.Fuzz(func(t *testing.T, source string) {
		var err error
		allocated := bytesAllocatedBy(func() { _, err = render(t, source, variables) })
		if errors.Is(err, errBug) || allocated > 1<<30 {
			t.Errorf("allocated %d MiB: %v", allocated>>20, err)
		}
	})
}

func FuzzFromJSON(f *testing.F) {
	f.Add(`{"a": [1, -0.0, 1e5, "\u00e9\ud83d\ude00\n", null, true], "a": {}}`)
	f.Fuzz(func(t *testing.T, data string) {
		v, err := FromJSON([]byte(data))
		if err != nil {
			return
		}
		text, err := render(t, "{{ v|tojson }}", map[string]Value{"v": v})
		if err != nil || !json.Valid([]byte(text)) && !strings.Contains(text, "Infinity") {
			t.Errorf("got %q, %v", text, err)
		}
	})
}
