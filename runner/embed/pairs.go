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

// newPairTemplate learns a template's frame from what it writes around some sample texts.
func newPairTemplate(t *tokenizer.Tokenizer, template *chat.Template) (*pairTemplate, error) {
	p := &pairTemplate{template: template, tokenizer: t}
	render := func(instruction, query, document string) (string, error) {
		return p.render(context.Background(), instruction, openai.Pair{Query: query, Document: document})
	}
	const instruction, query, document = "sample-instruction", "sample-query", "sample-document"
	frame, err := render("", query, document)
	if err != nil {
		return nil, err
	}
	if !strings.Contains(frame, query) || !strings.Contains(frame, document) {
		return nil, errors.New("it does not write the messages whose roles are query and document")
	}
	instructed, _ := render(instruction, query, document) // a template may refuse a system message
	p.markers, p.instructed = t.Markers(frame+instructed), strings.Contains(instructed, instruction)

	other, err := render("", query, "7")
	a, errA := t.EncodeChat(frame, "", false)
	b, errB := t.EncodeChat(other, "", false)
	for p.ending < min(len(a), len(b)) && a[len(a)-1-p.ending] == b[len(b)-1-p.ending] {
		p.ending++
	}
	return p, errors.Join(err, errA, errB)
}

func (p *pairTemplate) render(ctx context.Context, instruction string, pair openai.Pair) (string, error) {
	messages := []chat.Message{{Role: "system", Content: instruction}, {Role: "query", Content: pair.Query}, {Role: "document", Content: pair.Document}}
	if instruction == "" {
		messages = messages[1:]
	}
	return p.template.Render(ctx, messages, false, nil)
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
	text, err := p.render(ctx, instruction, pair)
	if err != nil {
		return nil, err
	}
	if ids, err = p.tokenizer.EncodeChat(text, gap, false); err != nil || len(ids) <= limit {
		return ids, err
	}
	if limit <= p.ending {
		return nil, fmt.Errorf("%d tokens leave no room before the %d with which the model's template ends", limit, p.ending)
	}
	return append(ids[:limit-p.ending:limit-p.ending], ids[len(ids)-p.ending:]...), nil
}
