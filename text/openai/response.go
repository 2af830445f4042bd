package openai

import (
	"slices"
	"unicode/utf8"

	"lockstep/device"
)

// response writes a response to a Request, or one chunk of its stream.
type response struct {
	encoder
	*Request
	answer     *Answer
	vocabulary Vocabulary
	chunk      bool
}

// Respond returns the body of the response to r, on one line. It fails only on a logprob that JSON cannot hold.
func (r *Request) Respond(a *Answer, v Vocabulary) ([]byte, error) {
	w := response{Request: r, answer: a, vocabulary: v}
	w.begin(a.Choices...)
	for i := range a.Choices {
		if i > 0 {
			w.raw(",")
		}
		w.choice(i, &a.Choices[i], true)
	}
	w.usage()
	return w.end(true)
}

// Chunk returns the stream chunk that adds a part to a choice. first says that the choice has had no chunk yet.
func (r *Request) Chunk(a *Answer, index int, part Choice, first bool, v Vocabulary) ([]byte, error) {
	w := response{Request: r, answer: a, vocabulary: v, chunk: true}
	w.begin(part)
	w.choice(index, &part, first)
	w.raw(`],"usage":null`)
	return w.end(first)
}

// UsageChunk returns the chunk that ends a stream if the request has IncludeUsage.
func (r *Request) UsageChunk(a *Answer) ([]byte, error) {
	w := response{Request: r, answer: a, chunk: true}
	w.begin()
	w.usage()
	return w.end(false)
}

// begin makes room for about as much as the parts need, and writes up to the first of them.
func (w *response) begin(parts ...Choice) {
	const envelopeBytes, choiceBytes = 256, 128
	size := envelopeBytes + len(w.answer.Model)
	for i := range parts {
		size += choiceBytes + len(parts[i].Text) + len(parts[i].Tokens)*logprobsPerToken(w.Logprobs)*logprobBytes
	}
	w.buf = make([]byte, 0, size)
	prefix, object := "cmpl-", "text_completion" // streamed or not
	if w.Chat {
		if prefix, object = "chatcmpl-", "chat.completion"; w.chunk {
			object = "chat.completion.chunk"
		}
	}
	w.raw(`{"id":"`).raw(prefix).raw(w.answer.ID).raw(`","object":"`).raw(object).raw(`","created":`).integer(int(w.answer.Created))
	w.raw(`,"model":`).text([]byte(w.answer.Model)).raw(`,"choices":[`)
}

func (w *response) end(first bool) ([]byte, error) {
	if first && w.Chat {
		w.input(&w.answer.Inputs[0])
	}
	return w.raw("}").buf, w.err
}

// choice writes a choice, or a part of one. The first part also has what the request wants of the input.
func (w *response) choice(index int, part *Choice, first bool) {
	in := &w.answer.Inputs[index/w.Samples]
	w.raw(`{"index":`).integer(index)
	switch {
	case first && w.Echo:
		w.raw(`,"text":`).text(append([]byte(in.Text), part.Text...))
	case !w.Chat:
		w.raw(`,"text":`).text(part.Text)
	case !w.chunk:
		w.raw(`,"message":{"role":"assistant","content":`).text(part.Text).raw(`,"refusal":null}`)
	case first:
		w.raw(`,"delta":{"role":"assistant","content":`).text(part.Text).raw("}")
	default:
		w.raw(`,"delta":{"content":`).text(part.Text).raw("}")
	}

	switch w.raw(`,"logprobs":`); {
	case w.Logprobs == device.NoLogprobs:
		w.raw("null")
	case w.Chat:
		w.chatLogprobs(part.Tokens)
	case w.Echo:
		w.completionLogprobs(echoed(in, part.Tokens, first))
	default:
		w.completionLogprobs(part.Tokens)
	}

	if w.ending(part); part.Labels != nil {
		w.labels(part.Labels)
	}
	if w.ReturnTokenIDs && len(part.Tokens) > 0 {
		list(w.raw(`,"token_ids":`), part.Tokens, func(t *Token) { w.integer(int(t.Token)) })
	}
	if first && !w.Chat {
		w.input(in)
	}
	w.raw("}")
}

func (w *response) ending(part *Choice) {
	if w.raw(`,"finish_reason":`); part.FinishReason == "" {
		w.raw("null")
	} else {
		w.text([]byte(part.FinishReason))
	}
	switch w.raw(`,"stop_reason":`); reason := part.StopReason.(type) {
	case string:
		w.text([]byte(reason))
	case int32:
		w.integer(int(reason))
	default:
		w.raw("null")
	}
}

// input writes what the request wants of a prompt. vLLM has that in a completion's choices, and beside a chat's.
func (w *response) input(in *Input) {
	if w.ReturnTokenIDs {
		list(w.raw(`,"prompt_token_ids":`), in.IDs, func(id *int32) { w.integer(int(*id)) })
	}
	if w.PromptLogprobs != device.NoLogprobs {
		w.raw(`,"prompt_logprobs":`)
		w.promptLogprobs(in.Scores)
	}
}

// echoed places tokens in a text that starts with the input, whose own tokens precede the first of them.
func echoed(in *Input, tokens []Token, first bool) []Token {
	tokens, chars := slices.Clone(tokens), utf8.RuneCountInString(in.Text)
	for i := range tokens {
		tokens[i].Offset += chars
	}
	if first {
		return slices.Concat(in.Scores, tokens)
	}
	return tokens
}

// usage ends the choices too.
func (w *response) usage() {
	var prompt, cached, output int
	for _, in := range w.answer.Inputs {
		prompt, cached = prompt+len(in.IDs), cached+in.Cached
	}
	for _, c := range w.answer.Choices {
		output += len(c.Tokens)
	}
	w.raw(`],"usage":{"prompt_tokens":`).integer(prompt).raw(`,"completion_tokens":`).integer(output).raw(`,"total_tokens":`).integer(prompt + output)
	w.raw(`,"prompt_tokens_details":{"cached_tokens":`).integer(cached).raw("}}")
}
