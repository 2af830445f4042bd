package lightx2v

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"lockstep/rank"
	"lockstep/runner"
	"lockstep/text/openai"
)

// completions is the queue as a language model sees it. A subtask's params are a request, and each output gets its text.
type completions struct {
	rank.Relay
	queue  *queue
	data   *store
	moving context.Context
}

func (c *completions) Fetch(ctx context.Context, limit int) (requests []runner.Subtask, err error) {
	for len(requests) == 0 && err == nil {
		var subtasks []runner.Subtask
		var refused []runner.Result
		subtasks, err = c.queue.Fetch(ctx, limit)
		for _, s := range subtasks {
			if payload, failure := request(s); failure != nil {
				refused = append(refused, runner.Result{ID: s.ID, Failure: failure})
			} else {
				requests = append(requests, runner.Subtask{ID: s.ID, Payload: payload})
			}
		}
		if err == nil {
			err = c.queue.Report(refused)
		}
	}
	return requests, err
}

func request(s runner.Subtask) ([]byte, *runner.Failure) {
	var body map[string]json.RawMessage
	switch {
	case json.Unmarshal(s.Payload, &body) != nil:
		return nil, openai.Refuse(openai.CodeInvalid, "", "params must be an object")
	case len(s.Inputs) > 0 || len(s.Outputs) == 0:
		return nil, openai.Refuse(openai.CodeInvalid, "", "a language model's stage must have no inputs, and an output for its text")
	}
	if string(body["negative_prompt"]) == `""` { // which LightX2V's clients send for none
		delete(body, "negative_prompt")
	}
	payload, _ := json.Marshal(map[string]any{"url": openai.CompletionsURL, "body": body}) // it was just read
	return payload, nil
}

func (c *completions) Report(results []runner.Result) error {
	for i, r := range results {
		if l := c.queue.find(r.ID); l != nil && r.Failure == nil {
			results[i].Failure = c.save(l, r.Output)
		}
	}
	return c.queue.Report(results)
}

func (c *completions) save(l *lease, response []byte) *runner.Failure {
	var body struct{ Choices []struct{ Text string } }
	if json.Unmarshal(response, &body) != nil || len(body.Choices) != 1 {
		return openai.Refuse(openai.CodeUnsupported, "n", "an output holds one text; give one prompt, and no n")
	}
	text := strings.NewReader(body.Choices[0].Text)
	for name, key := range l.Outputs {
		if err := c.data.put(c.moving, key, text, text.Size(), c.queue.fence(l.id)); err != nil {
			return &runner.Failure{Code: runner.CodeOutputFailed, Message: fmt.Sprintf("output %q could not be stored: %v", name, err)}
		}
	}
	return nil
}
