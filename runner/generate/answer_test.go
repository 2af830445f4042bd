package generate

import (
	"strings"
	"testing"

	"lockstep/device"
	"lockstep/runner"
	"lockstep/runner/schedule"
	"lockstep/test/fixture"
)

func TestAResponseWithoutMaxTokensFailsOnceItOutgrowsTheLimit(t *testing.T) {
	r := &Runner{front: frontWith(t, "llama3", "{{ messages[0].content }}")}
	body := map[string]any{"messages": []any{map[string]string{"role": "user", "content": "the"}}, "logprobs": true, "top_logprobs": 20}
	_, collector, failure := r.Open(runner.Subtask{Payload: fixture.Line("", body)})
	if failure != nil {
		t.Fatal(failure)
	}
	event, tokens := appendEvent(nil, schedule.Event{Pick: new(device.Pick)}), 1
	for ; tokens < 200_000 && !collector.Add(event); tokens++ {
	}
	if _, failure := collector.Result(); tokens < 1<<17 || failure == nil || !strings.Contains(failure.Message, "256 MiB") {
		t.Errorf("it ended after %d tokens with %v", tokens, failure)
	}
}
