package openai

import (
	"encoding/base64"
	"math"
	"slices"
	"strings"

	"lockstep/device"
	"lockstep/runner"
)

// The endpoints of the models that pool their hidden states.
const (
	EmbeddingsURL = "/v1/embeddings"
	ClassifyURL   = "/classify"
	ScoreURL      = "/v1/score"
	RerankURL     = "/v1/rerank"
)

const maxInputs = 2048 // in a request, as at OpenAI

// PoolingRequest asks for a vector or a class for each input, or a score for each pair.
type PoolingRequest struct {
	URL    string
	Inputs []Prompt
	Pairs  []Pair
	Param  string // that holds the inputs or the documents

	AddSpecialTokens   bool
	AllowSpecialTokens *bool // the text of a special token is that token; nil if it is unset
	Truncate           int   // the most tokens to keep of an input; 0 keeps all, and -1 as many as fit

	PromptName *string
	Dimensions int // 0 if it is unset
	Base64     bool

	Logits      bool // no activation follows the head
	Instruction *string
	TopN        int // 0 keeps all
}

// ParsePooling is Parse for a model that answers only these of the PoolingURLs. does says what it does with text.
func ParsePooling(payload []byte, urls []string, does string) (*PoolingRequest, *runner.Failure) {
	l, failure := readLine(payload)
	if failure != nil {
		return nil, failure
	}
	if !slices.Contains(urls, l.url) {
		return nil, Refuse(CodeURL, "url", "url %.200q is not supported by this model, which %s; use %s", l.url, does, strings.Join(urls, " or "))
	}
	return l.pooling()
}

func (l line) pooling() (*PoolingRequest, *runner.Failure) {
	b := l.body
	r := &PoolingRequest{URL: l.url, AllowSpecialTokens: read[bool](b, "allow_special_tokens", "true or false"), Truncate: b.truncation()}
	switch l.url {
	case EmbeddingsURL:
		r.readEmbedding(b)
	case ClassifyURL:
		r.readClassify(b)
	case ScoreURL:
		r.readScore(b)
	default:
		r.readRerank(b)
	}
	if b.refuseRest(); b.failure != nil {
		return nil, b.failure
	}
	return r, nil
}

func (r *PoolingRequest) readInputs(b *fields) {
	r.Param, r.AddSpecialTokens = "input", b.flagOr("add_special_tokens", true)
	if r.Inputs = b.prompts(r.Param, maxInputs); r.Inputs == nil {
		b.refuse(CodeInvalid, r.Param, "is missing")
	}
}

func (r *PoolingRequest) readEmbedding(b *fields) {
	r.readInputs(b)
	r.Dimensions, r.PromptName = value(b.integer("dimensions", 1, math.MaxInt32)), read[string](b, "prompt_name", "a string")
	if r.PromptName != nil && slices.ContainsFunc(r.Inputs, func(p Prompt) bool { return p.Tokens != nil }) {
		b.refuse(CodeInvalid, "prompt_name", "is for texts, since token ids are taken as they are")
	}
	format := valueOr(read[string](b, "encoding_format", "a string"), "float")
	if r.Base64 = format == "base64"; !r.Base64 && format != "float" {
		b.refuse(CodeUnsupported, "encoding_format", `must be "float" or "base64", not %.40q`, format)
	}
}

// Embeddings writes a response as its vectors arrive.
type Embeddings struct {
	out    encoder
	base64 bool
	total  int
	count  int
}

// Respond starts the response to r, which asks for embeddings.
func (r *PoolingRequest) Respond() Embeddings {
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
	return e.out.raw("]").endPooled(model, tokens)
}

// endPooled writes what follows the list in a response to a PoolingRequest, and returns the body.
func (e *encoder) endPooled(model string, tokens int) []byte {
	e.raw(`,"model":`).text([]byte(model))
	return e.raw(`,"usage":{"prompt_tokens":`).integer(tokens).raw(`,"total_tokens":`).integer(tokens).raw("}}").buf
}
