// Package openai reads the requests, and writes the responses, of OpenAI's
// completion and chat APIs with vLLM's additions. It knows no model.
//
// A request that asks for anything that Lockstep would not do is refused with a
// *runner.Failure that names the parameter. None is ignored.
package openai

import (
	"fmt"
	"math"
	"time"

	"lockstep/device"
	"lockstep/runner"
	"lockstep/text/chat"
)

// The endpoints that Parse knows.
const (
	ChatURL        = "/v1/chat/completions"
	CompletionsURL = "/v1/completions"
)

// Codes of refusals.
const (
	CodeInvalid     = "invalid_request"
	CodeUnsupported = "unsupported_parameter"
	CodeURL         = "unsupported_url"
	CodeTooLong     = "context_length_exceeded"
)

// CodeNotFinite is the code of a valid request whose result holds an infinity or a NaN.
const CodeNotFinite = "not_finite"

// Request is a chat or completion request. A nil pointer is a parameter left unset.
type Request struct {
	CustomID string // of its line, if that has one

	Chat bool
	// A chat has one prompt, which its template makes of these.
	Messages           []chat.Message
	TemplateKwargs     chat.Kwargs
	NoGenerationPrompt bool
	AllowSpecialTokens bool // the text of a special token in any message is that token

	Prompts          []Prompt // of a completion
	AddSpecialTokens bool
	PlainText        bool // the text of a special token in a prompt is not that token
	Truncate         int  // keeps that many of a prompt's last tokens; 0 keeps all, and -1 as many as fit

	Samples int // choices for each prompt
	Sampling
	Stopping
	Format
	Labels []string // to rate, in place of generating

	Logprobs          int // alternatives for each token, or device.NoLogprobs
	PromptLogprobs    int // likewise
	Echo              bool
	KeepSpecialTokens bool
	ReturnTokenIDs    bool
	Stream            bool
	IncludeUsage      bool // in a stream
}

// Prompt is a text, unless it has Tokens.
type Prompt struct {
	Text   string
	Tokens []int32
}

// Refuse returns the failure of a request that is at fault.
func Refuse(code, param, format string, args ...any) *runner.Failure {
	return &runner.Failure{Code: code, Param: param, Message: fmt.Sprintf(format, args...), Invalid: true}
}

// Parse reads an object with a url and a body, such as a line of a batch file.
// A date beside them is the one that a chat's template sees.
func Parse(payload []byte) (*Request, *runner.Failure) {
	l, failure := readLine(payload)
	if failure != nil {
		return nil, failure
	}
	return l.generation()
}

func (l line) generation() (*Request, *runner.Failure) {
	url, b := l.url, l.body
	if url != ChatURL && url != CompletionsURL {
		return nil, Refuse(CodeURL, "url", "url %.200q is not supported by this model, which generates text; use %s or %s", url, ChatURL, CompletionsURL)
	}
	r := &Request{CustomID: l.customID, Chat: url == ChatURL}
	if r.Chat {
		r.readChat(b)
		if day, err := time.Parse(time.DateOnly, l.date); err == nil {
			r.TemplateKwargs = r.TemplateKwargs.At(day)
		}
	} else {
		r.readCompletion(b)
	}
	r.AddSpecialTokens = b.flagOr("add_special_tokens", !r.Chat) // a chat's template writes them
	r.Truncate = b.truncation()
	r.Samples = valueOr(b.integer("n", 1, maxSamples), 1)
	r.Sampling.read(b)
	r.Stopping.read(b)
	r.Format.read(b)
	r.readOutput(b)
	r.readLabels(b)
	b.refuseRest()
	r.refuseConflicts(b)
	if b.failure != nil {
		return nil, b.failure
	}
	if failure := r.CheckSize(0); failure != nil {
		return nil, failure
	}
	return r, nil
}

func (r *Request) readCompletion(b *fields) {
	r.Logprobs = valueOr(b.integer("logprobs", 0, device.MaxLogprobs), device.NoLogprobs)
	r.Echo, r.PlainText = b.flag("echo"), !b.flagOr("allow_special_tokens", true)
	if r.Prompts = b.prompts("prompt", maxChoices); r.Prompts == nil {
		b.refuse(CodeInvalid, "prompt", "is missing; a request with messages needs the url %s", ChatURL)
	}
}

func (r *Request) readChat(b *fields) {
	r.MaxTokens = b.integer("max_completion_tokens", 1, math.MaxInt32)
	if r.Logprobs = device.NoLogprobs; b.flag("logprobs") {
		r.Logprobs = 0
	}
	if n := value(b.integer("top_logprobs", 0, device.MaxLogprobs)); n > 0 {
		if r.Logprobs == device.NoLogprobs {
			b.refuse(CodeInvalid, "top_logprobs", "needs logprobs to be true")
		}
		r.Logprobs = n
	}
	r.Messages = readMessages(b)
	r.NoGenerationPrompt = !b.flagOr("add_generation_prompt", true)
	r.AllowSpecialTokens = b.flag("allow_special_tokens")
	b.flag("parallel_tool_calls") // with no tools, either value asks for nothing
	if kwargs := b.take("chat_template_kwargs"); kwargs.Exists() {
		var err error
		if r.TemplateKwargs, err = chat.ParseKwargs([]byte(kwargs.Raw)); err != nil {
			b.refuse(CodeInvalid, "chat_template_kwargs", "%v", err)
		}
	}
}

func (r *Request) readOutput(b *fields) {
	r.PromptLogprobs = valueOr(b.integer("prompt_logprobs", 0, device.MaxLogprobs), device.NoLogprobs)
	r.KeepSpecialTokens = !b.flagOr("skip_special_tokens", true)
	r.ReturnTokenIDs, r.Stream = b.flag("return_token_ids"), b.flag("stream")
	b.object("stream_options", func(options *fields) {
		r.IncludeUsage = options.flag("include_usage")
		options.flag("include_obfuscation") // padding, which changes no text
		if !r.Stream {
			b.refuse(CodeInvalid, "stream_options", "needs stream to be true")
		}
	})
}

func (r *Request) refuseConflicts(b *fields) {
	switch {
	case r.Choices() > maxChoices:
		b.refuse(CodeInvalid, "prompt", "holds %d prompts, which with n of %d is more than %d choices; divide them among several requests", len(r.Prompts), r.Samples, maxChoices)
	case r.Choices()*len(r.LogitBias) > maxChoiceBiases:
		b.refuse(CodeInvalid, "logit_bias", "has %d entries for each of %d choices, and the limit is %d in all; ask for fewer choices", len(r.LogitBias), r.Choices(), maxChoiceBiases)
	case r.MaxTokens != nil && *r.MaxTokens == 0 && !r.Echo && r.PromptLogprobs == device.NoLogprobs:
		b.refuse(CodeInvalid, "max_tokens", "must be at least 1, unless the request has echo or prompt_logprobs")
	case r.Stream && r.PromptLogprobs != device.NoLogprobs:
		b.refuse(CodeUnsupported, "prompt_logprobs", "cannot be streamed; use echo with logprobs, or turn stream off")
	case r.FormatParam != "" && r.MinTokens > 0:
		b.refuse(CodeInvalid, "min_tokens", "cannot go with %s, which decides where the output ends", r.FormatParam)
	case r.FormatParam != "" && r.IgnoreEOS:
		b.refuse(CodeInvalid, "ignore_eos", "cannot go with %s, which decides where the output ends", r.FormatParam)
	}
}

// PromptAlternatives is the number of alternatives needed for each prompt token, or device.NoLogprobs if the prompt is not scored.
func (r *Request) PromptAlternatives() int {
	if r.Echo {
		return max(r.Logprobs, r.PromptLogprobs)
	}
	return r.PromptLogprobs
}
