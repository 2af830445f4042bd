package chat

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"
)

// A suite is a model folder and what Transformers renders from it, as
// scripts/reference/chat_cases.py records them.
type suite struct {
	Name  string
	Files map[string]string
	Cases []renderCase
}

type renderCase struct {
	Messages      []Message
	Generate      bool
	Prompt, Error string
}

var hello = []Message{{Role: "user", Content: "hello"}}

func TestMatchesTransformers(t *testing.T) {
	checkSuites(t, filepath.Join("testdata", "cases.json"))
}

func checkSuites(t *testing.T, path string) {
	t.Helper()
	for _, s := range readList[suite](t, path) {
		t.Run(s.Name, func(t *testing.T) { checkCases(t, load(t, writeFiles(t, s.Files)), s.Cases) })
	}
}

// checkCases renders from several goroutines, at the script's fixed time.
func checkCases(t *testing.T, template *Template, cases []renderCase) {
	t.Helper()
	template.globals["strftime_now"] = strftimeNow(func() time.Time { return time.Date(2031, 3, 4, 15, 6, 7, 0, time.UTC) })
	var wg sync.WaitGroup
	for range 2 {
		wg.Go(func() {
			for _, c := range cases {
				got, err := template.Render(t.Context(), c.Messages, c.Generate, nil)
				if got != c.Prompt || (err != nil) != (c.Error != "") || err != nil && !strings.Contains(err.Error(), c.Error) {
					t.Errorf("%+q\n got %+q, %v\nwant %+q, %s", c.Messages, got, err, c.Prompt, c.Error)
					return
				}
			}
		})
	}
	wg.Wait()
}

func TestLoadWithoutTemplate(t *testing.T) {
	for config, want := range map[string]string{
		`{}`:                     "chat_template.jinja",
		`{"chat_template":null}`: "chat_template.jinja",
		`{"chat_template":[{"name":"rag","template":"x"}]}`: "rag",
	} {
		_, err := Load(writeFiles(t, map[string]string{"tokenizer_config.json": config}), "")
		if !errors.Is(err, ErrNoTemplate) || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want ErrNoTemplate naming %s", config, err, want)
		}
	}
}

func TestLoadLocatesSyntaxErrors(t *testing.T) {
	for _, tag := range []string{"{{ a", "{# a", "{{ 'a }}", "{{ }}", "{{ a ? b }}", "{{ a + }}", "{% include 'a' %}", "{% raw %}", `{{ '\x4' }}`} {
		_, err := Load(writeFiles(t, map[string]string{"chat_template.jinja": "a\n{{ 'b\n' }}\n" + tag}), "")
		if err == nil || errors.Is(err, ErrNoTemplate) || !strings.Contains(err.Error(), "line 4") {
			t.Errorf("%s: got %v, want an error at line 4", tag, err)
		}
	}
}

func TestRenderErrors(t *testing.T) {
	for source, want := range map[string]string{
		"{{ 'a' * 10000000000 }}":          "memory is over the limit",
		"{{ missing.strip() }}":            `"missing" is undefined`,
		"{{ missing|tojson }}":             "tojson",
		"{{ strftime_now('%Q') }}":         "%Q",
		"{{ ['a']|map('wordwrap')|list }}": "wordwrap",
		"{% set a, b = [1, 2, 3] %}":       "unpack",
		"{{ raise_exception('why') }}":     "why",
	} {
		_, err := load(t, writeFiles(t, map[string]string{"chat_template.jinja": source})).Render(t.Context(), hello, true, nil)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error naming %s", source, err, want)
		}
	}
	if _, err := load(t, writeFiles(t, map[string]string{"chat_template.jinja": "a"})).Render(t.Context(), nil, true, nil); err == nil {
		t.Error("an empty conversation rendered")
	}
}

func TestDeveloperMessagesReachEveryTemplate(t *testing.T) {
	for roles, want := range map[string]string{`['system', 'user']`: "system:be brief", `['developer', 'system']`: "developer:be brief"} {
		source := "{% for m in messages if m.role in " + roles + " %}{{ m.role }}:{{ m.content }}{% endfor %}"
		template := load(t, writeFiles(t, map[string]string{"chat_template.jinja": source}))
		if got, err := template.Render(t.Context(), []Message{{Role: "developer", Content: "be brief"}}, true, nil); got != want {
			t.Errorf("%s: got %q, %v, want %q", roles, got, err, want)
		}
	}
}

func TestToolsNeedTheirOwnTemplate(t *testing.T) {
	for _, files := range []map[string]string{
		{"tokenizer_config.json": `{"chat_template":[{"name":"default","template":"a"},{"name":"tool_use","template":"b"}]}`},
		{"chat_template.jinja": "a", "additional_chat_templates/tool_use.jinja": "b"},
	} {
		template := load(t, writeFiles(t, files))
		if got, err := template.Render(t.Context(), hello, true, nil); got != "a" {
			t.Errorf("without tools: got %q, %v", got, err)
		}
		_, err := template.Render(t.Context(), hello, true, parseKwargs(t, `{"tools":[]}`))
		if err == nil || !strings.Contains(err.Error(), "tool_use") {
			t.Errorf("with tools: got %v, want an error naming tool_use", err)
		}
	}
}

func TestFingerprint(t *testing.T) {
	of := func(config string) string {
		return load(t, writeFiles(t, map[string]string{"tokenizer_config.json": config})).Fingerprint()
	}
	base := of(`{"chat_template":"a","bos_token":"<s>"}`)
	// Stored jobs hash it. This is the SHA-256 of "a""bos_token""<s>", with the quotes.
	if want := "5ca1d56e4bd0966f8ee34f6ba8ac0d0133c77e16105197fb0a49a8c9f92ec389"; base != want {
		t.Errorf("got %s, want %s", base, want)
	}
	for config, same := range map[string]bool{
		`{"bos_token":{"content":"<s>"},"chat_template":"a","model_max_length":9}`: true,
		`{"chat_template":"b","bos_token":"<s>"}`:                                  false,
		`{"chat_template":"a","bos_token":"<t>"}`:                                  false,
		`{"chat_template":"a","eos_token":"<s>"}`:                                  false,
	} {
		if of(config) == base != same {
			t.Errorf("%s: want the same fingerprint: %v", config, same)
		}
	}
}

func TestFingerprintIn(t *testing.T) {
	for config, want := range map[string]string{
		`{}`:                     "",
		`{"chat_template":"{{"}`: "273a1e141df222b7ff0c130d776a940e9822be1600b6f090dd042ee318913c03", // of "{{", with the quotes
	} {
		if got := FingerprintIn(writeFiles(t, map[string]string{"tokenizer_config.json": config}), ""); got != want {
			t.Errorf("%s: got %q, want %q", config, got, want)
		}
	}
}

// FuzzCompile checks that no source panics, and that one without tags is printed as it is.
func FuzzCompile(f *testing.F) {
	f.Add("a \"b\" \\n }} %}\n{ c")
	for _, s := range readList[suite](f, filepath.Join("testdata", "cases.json")) {
		var config struct {
			Source any `json:"chat_template"`
		}
		if err := json.Unmarshal([]byte(s.Files["tokenizer_config.json"]), &config); err != nil {
			f.Fatal(err)
		}
		if source, ok := config.Source.(string); ok {
			f.Add(source)
		}
	}
	tag := regexp.MustCompile(`\{[{%#]`)
	f.Fuzz(func(t *testing.T, source string) {
		source = strings.ToValidUTF8(source, "")
		template, err := compile(source, nil, time.Now)
		if tag.MatchString(source) || strings.Contains(source, "\r") {
			return
		}
		if err != nil {
			t.Fatal(err)
		}
		if got, err := template.Render(t.Context(), hello, true, nil); err != nil || got != strings.TrimSuffix(source, "\n") {
			t.Errorf("got %q, %v", got, err)
		}
	})
}

// FuzzContent checks that a message is never evaluated, and that tojson writes JSON.
func FuzzContent(f *testing.F) {
	f.Add("{{ 7 * 7 }}{% if %}\"\\\x00\u2028😀")
	template, err := compile("{{ messages[0].content }}{{ messages[0].content|tojson(ensure_ascii=true) }}", nil, time.Now)
	if err != nil {
		f.Fatal(err)
	}
	f.Fuzz(func(t *testing.T, content string) {
		content = strings.ToValidUTF8(content, "")
		got, err := template.Render(t.Context(), []Message{{Role: "user", Content: content}}, false, nil)
		quoted, ok := strings.CutPrefix(got, content)
		var back string
		if err != nil || !ok || json.Unmarshal([]byte(quoted), &back) != nil || back != content {
			t.Errorf("got %q, %v", got, err)
		}
	})
}

func readList[T any](t testing.TB, path string) []T {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	var list []T
	if err := json.Unmarshal(data, &list); err != nil || len(list) == 0 {
		t.Fatalf("%s: %d entries, %v", path, len(list), err)
	}
	return list
}

func writeFiles(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, content := range files {
		path := filepath.Join(dir, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(content), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func load(t *testing.T, dir string) *Template {
	t.Helper()
	template, err := Load(dir, "")
	if err != nil {
		t.Fatal(err)
	}
	return template
}
