package generate

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"unicode"

	"lockstep/runner"
	"lockstep/text/chat"
	"lockstep/text/openai"
)

// scoreLabels turns work on one prompt into the scoring of a request's labels after it.
func (f *front) scoreLabels(ctx context.Context, w *work, r *openai.Request) *runner.Failure {
	prompt := &w.Prompts[0]
	for _, label := range r.Labels {
		var ending []int32
		var err error
		if r.Chat {
			ending, err = f.turnOf(ctx, r, label)
		} else {
			ending, err = f.continuationOf(prompt.Tokens, label)
		}
		switch {
		case ctx.Err() != nil:
			return runner.Cancelled
		case err != nil:
		case len(ending) == 0 || slices.ContainsFunc(ending, f.outside):
			err = errors.New("the model's tokenizer cannot spell it")
		case slices.ContainsFunc(w.Endings, func(other []int32) bool { return slices.Equal(other, ending) }):
			err = errors.New("the model reads it as it does another label")
		case len(prompt.Tokens)+len(ending) > f.MaxModelLen():
			return f.tooLong("labels", fmt.Sprintf("the prompt has %d tokens and the label %.40q has %d", len(prompt.Tokens), label, len(ending)))
		}
		if err != nil {
			return openai.Refuse(openai.CodeInvalid, "labels", "the label %.40q cannot be scored: %v", label, err)
		}
		w.Endings = append(w.Endings, ending)
	}
	prompt.MaxTokens, w.Alternatives = 0, 0
	return nil
}

// turnOf is the tokens that the chat template gives an answer, from the end of the prompt to the token that ends the turn.
func (f *front) turnOf(ctx context.Context, r *openai.Request, answer string) ([]int32, error) {
	if marker := f.markers.user.Find(answer); marker != "" {
		return nil, fmt.Errorf("it spells the special token %q", marker)
	}
	question := chat.Message{Role: "user", Content: "?"}
	asked, askErr := f.template.Render(ctx, []chat.Message{question}, true, r.TemplateKwargs)
	answered, err := f.template.Render(ctx, []chat.Message{question, {Role: "assistant", Content: answer}}, false, r.TemplateKwargs)
	if err := errors.Join(askErr, err); err != nil {
		return nil, err
	}
	turn, follows := strings.CutPrefix(answered, asked)
	if !follows {
		return nil, errors.New(`the chat template's prompt does not lead straight to an answer; if it opens a thought, set "chat_template_kwargs": {"enable_thinking": false}`)
	}
	ids, err := tokensAfter(func(text string) ([]int32, error) { return f.tokenizer.EncodeChat(text, "", false) }, asked, turn)
	if end := slices.IndexFunc(ids, func(id int32) bool { return slices.Contains(f.eos, id) }); end >= 0 {
		ids = ids[:end+1]
	}
	return ids, err
}

// continuationOf is the tokens of some words after a prompt, with a space between the two if the prompt ends in none.
func (f *front) continuationOf(prompt []int32, words string) ([]int32, error) {
	const contextTokens = 8
	before := f.tokenizer.Spell(prompt[max(len(prompt)-contextTokens, 0):])
	if strings.TrimRightFunc(before, unicode.IsSpace) == before && !strings.HasPrefix(words, " ") {
		words = " " + words
	}
	return tokensAfter(func(text string) ([]int32, error) { return f.tokenizer.Plain().Encode(text, false) }, before, words)
}

// tokensAfter encodes text as it is encoded after before, unless a token would join the two.
func tokensAfter(encode func(string) ([]int32, error), before, text string) ([]int32, error) {
	start, startErr := encode(before)
	whole, err := encode(before + text)
	if err := errors.Join(startErr, err); err != nil {
		return nil, err
	}
	if len(whole) > len(start) && slices.Equal(whole[:len(start)], start) {
		return whole[len(start):], nil
	}
	return encode(text)
}

// rating is the runner.Collector of a request with labels.
type rating struct {
	*answer
	endings  [][]int32
	logprobs []float64 // of each ending, so far
	counts   []int     // of each ending's tokens that are in that
	at       []int     // for each choice, the ending that it has come to
}

func newRating(a *answer, endings [][]int32) *rating {
	n := len(endings)
	r := &rating{answer: a, endings: endings, logprobs: make([]float64, n), counts: make([]int, n), at: make([]int, n)}
	for choice := range r.at {
		r.at[choice] = choice
	}
	r.left = n
	return r
}

func (r *rating) Add(data []byte) (ended bool) {
	e := decodeEvent(data)
	if r.failure = r.failureOf(e.end); r.failure != nil {
		return true
	}
	if e.choice == 0 {
		r.Inputs[0].Cached = e.cached
	}
	i := r.at[e.choice]
	r.logprobs[i] += float64(e.scored[0].Logprob)
	if r.counts[i]++; r.counts[i] == len(r.endings[i]) {
		r.at[e.choice]++
		r.left--
	}
	return r.left == 0
}

func (r *rating) Result() ([]byte, *runner.Failure) {
	if r.failure == nil {
		logprobs := exclusive(r.endings, r.logprobs)
		most, sum := slices.Max(logprobs), 0.0
		for _, logprob := range logprobs {
			sum += math.Exp(logprob - most)
		}
		choice := &r.Choices[0]
		choice.Text, choice.FinishReason = []byte(r.request.Labels[slices.Index(logprobs, most)]), openai.FinishStop
		for _, logprob := range logprobs {
			choice.Labels = append(choice.Labels, openai.Label{Logprob: logprob, Probability: math.Exp(logprob-most) / sum})
		}
	}
	return r.answer.Result()
}

// exclusive takes from each ending's probability that of the longer ones that start with it, as "very" and "very good" do
// where no token ends an answer.
func exclusive(endings [][]int32, logprobs []float64) []float64 {
	order := make([]int, len(endings))
	for i := range order {
		order[i] = i
	}
	slices.SortFunc(order, func(a, b int) int { return slices.Compare(endings[a], endings[b]) })
	own := slices.Clone(logprobs)
	for at, i := range slices.Backward(order) {
		share := 1.0
		for _, longer := range order[at+1:] {
			if len(endings[longer]) < len(endings[i]) || !slices.Equal(endings[longer][:len(endings[i])], endings[i]) {
				break
			}
			share -= math.Exp(own[longer] - logprobs[i])
		}
		own[i] += math.Log(max(share, 0x1p-24)) // below which float32's logprobs say nothing
	}
	return own
}
