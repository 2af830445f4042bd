package batchfile

import (
	"errors"
	"io"
	"strings"
	"testing"

	"lockstep/runner"
)

// echo answers each request with its payload, and returns them all as "ID PAYLOAD".
func echo(t *testing.T, o Options) (seen []string) {
	t.Helper()
	f := open(t, o)
	for {
		subtasks, err := f.Fetch(t.Context(), 1)
		if errors.Is(err, io.EOF) {
			must(t, errors.Join(f.Finish(t.Context()), f.Close()))
			return seen
		}
		must(t, err)
		s := subtasks[0]
		seen = append(seen, s.ID+" "+string(s.Payload))
		must(t, f.Report([]runner.Result{{ID: s.ID, Output: s.Payload}}))
	}
}

func TestBareLines(t *testing.T) {
	o := newJob(t,
		`{"prompt": "hi", "max_tokens": 2}`,
		``,
		`{"prompt": "hi", "max_tokens": 2}`,
		`{"custom_id":"mine","messages":[{"role":"user","content":"é\n"}]}`,
		`{"input":["a"],"custom_id":7,"prompt":null}`,
		`{"custom_id":"e","url":"/v1/embeddings","body":{"input":"a"}}`,
		`{"prompt":"a","messages":[]}`,
		`{"custom_id":"3","prompt":"a"}`,
		`{"custom_id":[],"prompt":"a"}`,
		`{"custom_id":"x","url":"/v1/completions","body":{},"prompt":"a"}`,
	)
	equal(t, "subtasks", echo(t, o), []string{
		`1 {"url":"/v1/completions","body":{"prompt":"hi","max_tokens":2}}`,
		`3 {"url":"/v1/completions","body":{"prompt":"hi","max_tokens":2}}`,
		`mine {"url":"/v1/chat/completions","body":{"messages":[{"role":"user","content":"é\n"}]}}`,
		`7 {"url":"/v1/embeddings","body":{"input":["a"],"prompt":null}}`,
		`e {"custom_id":"e","url":"/v1/embeddings","body":{"input":"a"}}`,
	})
	out := read(t, o.Output)
	equal(t, "failures", digest(t, out)[5:], []string{"7 7 !invalid_request", "8 3 !duplicate_custom_id", "9 null !invalid_request", "10 x !invalid_request"})
	if lines := parseOutput(t, out); lines[0].ID == lines[1].ID {
		t.Errorf("two equal lines share the id %s", lines[0].ID)
	}
}

func TestBareLinesResumeByTheirNumbers(t *testing.T) {
	lines := []string{`{"prompt":"a"}`, `{"prompt":"a"}`, `{"prompt":"b"}`}
	o := newJob(t, lines...)
	run(t, o, jobA, 1)
	equal(t, "resumed", run(t, o, jobA, all), []string{"2", "3"})
	write(t, o.Input, jsonl(lines[1:]))
	wantRefusal(t, o, jobA, `"2" on line 2 was edited`, `"3" was removed`)
}

func TestAnyObject(t *testing.T) {
	long := `{"body":{"prompt":"` + strings.Repeat("p", 200) // enough of a prefix to group a model's requests
	o := newJob(t, `{}`, `{"custom_id":"a","prompt":1,"input":2,"method":"GET"}`, `{"custom_id":null}`, `{"custom_id":12.0}`,
		long+`a"}}`, long+`c"}}`, long+`ab"}}`, `[1]`, `{"custom_id":{}}`, `{"custom_id":"1"}`, `{"a":`)
	o.AnyObject = true
	equal(t, "subtasks", echo(t, o), []string{
		`1 {}`, `a {"custom_id":"a","prompt":1,"input":2,"method":"GET"}`, `3 {"custom_id":null}`, `12 {"custom_id":12.0}`,
		"5 " + long + `a"}}`, "6 " + long + `c"}}`, "7 " + long + `ab"}}`,
	})
	out := read(t, o.Output)
	equal(t, "failures", digest(t, out)[7:], []string{"8 null !invalid_request", "9 null !invalid_request", "10 1 !duplicate_custom_id", "11 null !invalid_json"})
	if !strings.Contains(out, `"body":{"custom_id":"a","prompt":1,"input":2,"method":"GET"}}`) {
		t.Errorf("the output lacks the runner's JSON:\n%s", out)
	}
	equal(t, "run again", echo(t, o), nil)

	write(t, o.Input, "{\n\"a\": [\n{}\n]\n}\n")
	wantRefusal(t, o, jobA, "spread over several lines", "one JSON object on each line")
}
