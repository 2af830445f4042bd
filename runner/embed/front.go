package embed

import (
	"fmt"

	"lockstep/model/modeldir"
	"lockstep/runner"
	"lockstep/text/openai"
	"lockstep/text/tokenizer"
)

// Checker turns requests into tokens, and needs no weights. It is safe for concurrent use.
type Checker struct {
	model     *Model
	tokenizer *tokenizer.Tokenizer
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
	return &Checker{m, t}, nil
}

// Check returns a request's tokens, as its usage would count them. It generates none.
func (c *Checker) Check(payload []byte) (prompt, maxOutput int, f *runner.Failure) {
	_, inputs, f := c.prepare(runner.Subtask{Payload: payload})
	for _, ids := range inputs {
		prompt += len(ids)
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
	return c.tokenizer.Spell(inputs[0])
}

func (c *Checker) prepare(s runner.Subtask) (*openai.EmbeddingRequest, [][]int32, *runner.Failure) {
	r, failure := openai.ParseEmbedding(s.Payload)
	if failure != nil {
		return nil, nil, failure
	}
	if most := c.model.Dimensions(); r.Dimensions > most {
		return nil, nil, openai.Refuse(openai.CodeInvalid, "dimensions", `"dimensions" is %d, but the model's embeddings have %d`, r.Dimensions, most)
	}
	inputs := make([][]int32, len(r.Inputs))
	for i, input := range r.Inputs {
		if s.Context().Err() != nil {
			return nil, nil, runner.Cancelled
		}
		if inputs[i], failure = c.tokens(r, input); failure != nil {
			if len(inputs) > 1 {
				failure.Message = fmt.Sprintf("input[%d]: %s", i, failure.Message)
			}
			return nil, nil, failure
		}
	}
	return r, inputs, nil
}

func (c *Checker) tokens(r *openai.EmbeddingRequest, input openai.Prompt) ([]int32, *runner.Failure) {
	limit := c.model.MaxModelLen()
	keep := limit + 1 // enough to see that an input is too long
	if r.Truncate < 0 {
		keep = limit
	} else if r.Truncate > 0 {
		keep = min(keep, r.Truncate)
	}

	var err error
	ids, t := input.Tokens, c.tokenizer
	if !r.AllowSpecialTokens {
		t = t.Plain()
	}
	if text := c.model.recipe.Prompt + input.Text; ids == nil && r.AddSpecialTokens {
		ids, err = t.EncodeTruncated(text, keep)
	} else if ids == nil {
		ids, err = t.Encode(text, false)
	}
	if ids = ids[:min(len(ids), keep)]; len(ids) > limit {
		return nil, openai.Refuse(openai.CodeTooLong, "input",
			`the input has more than the %d tokens that the model takes; shorten it, or set "truncate_prompt_tokens": -1 to have it cut`, limit)
	}
	if err == nil {
		err = c.model.Folder.Config.CheckTokens(ids)
	}
	if err != nil {
		return nil, openai.Refuse(openai.CodeInvalid, "input", "%v", err)
	}
	return ids, nil
}
