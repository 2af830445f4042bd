package antgrid

import (
	"encoding/json"
	"testing"

	"lockstep/runner"
	"lockstep/test/fixture"
)

func TestAChatBecomesMessages(t *testing.T) {
	for payload, want := range map[string]string{
		`{"input": "c", "history": [["a", "b"]], "max_length": 9, "top_p": 0.5}`: `{"max_tokens":9,"messages":[{"content":"a","role":"user"},` +
			`{"content":"b","role":"assistant"},{"content":"c","role":"user"}],"stream":true,"top_p":0.5}`,
		`{"input": [{"role": "user", "content": "a"}]}`: `{"messages":[{"role":"user","content":"a"}],"stream":false}`,
	} {
		got, failure := readRequest(&connection{}, &message{Tid: []byte("1"), Payload: []byte(payload)}).chat()
		if want = `{"body":` + want + `,"url":"/v1/chat/completions"}`; failure != nil || string(got) != want {
			t.Errorf("got %s, %v\nwant %s", got, failure, want)
		}
	}
}

func FuzzEveryRequestGetsAnAnswer(f *testing.F) {
	f.Add(`{"tid": 1, "payload": {"input": "a", "history": [["b", "c"]]}}`, `"text"`)
	f.Add(`{"tid": null, "payload": {"input": null, "history": 3}}`, `{"image": 1}`)
	f.Add(`{"payload": "[[0, \"a\"]]"}`, `null`)
	f.Fuzz(func(t *testing.T, frame, output string) {
		var m message
		if json.Unmarshal([]byte(frame), &m) != nil || !json.Valid([]byte(output)) {
			return
		}
		r := readRequest(&connection{}, &m)
		if r.failure == nil {
			if payload, failure := r.chat(); failure == nil && !json.Valid(payload) {
				t.Fatalf("the chat is %q", payload)
			}
		}
		for _, failure := range []*runner.Failure{r.failure, runner.Interrupted} {
			r.ended, r.output, r.failure = true, []byte(output), failure
			_, err := json.Marshal(r.responses())
			if fixture.Must(t, err); len(r.responses()) == 0 {
				t.Fatal("it has no answer")
			}
		}
	})
}
