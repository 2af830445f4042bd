package generate

import (
	"fmt"
	"time"

	"github.com/zeebo/xxh3"

	"lockstep/device"
	"lockstep/runner"
	"lockstep/runner/schedule"
	"lockstep/text/openai"
)

// codeNoRoom is the code of a valid request that the KV cache cannot hold.
const codeNoRoom = "kv_cache_too_small"

// answer is the runner.Collector that turns one request's tokens into its response.
type answer struct {
	openai.Answer
	runner  *Runner
	request *openai.Request
	writers []writer // of each choice
	scored  []int    // for each input, how many of its Scores are final
	left    int      // choices that have not ended
	room    int      // bytes that the response may still grow by
	failure *runner.Failure

	streamed bool
	chunks   [][]byte // yet to be taken
}

func newAnswer(r *Runner, s runner.Subtask, request *openai.Request, w *work) *answer {
	f, choices := r.front, len(w.Prompts)*w.Samples
	a := &answer{
		Answer: openai.Answer{
			ID: fmt.Sprintf("%x", xxh3.HashString128(s.ID).Bytes()), Model: f.options.Name, Created: time.Now().Unix(),
			Inputs: make([]openai.Input, len(w.Prompts)), Choices: make([]openai.Choice, choices),
		},
		runner: r, request: request, writers: make([]writer, choices), scored: make([]int, len(w.Prompts)), left: choices,
		room: openai.MaxResponseBytes, streamed: s.Stream,
	}
	for i, p := range w.Prompts {
		in := &a.Inputs[i]
		in.IDs = p.Tokens
		if w.Score {
			in.Scores = make([]openai.Token, len(p.Tokens))
			in.Scores[0], a.scored[i] = openai.Token{Scored: device.Scored{Token: p.Tokens[0]}, Unscored: true}, 1
		}
		if request.Echo {
			f.echo(in, request.Prompts[i], request)
		}
	}
	for i := range a.writers {
		// An option is the whole text, so it gets no space to part it from the prompt.
		decoder := f.tokenizer.NewDecoder(!request.KeepSpecialTokens, !request.Chat && request.Options == nil)
		a.writers[i] = writer{Choice: &a.Choices[i], stopping: &request.Stopping, decoder: decoder}
	}
	return a
}

func (a *answer) Add(data []byte) bool {
	e := decodeEvent(data)
	w, input := &a.writers[e.choice], e.choice/a.request.Samples
	if w.FinishReason != "" { // a stop string ended it, and the ranks have yet to hear
		return false
	}
	if a.failure = a.failureOf(e.end); a.failure != nil {
		return true
	}
	in := &a.Inputs[input]
	if e.choice%a.request.Samples == 0 {
		in.Cached = e.cached
	}
	if e.ofPrompt {
		t := &in.Scores[a.scored[input]]
		t.Scored, t.Top, e.scored = e.scored[0], e.scored[1:], nil
		a.scored[input]++
	}
	if len(e.scored) > 0 {
		if a.room -= a.request.TokenBytes(); a.room < 0 {
			a.failure = openai.TooLarge("max_tokens", "has grown to")
			return true
		}
	}
	if w.add(e.scored, e.end); w.FinishReason != "" {
		if a.left--; a.left > 0 && e.end == schedule.NotEnded {
			a.runner.drops.add(e.key, e.choice)
		}
	}
	if a.streamed {
		a.stream(e.choice, e.ofPrompt)
	}
	return a.left == 0 || a.failure != nil
}

func (a *answer) failureOf(end schedule.End) *runner.Failure {
	switch end {
	case schedule.NoRoom:
		// Cutting the answer short would make it depend on the host's memory.
		return &runner.Failure{Code: codeNoRoom, Message: fmt.Sprintf(
			"the request needs more than the %d tokens that the KV cache holds; allow more memory and run the job again", a.runner.KVTokens())}
	case schedule.NotFinite:
		return &runner.Failure{Code: openai.CodeNotFinite, Message: "the model's logits are not finite; try --dtype float32, and check the weights"}
	case schedule.TooCostly:
		return tooCostly(a.request)
	case schedule.NoneAllowed:
		if a.request.MinTokens == 0 {
			return openai.Refuse(openai.CodeInvalid, "", "the request allows only tokens that the model's suppress_tokens bans; see its generation_config.json")
		}
		return openai.Refuse(openai.CodeInvalid, "stop_token_ids", "min_tokens bans the stop_token_ids, which leaves no token to pick")
	default:
		return nil
	}
}

func (a *answer) Result() ([]byte, *runner.Failure) {
	if a.failure != nil {
		return nil, a.failure
	}
	body := a.encoded(a.request.Respond(&a.Answer, a.runner.front.tokenizer))
	return body, a.failure
}

// encoded returns a response or a chunk, or fails the request.
func (a *answer) encoded(data []byte, err error) []byte {
	if err != nil {
		a.failure = &runner.Failure{Code: openai.CodeNotFinite, Message: err.Error()}
		return nil
	}
	return data
}
