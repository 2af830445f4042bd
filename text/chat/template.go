// Package chat renders a model's chat template as Transformers'
// apply_chat_template does.
//
// Package jinja evaluates the template. Messages are data: they are never read as
// a template.
//
// Load fails with ErrNoTemplate, or on a template it cannot parse. Render fails
// when the template rejects a conversation, uses what is not supported or costs
// too much, and that costs only the one call.
package chat

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/tidwall/gjson"

	"lockstep/text/jinja"
	"lockstep/text/tokenizer"
)

// ErrNoTemplate means that the model has no chat template, as is usual for a base model.
var ErrNoTemplate = errors.New("the model has no chat template")

// A Message is one turn of a conversation. The template sees Name only if it is set.
type Message struct{ Role, Content, Name string }

// A Template is immutable and safe for concurrent use.
type Template struct {
	compiled       *jinja.Template
	globals        map[string]jinja.Value
	fingerprint    string
	dated          bool
	knowsDeveloper bool // it names that role
	hasToolUse     bool // the model has another template, which Transformers takes when there are tools
}

// Load reads the template in file. If that is empty, it reads chat_template.jinja in the
// tokenizer's folder dir or, failing that, the default template in tokenizer_config.json.
func Load(dir, file string) (*Template, error) {
	config, err := tokenizer.ReadConfig(dir)
	if err != nil {
		return nil, err
	}
	source, path, err := findSource(dir, file, config.ChatTemplates)
	if err != nil {
		return nil, err
	}
	t, err := compile(source, config.SpecialTokens, time.Now)
	if err != nil {
		return nil, fmt.Errorf("cannot parse the chat template in %s: %w; give a corrected one to --chat-template", path, err)
	}
	_, configured := config.ChatTemplates["tool_use"]
	_, err = os.Stat(filepath.Join(dir, "additional_chat_templates", "tool_use.jinja"))
	t.hasToolUse = file == "" && err == nil || configured && filepath.Base(path) == "tokenizer_config.json"
	return t, nil
}

func findSource(dir, file string, configured map[string]string) (source, path string, err error) {
	if file != "" {
		source, err = readTyped(file)
		return source, file, err
	}
	path = filepath.Join(dir, "chat_template.jinja")
	if data, err := os.ReadFile(path); !errors.Is(err, fs.ErrNotExist) {
		return string(data), path, err
	}
	if source, ok := configured["default"]; ok {
		return source, filepath.Join(dir, "tokenizer_config.json"), nil
	}
	if len(configured) > 0 {
		return "", "", fmt.Errorf("%w named \"default\", only %q; save one of them as %s",
			ErrNoTemplate, slices.Sorted(maps.Keys(configured)), path)
	}
	return "", "", fmt.Errorf("%w; send a plain prompt, or pass --chat-template, or add %s", ErrNoTemplate, path)
}

// readTyped reads a template that somebody may have saved from an editor.
func readTyped(path string) (string, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	source := strings.TrimPrefix(string(data), "\uFEFF")
	switch {
	case !utf8.ValidString(source) || strings.Contains(source, "\x00"):
		return "", fmt.Errorf("%s is not UTF-8 text; save it as that", path)
	case !strings.Contains(source, "messages"):
		return "", fmt.Errorf("%s is no chat template, since it never reads messages", path)
	case gjson.Valid(source):
		return "", fmt.Errorf("%s is JSON, and not a Jinja template; save only the text of its chat_template", path)
	}
	return source, nil
}

func compile(source string, special map[string]string, now func() time.Time) (*Template, error) {
	compiled, err := jinja.Compile(source)
	if err != nil {
		return nil, err
	}
	globals := map[string]jinja.Value{clockFunction: strftimeNow(now), "tools": nil, "documents": nil}
	for name, token := range special {
		globals[name] = token
	}
	return &Template{
		compiled:       compiled,
		globals:        globals,
		fingerprint:    fingerprint(source, special),
		dated:          strings.Contains(source, clockFunction),
		knowsDeveloper: strings.Contains(source, `'developer'`) || strings.Contains(source, `"developer"`),
	}, nil
}

func fingerprint(source string, special map[string]string) string {
	digest := fmt.Appendf(nil, "%q", source)
	for _, name := range slices.Sorted(maps.Keys(special)) {
		digest = fmt.Appendf(digest, "%q%q", name, special[name])
	}
	sum := sha256.Sum256(digest)
	return hex.EncodeToString(sum[:])
}

// FingerprintIn returns the Fingerprint of the template that Load would read, or "" if it cannot read one. It does not
// parse the template, so a job's identity does not depend on what a release can parse.
func FingerprintIn(dir, file string) string {
	config, err := tokenizer.ReadConfig(dir)
	if err != nil {
		return ""
	}
	source, _, err := findSource(dir, file, config.ChatTemplates)
	if err != nil {
		return ""
	}
	return fingerprint(source, config.SpecialTokens)
}

// Fingerprint returns a digest of the template's source and the special tokens it
// sees. It does not cover the date, which some templates print.
func (t *Template) Fingerprint() string { return t.fingerprint }

// Dated reports whether the template can print the date. See Kwargs.At.
func (t *Template) Dated() bool { return t.dated }

// Render returns the prompt for messages. It holds any BOS token that the model
// wants, so encode it without adding special tokens.
func (t *Template) Render(ctx context.Context, messages []Message, addGenerationPrompt bool, kwargs Kwargs) (string, error) {
	if err := ctx.Err(); err != nil {
		return "", err
	}
	if len(messages) == 0 {
		return "", errors.New("the conversation is empty; give at least one message")
	}
	if t.hasToolUse && kwargs["tools"] != nil {
		return "", errors.New(`the model has a template named "tool_use" for tools, which is not supported; save it as chat_template.jinja`)
	}
	list := make([]jinja.Value, len(messages))
	for i, m := range messages {
		// This is OpenAI's newer name for the system role. A template that predates it, as Qwen's do, would drop the message.
		if m.Role == "developer" && !t.knowsDeveloper {
			m.Role = "system"
		}
		list[i] = m.value()
	}
	vars := maps.Clone(t.globals)
	vars["messages"] = list
	vars["add_generation_prompt"] = addGenerationPrompt
	maps.Copy(vars, kwargs)
	prompt, err := t.compiled.Render(ctx, vars)
	if err != nil {
		return "", fmt.Errorf("chat template: %w", err)
	}
	return prompt, nil
}

func (m Message) value() jinja.Value {
	fields := jinja.NewDict(2)
	fields.Set("role", m.Role)
	fields.Set("content", m.Content)
	if m.Name != "" {
		fields.Set("name", m.Name)
	}
	return fields
}
