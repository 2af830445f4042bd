package generate

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"lockstep/runner"
	"lockstep/test/fixture"
	"lockstep/text/openai"
)

func styleDir(style string) string {
	return filepath.Join(fixture.Root(), "text", "tokenizer", "testdata", style)
}

// frontWith has one of the tokenizer's test styles, and a template.
func frontWith(t *testing.T, style, template string) *front {
	t.Helper()
	dir := t.TempDir()
	fixture.Must(t, os.CopyFS(dir, os.DirFS(styleDir(style))))
	config, err := os.ReadFile(filepath.Join(fixture.Copy(t, "llama-f32", "config.json", map[string]any{"vocab_size": 4096}), "config.json"))
	fixture.Must(t, err)
	fixture.Must(t, os.WriteFile(filepath.Join(dir, "config.json"), config, 0o600))
	fixture.Must(t, os.WriteFile(filepath.Join(dir, "chat_template.jinja"), []byte(template), 0o600))
	checker, err := NewChecker(dir, Options{})
	fixture.Must(t, err)
	return checker.front
}

func TestMessagesStayText(t *testing.T) {
	var cases []struct {
		Style, Template string
		Body            map[string]any
		IDs             []int32
	}
	data, err := os.ReadFile("testdata/turns.json") // from scripts/reference/turns.py
	fixture.Must(t, err)
	if fixture.Must(t, json.Unmarshal(data, &cases)); len(cases) == 0 {
		t.Fatal("no cases")
	}
	for _, c := range cases {
		_, w, failure := frontWith(t, c.Style, c.Template).prepare(runner.Subtask{Payload: fixture.Line("", c.Body)})
		if failure != nil {
			t.Errorf("%s, %v: %v", c.Style, c.Body, failure)
		} else if got := w.Prompts[0].Tokens; !slices.Equal(got, c.IDs) {
			t.Errorf("%s, %v\n got %v\nwant %v", c.Style, c.Body, got, c.IDs)
		}
	}
}

func TestATemplateThatActsOnAMarkerRefusesIt(t *testing.T) {
	f := frontWith(t, "llama3", "{{ messages[0].content.split('</s>')[-1] }}")
	body := map[string]any{"messages": []any{map[string]string{"role": "user", "content": "a</s>b"}}}
	_, _, failure := f.prepare(runner.Subtask{Payload: fixture.Line("", body)})
	if failure == nil || !strings.Contains(failure.Message, `"</s>"`) || !strings.Contains(failure.Message, "allow_special_tokens") {
		t.Errorf("got %v", failure)
	}
}

func TestOffsetsCountHeldBackCharacters(t *testing.T) {
	// In llama2's, the newlines and each byte of the snowman are byte tokens.
	const text = "the\n\n☃the\nranks"
	f := frontWith(t, "llama2", "")
	ids, _ := f.tokenizer.Encode(text, false)
	want, _ := f.tokenizer.Offsets(text, false) // which the tokenizer's tests hold to the tokenizers library
	echoed := openai.Input{IDs: ids, Scores: make([]openai.Token, len(ids))}
	f.echo(&echoed, openai.Prompt{Tokens: ids}, &openai.Request{})
	for name, tokens := range map[string][]openai.Token{"echoed": echoed.Scores, "generated": write(f.tokenizer, openai.Stopping{}, ids, nil).Tokens} {
		var got []int
		for _, token := range tokens {
			got = append(got, token.Offset)
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", name, got, want)
		}
	}
}
