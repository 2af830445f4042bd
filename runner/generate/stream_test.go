package generate_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"lockstep/test/fixture"
)

// join adds up chunks as a client does.
func join(t *testing.T, chunks [][]byte, choices int) (whole response) {
	whole.Choices = make([]choice, choices)
	for i, data := range chunks {
		var chunk response
		fixture.Must(t, json.Unmarshal(data, &chunk))
		if (chunk.Usage != nil) != (i == len(chunks)-1) || (chunk.Usage != nil) != (len(chunk.Choices) == 0) || i > 0 && chunk.ID != whole.ID {
			t.Fatalf("chunk %d of %d is %s", i, len(chunks), data)
		}
		whole.ID, whole.Object, whole.Usage = chunk.ID, strings.TrimSuffix(chunk.Object, ".chunk"), chunk.Usage
		for _, part := range chunk.Choices {
			c := &whole.Choices[part.Index]
			if c.FinishReason != "" {
				t.Fatalf("a chunk follows the end of its choice: %s", data)
			}
			c.Index, c.FinishReason, c.StopReason = part.Index, part.FinishReason, part.StopReason
			c.Text, c.Message.Content, c.Message.Role = c.Text+part.Text, c.Message.Content+part.Delta.Content, c.Message.Role+part.Delta.Role
			c.TokenIDs = append(c.TokenIDs, part.TokenIDs...)
			l, more := &c.Logprobs, part.Logprobs
			l.Tokens, l.Values, l.Top = append(l.Tokens, more.Tokens...), append(l.Values, more.Values...), append(l.Top, more.Top...)
			l.Offsets, l.Content = append(l.Offsets, more.Offsets...), append(l.Content, more.Content...)
		}
	}
	return whole
}

func TestChunksAddUpToTheResponse(t *testing.T) {
	stream := map[string]any{"stream": true, "stream_options": map[string]any{"include_usage": true}}
	requests := bodies{}
	for _, c := range fixture.Of(t, sampled).Cases {
		text := []rune(c.Text)
		stop := string(text[len(text)/2:][:5])
		for i, changes := range []map[string]any{
			nil, {"stop": stop}, {"stop": stop, "include_stop_str_in_output": true}, {"stop": []string{stop + "never", string(text[len(text)-3:]) + "never"}},
			{"n": 3, "temperature": 1.5, "stop": []string{"e ", "th"}, "echo": c.Messages == nil},
			{"n": 2, "max_tokens": 0, "echo": true, "prompt": []string{"a", "the people"}, "messages": nil, "logprobs": 1, "top_logprobs": nil},
		} {
			requests[fmt.Sprint(c.Name, i)] = with(c.Body(changes), stream)
		}
	}
	j := exact(fixture.Dir(sampled))
	j.stream, j.limits.MaxBatchedTokens = true, 50
	j.run(t, requests)
	for id := range requests {
		want := j.response(t, id)
		if diff := cmp.Diff(want, join(t, j.chunks[id], len(want.Choices)), cmpopts.EquateEmpty()); diff != "" {
			t.Fatalf("%s: %s", id, diff)
		}
		if strings.HasSuffix(id, "0") && len(j.chunks[id]) < want.Usage.Completion/2 {
			t.Errorf("%s: %d tokens came in %d chunks", id, want.Usage.Completion, len(j.chunks[id]))
		}
	}
}
