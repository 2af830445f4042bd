// Package chat renders a model's chat template as Transformers'
// apply_chat_template does.
//
// github.com/ardanlabs/jinja evaluates the template, after translate has
// rewritten the constructs on which it differs from Jinja2. Messages are data:
// they are never read as a template.
//
// Load fails with ErrNoTemplate, or on a template it cannot parse. Render fails
// when the template rejects a conversation, and that costs only the one call.
// The template is trusted as the model is: nothing limits its time or recursion.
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

	"github.com/ardanlabs/jinja"

	"lockstep/internal/tokenizer"
)

// ErrNoTemplate means that the model has no chat template, as is usual for a base model.
var ErrNoTemplate = errors.New("the model has no chat template")

// A Message is one turn of a conversation. The template sees Name only if it is set.
type Message struct{ Role, Content, Name string }

// A Template is immutable and safe for concurrent use.
type Template struct {
	compiled    *jinja.Template
	globals     map[string]jinja.Value
	fingerprint string
	source      string
}

// Load reads chat_template.jinja in dir or, failing that, the default template in
// tokenizer_config.json.
func Load(dir string) (*Template, error) {
	config, err := tokenizer.ReadConfig(dir)
	if err != nil {
		return nil, err
	}
	source, path, err := findSource(dir, config.ChatTemplates)
	if err != nil {
		return nil, err
	}
	t, err := compile(source, config.SpecialTokens, time.Now)
	if err != nil {
		return nil, fmt.Errorf("cannot parse the chat template in %s: %w; put a corrected one in chat_template.jinja", path, err)
	}
	return t, nil
}

func findSource(dir string, configured map[string]string) (source, path string, err error) {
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
	return "", "", fmt.Errorf("%w; send a plain prompt, or add %s", ErrNoTemplate, path)
}

func compile(source string, special map[string]string, now func() time.Time) (*Template, error) {
	translated, err := translate(source)
	if err != nil {
		return nil, err
	}
	compiled, err := jinja.Compile(translated)
	if err != nil {
		return nil, err
	}
	globals := pythonFunctions()
	globals[clockFunction] = strftimeNow(now)
	globals["tools"], globals["documents"] = jinja.None(), jinja.None()
	digest := fmt.Appendf(nil, "%q", source)
	for _, name := range slices.Sorted(maps.Keys(special)) {
		globals[name] = jinja.NewString(special[name])
		digest = fmt.Appendf(digest, "%q%q", name, special[name])
	}
	sum := sha256.Sum256(digest)
	return &Template{compiled, globals, hex.EncodeToString(sum[:]), source}, nil
}

// Fingerprint returns a digest of the template's source and the special tokens it
// sees. It does not cover the date, which some templates print.
func (t *Template) Fingerprint() string { return t.fingerprint }

// Dated reports whether the template can print the date. See Kwargs.At.
func (t *Template) Dated() bool { return strings.Contains(t.source, clockFunction) }

// Render returns the prompt for messages. It holds any BOS token that the model
// wants, so encode it without adding special tokens.
func (t *Template) Render(ctx context.Context, messages []Message, addGenerationPrompt bool, kwargs Kwargs) (prompt string, err error) {
	if err := ctx.Err(); err != nil {
		return "", err
	}
	if len(messages) == 0 {
		return "", errors.New("the conversation is empty; give at least one message")
	}
	list := make([]jinja.Value, len(messages))
	for i, m := range messages {
		// This is OpenAI's newer name for the system role. A template that predates it, as Qwen's do, would drop the message.
		if m.Role == "developer" && !strings.Contains(t.source, `'developer'`) && !strings.Contains(t.source, `"developer"`) {
			m.Role = "system"
		}
		list[i] = m.value()
	}
	vars := maps.Clone(t.globals)
	vars["messages"] = jinja.NewList(list)
	vars["add_generation_prompt"] = jinja.NewBool(addGenerationPrompt)
	maps.Copy(vars, kwargs)
	defer func() {
		// The engine panics on some values, such as a negative repeat count.
		if cause := recover(); cause != nil {
			err = fmt.Errorf("chat template: %v", cause)
		}
	}()
	if prompt, err = t.compiled.RenderValues(vars); err != nil {
		return "", fmt.Errorf("chat template: %w", err)
	}
	return prompt, nil
}

func (m Message) value() jinja.Value {
	v := jinja.NewDict()
	fields := v.AsDict()
	fields.Set("role", jinja.NewString(m.Role))
	fields.Set("content", jinja.NewString(m.Content))
	if m.Name != "" {
		fields.Set("name", jinja.NewString(m.Name))
	}
	return v
}
