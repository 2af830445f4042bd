package generate

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"unicode/utf8"

	"lockstep/runner"
	"lockstep/runner/schedule"
	"lockstep/text/openai"
	"lockstep/text/tokenizer"
)

// completionTokens is the OpenAI API's max_tokens for a completion that gives none.
const completionTokens = 16

// labelTokens is the room for a label that truncation leaves after a prompt.
const labelTokens = 32

func (f *front) prompts(ctx context.Context, r *openai.Request) ([]schedule.Prompt, *runner.Failure) {
	param, given := "prompt", r.Prompts
	encode := func(text string) ([]int32, error) { return f.tokenizerFor(r).Encode(text, r.AddSpecialTokens) }
	if r.Chat {
		if param = "messages"; f.noChat != nil {
			return nil, openai.Refuse(openai.CodeInvalid, param, "%v; use %s, or another model", f.noChat, openai.CompletionsURL)
		}
		text, gap, err := f.render(ctx, r)
		if err != nil {
			return nil, openai.Refuse(openai.CodeInvalid, param, "%v", err)
		}
		given = []openai.Prompt{{Text: text}}
		if gap != "" {
			given[0].Text = strings.ReplaceAll(text, gap, "")
		}
		encode = func(string) ([]int32, error) { return f.tokenizer.EncodeChat(text, gap, r.AddSpecialTokens) }
	}
	prompts, repeated := make([]schedule.Prompt, len(given)), 0
	for i := range given {
		if ctx.Err() != nil {
			return nil, runner.Cancelled
		}
		p := &prompts[i]
		var failure *runner.Failure
		if p.Tokens, failure = f.tokens(r, &given[i], param, encode); failure == nil {
			p.MaxTokens, failure = f.maxTokens(r, len(p.Tokens), param)
		}
		if failure != nil {
			if len(given) > 1 {
				failure.Message = fmt.Sprintf("%s[%d]: %s", param, i, failure.Message)
			}
			return nil, failure
		}
		if r.Chat && f.stateful() {
			p.Shared = f.sharedTokens(r.Messages, given[i].Text, p.Tokens)
		}
		repeated += r.PromptBytes(given[i], len(p.Tokens))
	}
	return prompts, r.CheckSize(repeated)
}

// tokenizerFor reads a completion's prompts.
func (f *front) tokenizerFor(r *openai.Request) *tokenizer.Tokenizer {
	if r.PlainText {
		return f.tokenizer.Plain()
	}
	return f.tokenizer
}

// tokens encodes and truncates a prompt. One that it truncates is left as tokens, so that an echo shows what the model read.
func (f *front) tokens(r *openai.Request, p *openai.Prompt, param string, encode func(string) ([]int32, error)) ([]int32, *runner.Failure) {
	ids := p.Tokens
	if ids == nil {
		if least := f.tokenizer.MinTokens(p.Text); least > f.MaxModelLen() && r.Truncate == 0 {
			return nil, f.tooLong(param, fmt.Sprintf("the prompt has at least %d tokens", least))
		}
		var err error
		if ids, err = encode(p.Text); err != nil {
			return nil, openai.Refuse(openai.CodeInvalid, param, "%v", err)
		}
		// A second BOS quietly worsens a model's answers.
		if r.AddSpecialTokens && f.addsBOS && len(ids) > 1 && ids[1] == f.bos {
			ids = ids[1:]
		}
	}
	if len(ids) == 0 {
		return nil, openai.Refuse(openai.CodeInvalid, param, "the prompt is empty")
	}
	if failure := f.checkIDs(param, ids); failure != nil {
		return nil, failure
	}
	keep := r.Truncate
	if keep < 0 {
		keep = max(f.MaxModelLen()-f.wanted(r, 1), 1)
	}
	if keep > 0 && keep < len(ids) {
		last := append([]int32(nil), ids[len(ids)-keep:]...)
		if p.Tokens == nil && ids[0] == f.bos && keep > 1 {
			last[0] = f.bos
		}
		ids, *p = last, openai.Prompt{Tokens: last}
	}
	return ids, nil
}

// wanted is the request's max_tokens, or its default. rest is that of a chat.
func (f *front) wanted(r *openai.Request, rest int) int {
	switch {
	case r.Labels != nil:
		return labelTokens
	case r.MaxTokens != nil:
		return *r.MaxTokens
	case r.Chat:
		return cmp.Or(f.defaults.MaxTokens, rest)
	}
	return min(cmp.Or(f.defaults.MaxTokens, completionTokens), completionTokens)
}

func (f *front) maxTokens(r *openai.Request, prompt int, param string) (int, *runner.Failure) {
	room := f.MaxModelLen() - prompt
	limit := min(f.wanted(r, room), room)
	switch {
	case room < 0, room == 0 && f.wanted(r, 1) > 0:
		return 0, f.tooLong(param, fmt.Sprintf("the prompt has %d tokens", prompt))
	case r.Labels != nil:
	case r.MaxTokens != nil && *r.MaxTokens > room:
		return 0, f.tooLong("max_tokens", fmt.Sprintf("the prompt has %d tokens and max_tokens is %d", prompt, *r.MaxTokens))
	case r.MinTokens > limit:
		return 0, openai.Refuse(openai.CodeInvalid, "min_tokens", `"min_tokens" is %d, but the answer may have at most %d tokens; see max_tokens`, r.MinTokens, limit)
	}
	return limit, nil
}

func (f *front) tooLong(param, what string) *runner.Failure {
	return openai.Refuse(openai.CodeTooLong, param, "%s, but the context holds %d for prompt and output together", what, f.MaxModelLen())
}

// echo sets the text of an input, and the offsets of any scores in that text.
func (f *front) echo(in *openai.Input, p openai.Prompt, r *openai.Request) {
	if p.Tokens == nil {
		if in.Text = p.Text; in.Scores != nil {
			offsets, _ := f.tokenizerFor(r).Offsets(p.Text, r.AddSpecialTokens)    // the text has been encoded once
			for i, offset := range offsets[max(len(offsets)-len(in.Scores), 0):] { // a second BOS was dropped
				in.Scores[i].Offset = offset
			}
		}
		return
	}
	decoder := f.tokenizer.NewDecoder(false, false)
	var text []byte
	chars := 0
	for i, id := range in.IDs {
		if in.Scores != nil {
			in.Scores[i].Offset = chars + decoder.HeldBefore(id)
		}
		seen := len(text)
		text = decoder.Append(text, id)
		chars += utf8.RuneCount(text[seen:])
	}
	in.Text = string(decoder.Flush(text))
}
