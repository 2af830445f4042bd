package generate

import (
	"context"
	"slices"

	"lockstep/runner"
	"lockstep/runner/schedule"
	"lockstep/text/grammar"
	"lockstep/text/openai"
)

// constrain checks a request's format, and puts it in the work. On the lead, that compiles a schema ahead of the tick.
func (f *front) constrain(ctx context.Context, w *work, r *openai.Request) *runner.Failure {
	param := r.FormatParam
	if w.schema = r.Schema; param != "" && r.Options == nil {
		if _, err := f.matcher(ctx, r.Schema); ctx.Err() != nil {
			return runner.Cancelled
		} else if err != nil {
			return openai.Refuse(openai.CodeUnsupported, param, "%s: %v", param, err)
		}
	}
	for _, option := range r.Options {
		if ctx.Err() != nil {
			return runner.Cancelled
		}
		ids, err := f.tokenizer.Encode(option, false)
		decoder := f.tokenizer.NewDecoder(true, false)
		var text []byte
		for _, id := range ids {
			text = decoder.Append(text, id)
		}
		if err != nil || string(decoder.Flush(text)) != option || slices.ContainsFunc(ids, f.outside) {
			return openai.Refuse(openai.CodeInvalid, param, "%s: the model's tokenizer cannot spell %.40q", param, option)
		}
		w.options = append(w.options, ids)
	}
	slices.SortFunc(w.options, slices.Compare)
	return nil
}

func (f *front) matcher(ctx context.Context, schema string) (grammar.Matcher, error) {
	vocabulary, err := f.grammar()
	if err != nil {
		return grammar.Matcher{}, err
	}
	return vocabulary.NewMatcher(ctx, schema)
}

// guides returns what starts the guides of some work, or nil if it is free.
func (r *Runner) guides(w *work) (start func() schedule.Guide, err error) {
	if len(w.options) > 0 {
		return func() schedule.Guide { return &optionGuide{left: w.options, ends: w.Stops} }, nil
	}
	if w.schema == "" {
		return nil, nil
	}
	if r.front == nil {
		if r.front, err = newFront(r.model); err != nil {
			return nil, err
		}
	}
	matcher, err := r.front.matcher(context.Background(), w.schema)
	allowance := new(grammar.Allowance)
	return func() schedule.Guide { return &schemaGuide{grammar.Output{Matcher: matcher, Allowance: allowance}} }, err
}

// tooCostly is the failure of a request whose schemaGuide gave up.
func tooCostly(r *openai.Request) *runner.Failure {
	return openai.Refuse(openai.CodeUnsupported, r.FormatParam,
		"%s: following the schema takes too much work; use fewer alternatives that begin alike, fewer patterns or a smaller n", r.FormatParam)
}

// schemaGuide holds a sequence to a JSON schema.
type schemaGuide struct{ grammar.Output }

func (g *schemaGuide) Advance(token int32) bool { return g.Output.Advance(token) && g.Done() }

// optionGuide holds a sequence to one of some lists of tokens.
type optionGuide struct {
	left  [][]int32 // those that start with the picks so far, sorted
	picks int
	ends  []int32 // for an option that is also the start of another
}

func (g *optionGuide) Mask() (mask []uint64) {
	for _, option := range g.left {
		next := g.ends
		if len(option) > g.picks {
			next = option[g.picks:][:1]
		}
		for _, token := range next {
			mask = append(mask, make([]uint64, max(int(token)/64+1-len(mask), 0))...)
			mask[token/64] |= 1 << (token % 64)
		}
	}
	return mask
}

func (g *optionGuide) Advance(token int32) bool {
	goesOn := func(option []int32) bool { return len(option) > g.picks && option[g.picks] == token }
	g.left = g.left[slices.IndexFunc(g.left, goesOn):]
	for i, option := range g.left {
		if !goesOn(option) {
			g.left = g.left[:i]
			break
		}
	}
	g.picks++
	return len(g.left[len(g.left)-1]) == g.picks
}
