package embed

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"lockstep/text/chat"
	"lockstep/text/openai"
	"lockstep/text/tokenizer"
)

// gap keeps a text's special tokens apart. It is a noncharacter, which Unicode reserves for a program's own use.
const gap = "\U0010ffff"

// pairTemplate lays a pair out with a chat template, as messages whose roles are query and document.
type pairTemplate struct {
	template   *chat.Template
	tokenizer  *tokenizer.Tokenizer
	markers    *tokenizer.Markers
	ending     int  // the tokens that follow the document
	instructed bool // it writes a system message
}

// A template's frame is learnt from what it writes around these.
const sampleInstruction, sampleQuery, sampleDocument = "sample-instruction", "sample-query", "sample-document"

// loadTemplate returns the template that lays out the model's pairs, or nil if the tokenizer joins them.
func (m *Model) loadTemplate() (*chat.Template, error) {
	if !m.templated() {
		return nil, nil
	}
	template, err := chat.Load(m.Folder.Tokenizer, m.options.ChatTemplate)
	if errors.Is(err, chat.ErrNoTemplate) && len(m.Folder.Config.Head.Tokens) == 0 {
		return nil, nil
	}
	var frame string
	if err == nil {
		frame, err = renderPair(context.Background(), template, "", openai.Pair{Query: sampleQuery, Document: sampleDocument})
	}
	if err == nil && (!strings.Contains(frame, sampleQuery) || !strings.Contains(frame, sampleDocument)) {
		err = errors.New("it does not write the messages whose roles are query and document")
	}
	if err != nil {
		return nil, fmt.Errorf("the chat template cannot lay out a pair: %w; pass one that can with --chat-template", err)
	}
	return template, nil
}

func newPairTemplate(t *tokenizer.Tokenizer, template *chat.Template) (*pairTemplate, error) {
	p := &pairTemplate{template: template, tokenizer: t}
	render := func(instruction, document string) (string, error) {
		return renderPair(context.Background(), template, instruction, openai.Pair{Query: sampleQuery, Document: document})
	}
	frame, err := render("", sampleDocument)
	if err != nil {
		return nil, err
	}
	instructed, _ := render(sampleInstruction, sampleDocument) // a template may refuse a system message
	p.markers, p.instructed = t.Markers(frame+instructed), strings.Contains(instructed, sampleInstruction)

	other, err := render("", "7")
	a, errA := t.EncodeChat(frame, "", false)
	b, errB := t.EncodeChat(other, "", false)
	for p.ending < min(len(a), len(b)) && a[len(a)-1-p.ending] == b[len(b)-1-p.ending] {
		p.ending++
	}
	return p, errors.Join(err, errA, errB)
}

func renderPair(ctx context.Context, template *chat.Template, instruction string, pair openai.Pair) (string, error) {
	messages := []chat.Message{{Role: "system", Content: instruction}, {Role: "query", Content: pair.Query}, {Role: "document", Content: pair.Document}}
	if instruction == "" {
		messages = messages[1:]
	}
	return template.Render(ctx, messages, false, nil)
}

// encode returns at most limit tokens, of which only the template's own are special.
// It cuts before the ending, since the model answers at the last token.
func (p *pairTemplate) encode(ctx context.Context, instruction string, pair openai.Pair, limit int) (ids []int32, err error) {
	for _, text := range []*string{&instruction, &pair.Query, &pair.Document} {
		if strings.Contains(*text, gap) {
			return nil, errors.New("the text holds the noncharacter U+10FFFF; remove it")
		}
		if *text, err = p.markers.Break(*text, gap); err != nil {
			return nil, err
		}
	}
	text, err := renderPair(ctx, p.template, instruction, pair)
	if err != nil {
		return nil, err
	}
	if ids, err = p.tokenizer.EncodeChat(text, gap, false); err != nil || len(ids) <= limit {
		return ids, err
	}
	if text, err = renderPair(ctx, p.template, instruction, openai.Pair{Query: pair.Query}); err != nil {
		return nil, err
	}
	if around, _ := p.tokenizer.EncodeChat(text, gap, false); limit <= max(len(around), p.ending) { // a longer text has just been encoded
		return nil, fmt.Errorf("%d tokens leave no room for the document, since the query and the model's template take %d", limit, len(around))
	}
	return append(ids[:limit-p.ending:limit-p.ending], ids[len(ids)-p.ending:]...), nil
}
