package openai

import (
	"encoding/base64"
	"math"

	"lockstep/device"
	"lockstep/runner"
)

// The endpoints of the models that pool their hidden states.
const (
	EmbeddingsURL = "/v1/embeddings"
	ClassifyURL   = "/classify"
	ScoreURL      = "/v1/score"
)

const maxInputs = 2048 // in a request, as at OpenAI

// EmbeddingRequest asks for a vector for each input.
type EmbeddingRequest struct {
	Inputs             []Prompt
	AddSpecialTokens   bool
	AllowSpecialTokens bool // the text of a special token is that token
	Truncate           int  // the most tokens to keep of an input; 0 keeps all, and -1 as many as fit
	Dimensions         int  // 0 if it is unset
	Base64             bool
}

// ParseEmbedding is Parse for a model that embeds.
func ParseEmbedding(payload []byte) (*EmbeddingRequest, *runner.Failure) {
	l, failure := readLine(payload)
	if failure != nil {
		return nil, failure
	}
	return l.embedding()
}

func (l line) embedding() (*EmbeddingRequest, *runner.Failure) {
	url, b := l.url, l.body
	if url != EmbeddingsURL {
		return nil, Refuse(CodeURL, "url", "url %.200q is not supported by this model, which embeds text; use %s", url, EmbeddingsURL)
	}
	r := &EmbeddingRequest{
		Inputs: b.prompts("input", maxInputs), AddSpecialTokens: b.flagOr("add_special_tokens", true),
		AllowSpecialTokens: b.flagOr("allow_special_tokens", true), Truncate: b.truncation(), Dimensions: value(b.integer("dimensions", 1, math.MaxInt32)),
	}
	if r.Inputs == nil {
		b.refuse(CodeInvalid, "input", "is missing")
	}
	format := valueOr(read[string](b, "encoding_format", "a string"), "float")
	if r.Base64 = format == "base64"; !r.Base64 && format != "float" {
		b.refuse(CodeUnsupported, "encoding_format", `must be "float" or "base64", not %.40q`, format)
	}
	if b.refuseRest(); b.failure != nil {
		return nil, b.failure
	}
	return r, nil
}

// Embeddings writes a response as its vectors arrive.
type Embeddings struct {
	out    encoder
	base64 bool
	total  int
	count  int
}

// Respond starts the response to r.
func (r *EmbeddingRequest) Respond() Embeddings {
	return Embeddings{base64: r.Base64, total: len(r.Inputs)}
}

// Count is the number of vectors so far.
func (e *Embeddings) Count() int { return e.count }

// Add appends the vector of the next input. It must be finite.
func (e *Embeddings) Add(vector []float32) {
	if e.count == 0 {
		width := len("-0.012345678,")
		if e.base64 {
			width = 6
		}
		e.out.buf = make([]byte, 0, e.total*(len(vector)*width+64)+256)
		e.out.raw(`{"object":"list","data":[`)
	} else {
		e.out.raw(",")
	}
	e.out.raw(`{"object":"embedding","index":`).integer(e.count).raw(`,"embedding":`)
	if e.base64 {
		e.out.buf = base64.StdEncoding.AppendEncode(e.out.raw(`"`).buf, device.Raw(vector))
		e.out.raw(`"`)
	} else {
		list(&e.out, vector, func(v *float32) { e.out.float(*v) })
	}
	e.out.raw("}")
	e.count++
}

// Finish returns the body, on one line, once it has every vector.
func (e *Embeddings) Finish(model string, tokens int) []byte {
	e.out.raw(`],"model":`).text([]byte(model))
	return e.out.raw(`,"usage":{"prompt_tokens":`).integer(tokens).raw(`,"total_tokens":`).integer(tokens).raw("}}").buf
}
