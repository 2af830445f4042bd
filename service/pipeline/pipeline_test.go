package pipeline

import (
	"encoding/json"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/text/encoding/unicode"

	"lockstep/test/fixture"
)

var models = []string{"m", "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"}

func parse(t *testing.T, file, text string) *Pipeline {
	t.Helper()
	all, err := Parse(file, []byte(text), models)
	fixture.Must(t, err)
	return all[0]
}

func equal(t *testing.T, got, want any) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got)\n%s", diff)
	}
}

func fails(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want %q", err, want)
	}
}

const inYAML = `inputs: [photo.png]
stages:
  - name: caption
    model: m
    url: /v1/completions
    body: {prompt: {$from: detect.label}, stop: ["é🙂"], seed: 9007199254740993, echo: True}
    retries: 0
  - name: detect
    handler: yolo-v8.1
    inputs: [photo.png]
    outputs: [boxes]
    concurrency: 8
    batch_size: 4
    batch_deadline: 50ms
    timeout: 1.5
`

const inJSON = `{
	"inputs": ["photo.png"],
	"stages": [
		{"name": "caption", "model": "m", "url": "\/v1\/completions", "retries": 0,
		 "body": {"prompt": {"$from": "detect.label"}, "stop": ["\u00e9\ud83d\ude42"], "seed": 9007199254740993, "echo": true}},
		{"name": "detect", "handler": "yolo-v8.1", "inputs": ["photo.png"], "outputs": ["boxes"],
		 "concurrency": 8, "batch_size": 4, "batch_deadline": "50ms", "timeout": 1.5}
	]
}
`

func TestFormsOfOneFile(t *testing.T) {
	want := &Pipeline{Name: "p", Inputs: []string{"photo.png"}, Stages: []Stage{
		{Name: "detect", Runner: "handler:yolo-v8.1", Inputs: []string{"photo.png"}, Outputs: []string{"boxes"},
			Concurrency: 8, BatchSize: 4, BatchDeadline: 50 * time.Millisecond, Timeout: 1500 * time.Millisecond, Retries: 2},
		{Name: "caption", Runner: "model:m", URL: "/v1/completions", Needs: []int{0},
			Body: []byte(`{"prompt":{"$from":"detect.label"},"stop":["é🙂"],"seed":9007199254740993,"echo":true}`)},
	}}
	for file, text := range map[string]string{"a/p.yaml": inYAML, "p.json": inJSON, "p": inJSON} {
		crlf := strings.ReplaceAll(text, "\n", "\r\n")
		utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(crlf)
		fixture.Must(t, err)
		for _, form := range []string{text, crlf, "\ufeff" + crlf, utf16, strings.TrimSpace(text)} {
			equal(t, parse(t, file, form), want)
		}
	}
}

var faults = [][2]string{
	{"", "p.yaml: the file holds no pipeline"},
	{"name: caf\xe9", "not text in UTF-8"},
	{"stages:\n\t- x", "p.yaml: yaml: line 2: found character that cannot start any token; YAML is indented with spaces"},
	{"- a", "p.yaml:1:1: a pipeline must be a mapping"},
	{"stages: []", "from 1 to 64 stages"},
	{"stages: {a: b}", "1:9: stages must be a list"},
	{"stages:\n- name: a\n  command: rm", `3:3: a stage has no key "command"; there are: name, model`},
	{"stages:\n- name: a\n  name: b", `3:3: the key "name" is already on line 2`},
	{"{\"stages\": [\n  {\"name\": \"a\", \"handlr\": 1}]}", `2:17: a stage has no key "handlr"`},
	{"stages: [{handler: h}]", "needs a name"},
	{"stages: [{name: a}]", "either a model or a handler"},
	{"stages: [{name: a, model: m, handler: h}]", "either a model or a handler"},
	{"stages: [{name: a, handler: python x.py}]", "not a command"},
	{"stages: [{name: a, handler: h, url: /v1/embeddings}]", "only a model's stage has a url"},
	{"stages: [{name: a, model: /etc}]", "1:27: the model /etc is not one of the server's; there are: m,"},
	{"stages: [{name: a, model: m}]", "needs a url and a body"},
	{"stages: [{name: a, model: m, url: 'http://x', body: {}}]", "not an endpoint"},
	{"stages: [{name: a, model: m, url: /v1/embeddings, body: {}, outputs: [x]}]", "a model makes no files"},
	{"inputs: [x]\nstages: [{name: a, model: m, url: /v1/embeddings, body: {}, inputs: [x]}]", "a model reads none"},
	{"stages: [{name: a, handler: h, outputs: [../x]}]", `an output is "../x"`},
	{"stages: [{name: a.b, handler: h}]", `name is "a.b"`},
	{"stages: [{name: params, handler: h}]", "kept for the task's params"},
	{"stages:\n- {name: a, handler: h}\n- {name: a, handler: h}", "3:10: the name a is already used on line 2"},
	{"stages:\n- {name: a, handler: h, outputs: [x]}\n- {name: b, handler: h, outputs: [x]}", "the name x is already used on line 2"},
	{"stages: [{name: a, handler: h, inputs: [x]}]", "1:41: no stage, output or input of the pipeline is named x; there are: a"},
	{"inputs: [x]\nstages: [{name: a, handler: h, inputs: [x, x]}]", "listed twice"},
	{"stages: [{name: a, handler: h, inputs: [a]}]", "cycle: a needs a"},
	{"stages:\n- {name: s, handler: h, inputs: [a]}\n- {name: a, handler: h, inputs: [y]}\n- {name: b, handler: h, outputs: [y], body: {v: {$from: a}}}",
		"3:10: the stages form a cycle: a needs b needs a"},
	{"stages: [{name: a, handler: h, body: {v: {$from: param.x}}}]", "param is neither"},
	{"stages: [{name: a, handler: h, body: {v: {$from: params..x}}}]", "needs $from with a path"},
	{"stages: [{name: a, handler: h, body: {v: {$default: 1}}}]", "needs $from with a path"},
	{"stages: [{name: a, handler: h, body: {v: {$from: params, default: 1}}}]", `a reference has no key "default"`},
	{"stages: [{name: a, handler: h, body: {v: .inf}}]", "JSON has no such value as .inf"},
	{"stages: [{name: a, handler: h, body: text}]", "body must be a mapping"},
	{"stages: [{name: a, handler: h, retries: -1}]", "retries must be a whole number, at least 0"},
	{"stages: [{name: a, handler: h, concurrency: 1.5}]", "concurrency must be a whole number"},
	{"stages: [{name: a, handler: h, timeout: soon}]", "timeout must be a time"},
	{"stages: [{name: a, handler: h, batch_deadline: 1s}]", "needs a batch_size"},
	{"stages: [{name: a, handler: h, batch_size: 4, concurrency: 2}]", "could never fill"},
	{"stages: &s [*s]", "an alias inside its own anchor"},
	{"stages: [&s {name: a, handler: h}, {<<: *s}]", "merge keys"},
	{`{"data": {"t2v": {"m": {"s": {"dit": {"input": []}}}}}}`, `1:39: a worker has no key "input"`},
	{`{"data": {}}`, "holds no pipeline"},
}

func TestFaultsAreNamedWithTheirPlace(t *testing.T) {
	for _, c := range faults {
		_, err := Parse("p.yaml", []byte(c[0]), models)
		fails(t, err, c[1])
	}
	_, err := Parse("p.json", []byte("{\n \"stages\": [1,]}"), nil)
	fails(t, err, "p.json:2:15: invalid character ']'")
}

func TestLightX2V(t *testing.T) {
	all, err := Parse("x.json", []byte(`{"data": {"i2v": {"wan2.1": {
		"multi": {
			"vae":  {"inputs": ["image", "latents"], "outputs": ["encoded"], "queue": "shared-vae"},
			"text": {"inputs": ["image"], "outputs": ["context"]},
			"dit":  {"inputs": ["context", "encoded"], "outputs": ["latents"]}},
		"single": {"pipeline": {"inputs": [], "outputs": ["video"]}}}}},
		"meta": {"special_types": {"latents": "TENSOR"}, "monitor": {"ping_timeout": 30, "subtask_running_timeouts": {"i2v-wan2.1-multi-dit": 300}}}}`), nil)
	fixture.Must(t, err)
	equal(t, all, []*Pipeline{
		// The latents come with the task, since the worker that makes them is later in the file.
		{Name: "i2v/wan2.1/multi", Inputs: []string{"image", "latents"}, Stages: []Stage{
			{Name: "vae", Runner: "handler:shared-vae", Inputs: []string{"image", "latents"}, Outputs: []string{"encoded"}, Timeout: time.Hour, Retries: 2},
			{Name: "text", Runner: "handler:i2v-wan2.1-multi-text", Inputs: []string{"image"}, Outputs: []string{"context"}, Timeout: time.Hour, Retries: 2},
			{Name: "dit", Runner: "handler:i2v-wan2.1-multi-dit", Needs: []int{0, 1}, Inputs: []string{"context", "encoded"},
				Outputs: []string{"latents"}, Timeout: 5 * time.Minute, Retries: 2}}},
		{Name: "i2v/wan2.1/single", Stages: []Stage{
			{Name: "pipeline", Runner: "handler:i2v-wan2.1-single-pipeline", Outputs: []string{"video"}, Timeout: time.Hour, Retries: 2}}},
	})
}

func TestLoad(t *testing.T) {
	dir := t.TempDir()
	_, err := Load([]string{dir}, models)
	fails(t, err, "holds no .yaml")
	for name, text := range map[string]string{"a.YML": inYAML, "b.json": inJSON, ".a.yaml": "junk", "notes.md": "junk",
		"c.yaml": "name: x\n" + inYAML + "---\nname: y\n" + inYAML + "---\n"} {
		fixture.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	all, err := Load([]string{dir}, models)
	fixture.Must(t, err)
	equal(t, []any{len(all), all["a"].Name, all["y"].Name}, []any{4, "a", "y"})
	_, err = Load([]string{dir, filepath.Join(dir, "b.json")}, models)
	fails(t, err, "has the name b already")
	_, err = Load([]string{filepath.Join(dir, "none.yaml")}, models)
	fails(t, err, "none.yaml: no such file")
}

// TestExampleKeepsTextAsText gives the shipped example prompts and answers made of JSON's own punctuation.
func TestExampleKeepsTextAsText(t *testing.T) {
	all, err := Load([]string{filepath.Join(fixture.Root(), "examples/pipelines/generate-then-embed.yaml")}, models)
	fixture.Must(t, err)
	p, random := all["generate-then-embed"], rand.New(rand.NewPCG(1, 2))
	pieces := []string{`"`, `\`, "{", "}", "[", ",", ":", "\n", "\x00", "🙂", "<", `{"$from":"params"}`, "a.0", "#", " "}
	type object = map[string]any
	encode := func(v any) []byte {
		text, err := json.MarshalIndent(v, "", " ")
		fixture.Must(t, err)
		return text
	}
	for range 200 {
		var text string
		for range random.IntN(12) {
			text += pieces[random.IntN(len(pieces))]
		}
		params := encode(object{"prompt": text, text: 1})
		results := [][]byte{encode(object{"choices": []object{{"message": object{"content": text}}}}), nil}
		fixture.Must(t, p.Check(params, nil))
		for stage, want := range []object{
			{"url": "/v1/chat/completions", "body": object{"messages": []any{object{"role": "user", "content": text}}, "max_tokens": 64.0, "temperature": 0.0}},
			{"url": "/v1/embeddings", "body": object{"input": text}},
		} {
			payload, _ := p.Payload(stage, params, results)
			var got object
			fixture.Must(t, json.Unmarshal(payload, &got))
			equal(t, got, want)
		}
	}
}

func TestPayloads(t *testing.T) {
	p := parse(t, "p.yaml", `stages:
  - {name: a, handler: h}
  - {name: b, handler: h}
  - {name: c, handler: h, inputs: [a, b]}
  - {name: d, handler: h, body: {all: {$from: params}, x: [{$from: a.x*.1, $default: {$from: params.x}}], $ref: 2024-01-02}}`)
	for _, c := range []struct {
		stage           int
		params, a, want string
	}{
		{0, ` {"x": 1} `, "", ` {"x": 1} `},
		{2, ` { } `, `[1]`, `{"results":{"a":[1],"b":null}}`},
		{2, `{"x":{}}`, `2`, `{"x":{},"results":{"a":2,"b":null}}`},
		{2, `{}`, `oops`, "stage c needs the result of stage a, which is not JSON"},
		{3, `{"x":1}`, `{"xy":[5,6],"x*":[7,null]}`, `{"all":{"x":1},"x":[null],"$ref":"2024-01-02"}`},
		{3, `{"x":{"$from":"a"}}`, `{"x*":"ab"}`, `{"all":{"x":{"$from":"a"}},"x":[{"$from":"a"}],"$ref":"2024-01-02"}`},
		{3, `{}`, `{}`, "stage d reads params.x, which is missing"},
	} {
		payload, failure := p.Payload(c.stage, []byte(c.params), [][]byte{[]byte(c.a), nil, nil, nil})
		if failure != nil {
			payload = []byte(failure.Message)
		}
		equal(t, string(payload), c.want)
	}
	fails(t, p.Check([]byte(`{"results":1}`), nil), `cannot have the key "results"`)
	fails(t, p.Check([]byte(`{}`), map[string]string{"x": "f"}), `no input file named "x"; there are none`)
	fails(t, p.Check([]byte(`{"x":`), nil), "JSON object")
	fails(t, parse(t, "p.yaml", "stages: [{name: a, handler: h, body: {v: {$from: params.v}}}]").Check([]byte(`{}`), nil), "stage a reads params.v, which is missing")
}

// FuzzParse checks that whatever is accepted can be stored and run.
func FuzzParse(f *testing.F) {
	f.Add(inYAML)
	f.Add(inJSON)
	for _, c := range faults {
		f.Add(c[0])
	}
	f.Fuzz(func(t *testing.T, text string) {
		all, _ := Parse("p.yaml", []byte(text), models)
		for _, p := range all {
			_, err := json.Marshal(p)
			fixture.Must(t, err)
			for i, stage := range p.Stages {
				for _, need := range stage.Needs {
					equal(t, need >= 0 && need < i, true)
				}
				if payload, failure := p.Payload(i, []byte(`{}`), make([][]byte, len(p.Stages))); failure == nil && !json.Valid(payload) {
					t.Errorf("stage %d has the payload %s", i, payload)
				}
			}
		}
	})
}
