package embed

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"lockstep/model/modeldir"
	"lockstep/runner"
	"lockstep/text/chat"
	"lockstep/text/openai"
	"lockstep/text/tokenizer"
)

// Checker turns requests into tokens, and needs no weights. It is safe for concurrent use.
type Checker struct {
	model     *Model
	tokenizer *tokenizer.Tokenizer
	specials  *tokenizer.Markers
	template  *pairTemplate // nil if the tokenizer joins a pair
	noPairs   error         // why the model's template cannot lay one out
}

// Limits on all the pairs of a request, in which a query counts once for each of its documents.
const (
	maxPairBytes  = 64 << 20
	maxPairTokens = 8 << 20
)

// input is the tokens of a text or a pair.
type input struct {
	ids    []int32
	second int // where the second token type starts, or len(ids)
}

// NewChecker reads a model folder's configuration and tokenizer. Its errors match permanent.ErrUsage.
func NewChecker(dir string, o Options) (*Checker, error) {
	m, err := describe(dir, o, 1)
	if err != nil {
		return nil, err
	}
	c, err := newChecker(m)
	return c, modeldir.Refuse(err)
}

func newChecker(m *Model) (*Checker, error) {
	t, err := tokenizer.LoadForEmbedding(m.Folder.Tokenizer, m.recipe.Lowercase)
	if err != nil {
		return nil, err
	}
	c := &Checker{model: m, tokenizer: t, specials: t.Markers("")}
	var template *chat.Template
	if template, c.noPairs = m.loadTemplate(); template != nil {
		c.template, err = newPairTemplate(t, template)
	} else if m.options.ChatTemplate != "" || len(m.Folder.Config.Head.Tokens) > 0 { // and otherwise the model can still classify
		err = c.noPairs
	}
	return c, err
}

// Check returns a request's tokens, as its usage would count them. It generates none.
func (c *Checker) Check(payload []byte) (prompt, maxOutput int, f *runner.Failure) {
	_, inputs, f := c.prepare(runner.Subtask{Payload: payload})
	for _, in := range inputs {
		prompt += len(in.ids)
	}
	return prompt, 0, f
}

// Task is that of the Model.
func (c *Checker) Task() runner.Task { return c.model.Task() }

// Prompt spells the tokens of a request's first input.
func (c *Checker) Prompt(payload []byte) string {
	_, inputs, f := c.prepare(runner.Subtask{Payload: payload})
	if f != nil {
		return f.Message
	}
	return c.tokenizer.Spell(inputs[0].ids)
}

func (c *Checker) prepare(s runner.Subtask) (*openai.PoolingRequest, []input, *runner.Failure) {
	urls, does := c.model.endpoints()
	r, failure := openai.ParsePooling(s.Payload, urls, does)
	if failure != nil {
		return nil, nil, failure
	}
	prompt, failure := c.choosePrompt(r)
	if failure = cmp.Or(c.checkOptions(r), failure); failure != nil {
		return nil, nil, failure
	}
	bytes, tokens := 0, 0
	for _, pair := range r.Pairs {
		if bytes += len(prompt) + len(pair.Query) + len(pair.Document); bytes > maxPairBytes {
			return nil, nil, tooManyPairs(r, fmt.Sprint(maxPairBytes>>20, " MiB"))
		}
	}
	inputs := make([]input, len(r.Inputs)+len(r.Pairs))
	for i := range inputs {
		if s.Context().Err() != nil {
			return nil, nil, runner.Cancelled
		}
		if inputs[i], failure = c.tokens(s.Context(), r, prompt, i); failure != nil {
			if len(inputs) > 1 {
				failure.Message = fmt.Sprintf("%s[%d]: %s", r.Param, i, failure.Message)
			}
			return nil, nil, failure
		}
		if tokens += len(inputs[i].ids); tokens > maxPairTokens && r.Pairs != nil {
			return nil, nil, tooManyPairs(r, fmt.Sprint(maxPairTokens, " tokens"))
		}
	}
	return r, inputs, nil
}

func tooManyPairs(r *openai.PoolingRequest, limit string) *runner.Failure {
	return openai.Refuse(openai.CodeInvalid, r.Param, "the pairs have more than the limit of %s, with the query counted for each; divide them among several requests", limit)
}

// checkOptions refuses what this model cannot do.
func (c *Checker) checkOptions(r *openai.PoolingRequest) *runner.Failure {
	switch most := c.model.Dimensions(); {
	case r.Dimensions > most:
		return openai.Refuse(openai.CodeInvalid, "dimensions", `"dimensions" is %d, but the model's embeddings have %d`, r.Dimensions, most)
	case r.URL == openai.ClassifyURL:
		return r.CheckClasses(most)
	case r.Pairs == nil:
	case c.noPairs != nil:
		return openai.Refuse(openai.CodeURL, "url", "%v", c.noPairs)
	case r.Instruction != nil && (c.template == nil || !c.template.instructed):
		return openai.Refuse(openai.CodeUnsupported, "instruction", `"instruction" needs a template that has a place for one, and this model has none; remove it`)
	case c.template != nil && r.AllowSpecialTokens != nil && *r.AllowSpecialTokens:
		return openai.Refuse(openai.CodeUnsupported, "allow_special_tokens", `"allow_special_tokens" cannot be true, since only this model's template may write them`)
	}
	return nil
}

// choosePrompt returns what goes before each text or query, or else into a template as the instruction.
func (c *Checker) choosePrompt(r *openai.PoolingRequest) (string, *runner.Failure) {
	recipe := c.model.recipe
	switch {
	case r.URL == openai.ClassifyURL:
		return "", nil
	case r.Instruction != nil:
		return *r.Instruction, nil
	case r.PromptName == nil:
		return recipe.Prompt, nil
	}
	prompt, found := recipe.Prompts[*r.PromptName]
	switch {
	case !found:
		return "", openai.Refuse(openai.CodeInvalid, "prompt_name", `"prompt_name" is %.80q, and the model's prompts are %.1000s`,
			*r.PromptName, fmt.Sprintf("%q", slices.Sorted(maps.Keys(recipe.Prompts))))
	case prompt != "" && recipe.SkipPrompt:
		return "", openai.Refuse(openai.CodeUnsupported, "prompt_name", `"prompt_name" is not supported for this model, whose pooling has include_prompt false`)
	}
	return prompt, nil
}

// tokens encodes and checks the i-th input or pair.
func (c *Checker) tokens(ctx context.Context, r *openai.PoolingRequest, prompt string, i int) (input, *runner.Failure) {
	limit := c.model.MaxModelLen()
	keep := limit + 1 // enough to see that an input is too long
	if r.Truncate < 0 {
		keep = limit
	} else if r.Truncate > 0 {
		keep = min(keep, r.Truncate)
	}
	in, err := c.encode(ctx, r, prompt, i, keep)
	if len(in.ids) > limit {
		return in, openai.Refuse(openai.CodeTooLong, r.Param,
			`the input has more than the %d tokens that the model takes; shorten it, or set "truncate_prompt_tokens": -1 to have it cut`, limit)
	}
	config := &c.model.Folder.Config
	if err == nil {
		err = config.CheckTokens(in.ids)
	}
	// A decoder's classifier reads the last token that is not padding, and none before it sees what follows.
	for err == nil && len(in.ids) > 1 && slices.Contains(config.Head.Padding, in.ids[len(in.ids)-1]) {
		if in.ids = in.ids[:len(in.ids)-1]; config.Bidirectional {
			err = errors.New("the input ends with the model's padding token; remove it")
		}
	}
	if err != nil {
		return in, openai.Refuse(openai.CodeInvalid, r.Param, "%v", err)
	}
	return in, nil
}

// tokenizerFor heeds allow_special_tokens, which is about the request's texts and not about the model's own prompt.
func (c *Checker) tokenizerFor(r *openai.PoolingRequest, prompt string, i int) (*tokenizer.Tokenizer, error) {
	if r.AllowSpecialTokens == nil || *r.AllowSpecialTokens || r.Pairs != nil && c.template != nil {
		return c.tokenizer, nil
	} else if c.specials.Find(prompt) == "" {
		return c.tokenizer.Plain(), nil
	}
	var text string
	if r.Pairs != nil {
		text = r.Pairs[i].Query + "\n" + r.Pairs[i].Document
	} else {
		text = r.Inputs[i].Text
	}
	if found := c.specials.Find(text); found != "" {
		return nil, fmt.Errorf("the text spells the special token %q, which cannot stay text after a prompt that has special tokens; remove it", found)
	}
	return c.tokenizer.WithoutSpecialPieces(), nil
}

// encode returns at most keep tokens.
func (c *Checker) encode(ctx context.Context, r *openai.PoolingRequest, prompt string, i, keep int) (in input, err error) {
	t, err := c.tokenizerFor(r, prompt, i)
	if err != nil {
		return in, err
	}
	switch {
	case r.Pairs != nil && c.template == nil:
		in.ids, in.second, err = t.EncodePair(prompt+r.Pairs[i].Query, r.Pairs[i].Document, keep)
		return in, err
	case r.Pairs != nil:
		in.ids, err = c.template.encode(ctx, prompt, r.Pairs[i], keep)
	case r.Inputs[i].Tokens != nil:
		in.ids = r.Inputs[i].Tokens
	case r.AddSpecialTokens:
		in.ids, err = t.EncodeTruncated(prompt+r.Inputs[i].Text, keep)
	default:
		in.ids, err = t.Encode(prompt+r.Inputs[i].Text, false)
	}
	in.second = min(len(in.ids), keep)
	in.ids = in.ids[:in.second]
	return in, err
}
