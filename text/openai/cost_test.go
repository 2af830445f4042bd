package openai

import (
	"fmt"
	"runtime"
	"strings"
	"testing"
)

func TestCostlyRequestsAreRefusedBeforeTheyTakeMemory(t *testing.T) {
	const n = 1 << 20
	many := func(item string) string { return strings.Repeat(item+",", n) + item }
	keys := func(n int, value string) string {
		var text strings.Builder
		for i := range n {
			fmt.Fprintf(&text, `"%d":%s,`, i, value)
		}
		return strings.TrimSuffix(text.String(), ",")
	}
	for i, c := range []struct{ param, line string }{
		{"prompt", completion(`"prompt":[` + many(`"a"`) + `]`)},
		{"input", `{"url":"/v1/embeddings","body":{"input":[` + many(`[1]`) + `]}}`},
		{"stop", completion(`"prompt":"a","stop":[` + many(`"a"`) + `]`)},
		{"stop_token_ids", completion(`"prompt":"a","stop_token_ids":[` + many(`1`) + `]`)},
		{"guided_choice", completion(`"prompt":"a","guided_choice":[` + many(`"a"`) + `]`)},
		{"tools", completion(`"prompt":"a","tools":[` + many(`{}`) + `]`)},
		{"logit_bias", completion(`"prompt":"a","logit_bias":{` + keys(n, "1") + `}`)},
		{"logit_bias", completion(`"prompt":"a","n":128,"logit_bias":{` + keys(40_000, "1") + `}`)},
		{"metadata", completion(`"prompt":"a","metadata":{` + keys(n, `""`) + `}`)},
		{"256", completion(keys(n, "1"))},
		{strings.Repeat("k", longestName), completion(`"prompt":"a","` + strings.Repeat("k", n) + `":1`)},
		{"max_tokens", chatWith(hello + `,"n":128,"logprobs":true,"top_logprobs":20,"max_tokens":7000`)},
	} {
		payload := []byte(c.line)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		f := Check(payload)
		runtime.ReadMemStats(&after)
		if f == nil || !f.Invalid || f.Param != c.param || len(f.Message) > 500 {
			t.Errorf("case %d: got %.300v, want a short refusal of %s", i, f, c.param)
		}
		if took := int(after.TotalAlloc - before.TotalAlloc); took > 2*len(payload)+8<<20 {
			t.Errorf("case %d: refusing %d bytes took %d", i, len(payload), took)
		}
	}
}

func TestMessagesAndTheirPartsShareALimit(t *testing.T) {
	const message = `{"role":"user","content":[{"type":"text","text":""}]}`
	for n, refused := range map[int]bool{maxMessages / 2: false, maxMessages/2 + 1: true} {
		f := Check([]byte(chatWith(`"messages":[` + strings.Repeat(message+",", n-1) + message + `]`)))
		if (f != nil) != refused || refused && f.Param != "messages" {
			t.Errorf("%d messages of one part each: got %v", n, f)
		}
	}
}

func TestLargeHonestRequestsPass(t *testing.T) {
	for _, line := range []string{
		chatWith(hello + `,"n":128,"max_tokens":131072`),
		chatWith(hello + `,"logprobs":true,"top_logprobs":20,"max_tokens":131072`),
		chatWith(hello + `,"n":128,"logprobs":true,"top_logprobs":20`),
		`{"url":"/embeddings","body":{"input":[` + strings.Repeat(`"a",`, maxInputs-1) + `"a"]}}`,
	} {
		if f := Check([]byte(line)); f != nil {
			t.Errorf("%.200s: %v", line, f)
		}
	}
}
