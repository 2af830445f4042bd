package openai

import (
	"slices"

	"github.com/tidwall/gjson"

	"lockstep/device"
	"lockstep/runner"
)

// Limits on the parts of a request. Each is checked before memory is taken for the parts.
const (
	maxSamples  = 128     // for each prompt
	maxChoices  = 1024    // in a response
	maxFields   = 256     // in an object of parameters
	maxLabels   = 1 << 12 // in metadata
	maxMessages = 1 << 16 // in a chat, with their text parts
	maxBiases   = 1 << 19 // in logit_bias
	// Every choice keeps its own copy of logit_bias.
	maxChoiceBiases = 1 << 22
)

// MaxResponseBytes bounds the estimated size of a response.
const MaxResponseBytes = 256 << 20

// What a response is reckoned to spend on a token: on its text and id, or on each logprob.
const (
	tokenBytes       = 16
	logprobBytes     = 64
	chatLogprobBytes = 96 // a chat's also lists the token's bytes
)

// Check makes the checks of Parse and ParsePooling, whichever the url calls for. They need no model.
func Check(payload []byte) *runner.Failure {
	l, failure := readLine(payload)
	switch {
	case failure != nil:
	case slices.Contains(PoolingURLs(), l.url):
		_, failure = l.pooling()
	default:
		_, failure = l.generation()
	}
	return failure
}

// exceeds reports whether a list or an object has more than limit members, and reads no further than that.
func exceeds(container gjson.Result, limit int) bool {
	if len(container.Raw) < 2*limit {
		return false
	}
	for range container.ForEach {
		if limit--; limit < 0 {
			return true
		}
	}
	return false
}

// TokenBytes estimates what each generated token adds to the response.
func (r *Request) TokenBytes() int {
	if r.Chat {
		return max(tokenBytes, chatLogprobBytes*logprobsPerToken(r.Logprobs))
	}
	return max(tokenBytes, logprobBytes*logprobsPerToken(r.Logprobs))
}

// PromptBytes estimates how much of the response repeats a prompt of that many tokens.
func (r *Request) PromptBytes(p Prompt, tokens int) int {
	size := tokens * logprobBytes * logprobsPerToken(r.PromptAlternatives())
	if r.Echo || r.ReturnTokenIDs {
		size = max(size, tokens*tokenBytes, len(p.Text))
	}
	if r.Chat {
		return size
	}
	return size * r.Samples // a completion has it in every choice
}

func logprobsPerToken(alternatives int) int {
	if alternatives == device.NoLogprobs {
		return 0
	}
	return 1 + alternatives
}

// CheckSize refuses a request whose response could pass MaxResponseBytes, given the sum of its PromptBytes.
// Without max_tokens that shows only while it runs.
func (r *Request) CheckSize(promptBytes int) *runner.Failure {
	if promptBytes > MaxResponseBytes {
		return TooLarge("prompt", "would repeat the prompt in")
	}
	if promptBytes+r.Choices()*value(r.MaxTokens)*r.TokenBytes() > MaxResponseBytes {
		return TooLarge("max_tokens", "could, at max_tokens, take")
	}
	return nil
}

// TooLarge is the failure of a request whose response does that with more than MaxResponseBytes.
func TooLarge(param, does string) *runner.Failure {
	return Refuse(CodeInvalid, param, "the response %s more than the limit of %d MiB; ask for fewer prompts, samples (n), tokens (max_tokens) or logprobs",
		does, MaxResponseBytes>>20)
}

// Choices is the number of choices in the response.
func (r *Request) Choices() int { return max(len(r.Prompts), 1) * r.Samples }
