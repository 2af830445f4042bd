package generate

import (
	"lockstep/model/modeldir"
	"lockstep/runner"
)

// Checker checks requests as a Runner would, with no weights. It is safe for concurrent use.
type Checker struct{ front *front }

// NewChecker reads a model folder's configuration, tokenizer and chat template. Its errors match permanent.ErrUsage.
func NewChecker(dir string, o Options) (*Checker, error) {
	m, err := describe(dir, o, 1)
	if err != nil {
		return nil, modeldir.Refuse(err)
	}
	f, err := newFront(m)
	if err != nil {
		return nil, modeldir.Refuse(err)
	}
	return &Checker{f}, nil
}

// Check returns a request's prompt tokens, as its usage would count them, and the most tokens that it may generate.
func (c *Checker) Check(payload []byte) (prompt, maxOutput int, f *runner.Failure) {
	_, w, f := c.front.prepare(runner.Subtask{Payload: payload})
	if f != nil {
		return 0, 0, f
	}
	for _, p := range w.Prompts {
		prompt, maxOutput = prompt+len(p.Tokens), maxOutput+w.Samples*p.MaxTokens
	}
	return prompt, maxOutput, nil
}

// Task is that of the Model.
func (c *Checker) Task() runner.Task { return c.front.Task() }

// Prompt spells the tokens of a request's first prompt.
func (c *Checker) Prompt(payload []byte) string {
	_, w, f := c.front.prepare(runner.Subtask{Payload: payload})
	if f != nil {
		return f.Message
	}
	return c.front.tokenizer.Spell(w.Prompts[0].Tokens)
}
