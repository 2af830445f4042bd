package generate

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"lockstep/text/chat"
	"lockstep/text/openai"
	"lockstep/text/tokenizer"
)

// markers holds the tokens that the text of each kind of message must not turn into.
type markers struct{ user, tool, assistant *tokenizer.Markers }

// newMarkers learns a template's turn markers from what it writes around empty messages.
func newMarkers(t *tokenizer.Tokenizer, template *chat.Template) markers {
	frame := func(roles ...string) string {
		messages := make([]chat.Message, len(roles))
		for i, role := range roles {
			messages[i].Role = role
		}
		// A template that refuses this conversation leaves only the special tokens.
		text, _ := template.Render(context.Background(), messages, false, nil)
		return text
	}
	user := frame("user", "assistant", "user") + frame("system", "user")
	// An assistant's earlier turn may hold added tokens of its own, such as </think>, which templates look for.
	return markers{user: t.Markers(user), tool: t.Markers(user + frame("user", "assistant", "tool")), assistant: t.Markers("")}
}

// rewrite returns a request's messages and template variables, after change has seen each text that must
// stay text. That leaves out the content of system and developer messages, which the request's author wrote.
func (m markers) rewrite(r *openai.Request, change func(*tokenizer.Markers, string) string) ([]chat.Message, chat.Kwargs) {
	messages := slices.Clone(r.Messages)
	for i := range messages {
		message := &messages[i]
		message.Name = change(m.user, message.Name)
		switch message.Role {
		case "user":
			message.Content = change(m.user, message.Content)
		case "tool":
			message.Content = change(m.tool, message.Content)
		case "assistant":
			message.Content = change(m.assistant, message.Content)
		}
	}
	return messages, r.TemplateKwargs.MapStrings(func(text string) string { return change(m.user, text) })
}

// render returns a chat's prompt. If a message spells a marker, the prompt has a gap inside that, for tokenizer.EncodeChat.
func (f *front) render(ctx context.Context, r *openai.Request) (text, gap string, err error) {
	text, err = f.template.Render(ctx, r.Messages, !r.NoGenerationPrompt, r.TemplateKwargs)
	if err != nil || r.AllowSpecialTokens {
		return text, "", err
	}
	var found string
	f.markers.rewrite(r, func(m *tokenizer.Markers, text string) string {
		if found == "" {
			found = m.Find(text)
		}
		return text
	})
	if found == "" {
		return text, "", nil
	}
	if text, gap, err = f.renderBroken(ctx, r, text); err != nil {
		err = fmt.Errorf("a message spells the special token %q, and %w; remove it, or set allow_special_tokens to have it read as that token", found, err)
	}
	return text, gap, err
}

// renderBroken renders a chat again, with its messages' markers broken. whole is what the template made of them unbroken.
func (f *front) renderBroken(ctx context.Context, r *openai.Request, whole string) (text, gap string, err error) {
	if gap = unusedCharacter(whole); gap == "" {
		return "", "", errors.New("the chat uses every private-use character")
	}
	messages, kwargs := f.markers.rewrite(r, func(m *tokenizer.Markers, text string) string {
		if err == nil {
			text, err = m.Break(text, gap)
		}
		return text
	})
	if err != nil {
		return "", "", err
	}
	if text, err = f.template.Render(ctx, messages, !r.NoGenerationPrompt, kwargs); err != nil || strings.ReplaceAll(text, gap, "") != whole {
		return "", "", errors.New("the chat template does not treat it as text")
	}
	return text, gap, nil
}

// unusedCharacter returns a private-use character that is not in text, or "".
func unusedCharacter(text string) string {
	const first, last = '\U00100000', '\U0010fffd'
	used := map[rune]bool{}
	for _, r := range text {
		if r >= first {
			used[r] = true
		}
	}
	for r := first; r <= last; r++ {
		if !used[r] {
			return string(r)
		}
	}
	return ""
}
