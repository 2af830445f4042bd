package batchfile

import (
	"fmt"
	"strings"
	"testing"
)

const allLabels = `"model":"m","user":"u","metadata":{"a":"b"},"store":true,"service_tier":"flex","prompt_cache_key":"k",` +
	`"prompt_cache_retention":"24h","safety_identifier":"s","request_id":"r","parallel_tool_calls":false,` +
	`"include_obfuscation":false,"stream_options":{"include_obfuscation":false},`

func TestLabelsAreNoEdit(t *testing.T) {
	const (
		full = `{"custom_id":"a","url":"%s/chat/completions","body":{%s"messages":[{%s"role":"user","content":"hi"}]}}`
		bare = `{%s"prompt":"hi"}`
	)
	plain := []string{fmt.Sprintf(full, "/v1", "", ""), fmt.Sprintf(bare, "")}
	labelled := []string{fmt.Sprintf(full, "", allLabels, `"parsed":{"a":1},`), fmt.Sprintf(bare, allLabels)}
	o := newJob(t, plain...)
	run(t, o, jobA, all)
	before := read(t, o.Output)
	write(t, o.Input, jsonl(labelled))
	equal(t, "ran", run(t, o, jobA, all), nil)
	wantOnlyOutput(t, o, before)

	for _, edit := range []string{`"parsed":1,`, `"chat_template_kwargs":{"user":"u"},`, `"stream_options":{"include_usage":true},`} {
		write(t, o.Input, jsonl([]string{fmt.Sprintf(full, "/v1", edit, ""), plain[1]}))
		wantRefusal(t, o, jobA, `"a" on line 1 was edited;`)
	}

	handler := newJob(t, plain...)
	handler.AnyObject = true
	run(t, handler, jobA, all)
	write(t, handler.Input, jsonl(labelled))
	wantRefusal(t, handler, jobA, "was edited (and 1 more)")
}

func TestRunnerSeesOpenAIsSpelling(t *testing.T) {
	const azure = `{"custom_id":12,"url":"/embeddings","body":{"input":"a"}}`
	for anyObject, want := range map[bool]string{false: `{"custom_id":"12","url":"/v1/embeddings","body":{"input":"a"}}`, true: azure} {
		var got []Line
		must(t, Read(t.Context(), "", strings.NewReader(azure), anyObject, func(l Line) error {
			got = append(got, l)
			return nil
		}))
		equal(t, "lines", got, []Line{{Number: 1, ID: "12", Payload: []byte(want)}})
	}
}

// naming makes a request for each model, with the ids a, b and so on.
func naming(models ...string) (lines []string) {
	for i, model := range models {
		lines = append(lines, fmt.Sprintf(`{"custom_id":"%c","prompt":"p","model":%q}`, 'a'+i, model))
	}
	return lines
}

func TestSeveralModels(t *testing.T) {
	o := newJob(t, naming("gpt", "gpt", "")...)
	o.Models = []string{"ours", "path/to/ours"}
	equal(t, "ran with one name", run(t, o, jobA, all), []string{"a", "b", "c"})

	write(t, o.Input, jsonl(naming("gpt", "ours", "", "path/to/ours", "other")))
	wantRefusal(t, o, jobA, `"a" on line 1 is for another model`)
	o.RedoChanged = true
	equal(t, "ran with several", run(t, o, jobA, all), []string{"d"})
	out := read(t, o.Output)
	equal(t, "output", digest(t, out), []string{"1 a !model_not_found", "2 b p@0", "3 c p@0", "4 d p@0", "5 e !model_not_found"})
	if message := parseOutput(t, out)[0].Error.Message; !strings.Contains(message, `"gpt" is not this job's, "ours"`) {
		t.Errorf("the message is %q", message)
	}
	equal(t, "ran again", run(t, o, jobA, all), nil)

	found, err := DryRun(t.Context(), o, nil)
	must(t, err)
	equal(t, "good, bad and first bad of a dry run", []int{found.Good, found.Bad, int(found.Listed[0].Number)}, []int{3, 2, 1})

	// A shard that holds one name alone still knows of the others.
	failed := 0
	for i := range 5 {
		part := newJob(t, naming("gpt", "other")...)
		part.Models, part.Shard = o.Models, Shard{uint64(i), 5}
		failed += open(t, part).Counts().Failed
	}
	equal(t, "failed in all shards", failed, 2)
}
