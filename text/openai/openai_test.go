package openai

import (
	"encoding/json"
	"math"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"lockstep/device"
	"lockstep/text/chat"
)

func completion(fields string) string { return `{"url":"/v1/completions","body":{` + fields + `}}` }

func chatWith(fields string) string { return `{"url":"/v1/chat/completions","body":{` + fields + `}}` }

const hello = `"messages":[{"role":"user","content":"hi"}]`

// accepted says how each request differs from one that sets nothing.
var accepted = map[string]func(*Request){
	completion(`"prompt":"a","model":"m","suffix":null,"n":1.0,"stream":false,"seed":null,"response_format":{"type":"text"}`): func(*Request) {},
	completion(`"prompt":["a"],"max_tokens":16.0,"seed":7.0,"top_k":-1,"stop":"\n","logprobs":0`): func(r *Request) {
		r.MaxTokens, r.Seed, r.TopK, r.Stop, r.Logprobs = new(16), new(int64(7)), new(0), []string{"\n"}, 0
	},
	completion(`"prompt":[[1, 2]],"seed":9223372036854775807,"ignore_eos":true,"return_token_ids":true`): func(r *Request) {
		r.Prompts, r.Seed, r.IgnoreEOS, r.ReturnTokenIDs = []Prompt{{Tokens: []int32{1, 2}}}, new(int64(1<<63-1)), true, true
	},
	completion(`"prompt":["a","[",[3]],"n":2,"echo":true,"max_tokens":0,"add_special_tokens":false,"truncate_prompt_tokens":-1`): func(r *Request) {
		r.Prompts = []Prompt{{Text: "a"}, {Text: "["}, {Tokens: []int32{3}}}
		r.Samples, r.Echo, r.MaxTokens, r.AddSpecialTokens, r.Truncate = 2, true, new(0), false, -1
	},
	completion(`"prompt":"a","structured_outputs":{"json":"{\"enum\":[1]}","regex":null}`): func(r *Request) {
		r.Format = Format{FormatParam: "structured_outputs.json", Schema: `{"enum":[1]}`}
	},
	completion(`"prompt":"a","guided_choice":["x"],"guided_json":null,"metadata":{"k":"v"},"priority":0,"suffix":""`): func(r *Request) {
		r.Format = Format{FormatParam: "guided_choice", Options: []string{"x"}}
	},
	chatWith(hello + `,"service_tier":"flex","store":true,"prompt_cache_key":"k","safety_identifier":"s","request_id":"r",` +
		`"tool_choice":"auto","function_call":"auto","documents":[],"include_reasoning":true,` +
		`"include_obfuscation":false,"parallel_tool_calls":true`): func(*Request) {},
	chatWith(`"messages":[{"role":"user","content":"hi","parsed":{"a":1},"refusal":null}]`): func(*Request) {},
	`{"url":"/chat/completions","body":{` + hello + `}}`:                                    func(*Request) {},
	chatWith(hello + `,"allow_special_tokens":true`):                                        func(r *Request) { r.AllowSpecialTokens = true },
	chatWith(hello + `,"guided_json":{"b":1}`):                                              func(r *Request) { r.Format = Format{FormatParam: "guided_json", Schema: `{"b":1}`} },
	chatWith(hello + `,"max_tokens":5,"max_completion_tokens":7,"temperature":0,"top_p":0.5,"logprobs":true,"top_logprobs":3`): func(r *Request) {
		r.MaxTokens, r.Temperature, r.TopP, r.Logprobs = new(7), new(0.0), new(0.5), 3
	},
	chatWith(`"messages":[{"role":"user","name":"n","annotations":[],"content":[{"type":"text","text":"a"},{"type":"text","text":"b"}]}]`): func(r *Request) {
		r.Messages = []chat.Message{{Role: "user", Name: "n", Content: "a\nb"}}
	},
	chatWith(hello + `,"response_format":{"type":"json_schema","json_schema":{"name":"n","strict":true,"schema":{"b":1,"a":2}}}`): func(r *Request) {
		r.Format = Format{FormatParam: "response_format.json_schema.schema", Schema: `{"b":1,"a":2}`}
	},
	chatWith(hello + `,"stream":true,"stream_options":{"include_usage":true,"include_obfuscation":false},"skip_special_tokens":false`): func(r *Request) {
		r.Stream, r.IncludeUsage, r.KeepSpecialTokens = true, true, true
	},
	chatWith(hello + nulls(`n min_p repetition_penalty presence_penalty frequency_penalty logit_bias min_tokens max_tokens stop stop_token_ids
		include_stop_str_in_output skip_special_tokens add_generation_prompt add_special_tokens chat_template_kwargs truncate_prompt_tokens
		prompt_logprobs response_format structured_outputs stream stream_options echo logprobs top_logprobs temperature top_p top_k`)): func(*Request) {},
}

func nulls(names string) string {
	return `,"` + strings.Join(strings.Fields(names), `":null,"`) + `":null`
}

func unset(isChat bool) *Request {
	r := &Request{Chat: isChat, Samples: 1, Logprobs: -1, PromptLogprobs: -1}
	if isChat {
		r.Messages = []chat.Message{{Role: "user", Content: "hi"}}
	} else {
		r.Prompts, r.AddSpecialTokens = []Prompt{{Text: "a"}}, true
	}
	return r
}

var refused = map[string]string{ // the code and the parameter
	`{"url":"/v1/embeddings","body":{}}`:                                       "unsupported_url url",
	completion(hello):                                                          "invalid_request prompt",
	completion(`"prompt":[1,null]`):                                            "invalid_request prompt",
	completion(`"prompt":[1.5]`):                                               "invalid_request prompt",
	completion(`"prompt":"a","max_tokens":0`):                                  "invalid_request max_tokens",
	completion(`"prompt":"a","max_tokens":"5"`):                                "invalid_request max_tokens",
	completion(`"prompt":"a","temperature":-1`):                                "invalid_request temperature",
	completion(`"prompt":"a","top_p":0`):                                       "invalid_request top_p",
	completion(`"prompt":"a","seed":1.5`):                                      "invalid_request seed",
	completion(`"prompt":"a","stop":["a",""]`):                                 "invalid_request stop",
	completion(`"prompt":"a","logprobs":true`):                                 "invalid_request logprobs",
	completion(`"prompt":"a","logprobs":21`):                                   "invalid_request logprobs",
	completion(`"prompt":["a",null]`):                                          "invalid_request prompt",
	completion(`"n":128,"prompt":["a"` + strings.Repeat(`,"a"`, 8) + `]`):      "invalid_request prompt",
	completion(`"prompt":"a","n":129`):                                         "invalid_request n",
	completion(`"prompt":"a","tool_choice":"required"`):                        "unsupported_parameter tool_choice",
	completion(`"prompt":"a","best_of":2`):                                     "unsupported_parameter best_of",
	completion(`"prompt":"a","min_p":1.5`):                                     "invalid_request min_p",
	completion(`"prompt":"a","repetition_penalty":0`):                          "invalid_request repetition_penalty",
	completion(`"prompt":"a","presence_penalty":3`):                            "invalid_request presence_penalty",
	completion(`"prompt":"a","logit_bias":{"a":1}`):                            "invalid_request logit_bias",
	completion(`"prompt":"a","logit_bias":{"1":101}`):                          "invalid_request logit_bias",
	completion(`"prompt":"a","stop_token_ids":[null]`):                         "invalid_request stop_token_ids",
	completion(`"prompt":"a","truncate_prompt_tokens":0`):                      "invalid_request truncate_prompt_tokens",
	completion(`"prompt":"a","stream_options":{}`):                             "invalid_request stream_options",
	completion(`"prompt":"a","stream":true,"prompt_logprobs":1`):               "unsupported_parameter prompt_logprobs",
	completion(`"prompt":"a","structured_outputs":{"regex":"a"}`):              "unsupported_parameter structured_outputs.regex",
	completion(`"prompt":"a","structured_outputs":{"choice":[]}`):              "invalid_request structured_outputs.choice",
	completion(`"prompt":"a","structured_outputs":{"choice":["a"],"json":{}}`): "invalid_request structured_outputs.choice",
	completion(`"prompt":"a","structured_outputs":{"json":{}},"min_tokens":1`): "invalid_request min_tokens",
	completion(`"prompt":"a","response_format":{"type":"xml"}`):                "unsupported_parameter response_format.type",
	completion(`"prompt":"a","response_format":{"type":"json_schema"}`):        "invalid_request response_format.json_schema.schema",
	chatWith(hello + `,"echo":true`):                                           "unsupported_parameter echo",
	chatWith(hello + `,"chat_template_kwargs":[]`):                             "invalid_request chat_template_kwargs",
	chatWith(hello + `,"chat_template_kwargs":{"messages":[]}`):                "invalid_request chat_template_kwargs",
	completion(`"prompt":"a","Temperature":0`):                                 "unsupported_parameter Temperature",
	chatWith(`"messages":[1]`):                                                 "invalid_request messages[0]",
	chatWith(`"messages":{"role":"user"}`):                                     "invalid_request messages",
	completion(`"prompt":[4294967297]`):                                        "invalid_request prompt",
	completion(`"prompt":"a","max_tokens":1e999`):                              "invalid_request max_tokens",
	completion(`"prompt":"a","stop":1`):                                        "invalid_request stop",
	completion(`"prompt":"\ud800"`):                                            "invalid_request ",
	chatWith(`"prompt":"a"`):                                                   "invalid_request messages",
	chatWith(hello + `,"top_logprobs":2`):                                      "invalid_request top_logprobs",
	chatWith(`"messages":[{"role":"User","content":"a"}]`):                     "invalid_request messages[0].role",
	chatWith(`"messages":[{"role":"user"}]`):                                   "invalid_request messages[0].content",
	chatWith(`"messages":[{"role":"assistant","tool_calls":[{}]}]`):            "unsupported_parameter messages[0].tool_calls",
	chatWith(`"messages":[{"role":"user","content":[{"type":"image_url"}]}]`):  "unsupported_parameter messages[0].content[0].type",
}

func TestParse(t *testing.T) {
	for line, change := range accepted {
		want := unset(strings.Contains(line, "/chat/"))
		change(want)
		got, failure := Parse([]byte(line))
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("%s: %v\n%s", line, failure, diff)
		}
	}
	for line, want := range refused {
		_, f := Parse([]byte(line))
		if f == nil || f.Code+" "+f.Param != want || !f.Invalid || !strings.Contains(f.Message, f.Param) {
			t.Errorf("%s: got %+v, want %s", line, f, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	for line := range accepted {
		f.Add([]byte(line))
	}
	for line := range refused {
		f.Add([]byte(line))
	}
	f.Fuzz(func(t *testing.T, line []byte) {
		r, failure := Parse(line)
		if (r == nil) == (failure == nil) {
			t.Fatalf("got %v and %v", r, failure)
		}
		if r != nil && (r.Logprobs < -1 || r.Logprobs > device.MaxLogprobs || r.Chat == (len(r.Messages) == 0) ||
			r.Chat != (len(r.Prompts) == 0) || r.Samples < 1 || value(r.MaxTokens) < 0 || value(r.Temperature) < 0 || value(r.TopK) < 0) {
			t.Fatalf("accepted %+v", r)
		}
	})
}

type vocabulary []string

func (v vocabulary) TokenBytes(id int32) []byte { return []byte(v[id]) }

func TestRespond(t *testing.T) {
	top := []device.Scored{{Token: 1, Logprob: -0.5}}
	answer := &Answer{
		ID: "7", Model: "m", Created: 5,
		Inputs: []Input{{IDs: []int32{2, 2}, Cached: 1, Text: "éé", Scores: []Token{
			{Scored: device.Scored{Token: 2}, Unscored: true}, {Scored: device.Scored{Token: 2, Logprob: -3}, Top: top, Offset: 1},
		}}},
		Choices: []Choice{{Text: []byte("<"), FinishReason: "stop", StopReason: "x", Tokens: []Token{{Scored: device.Scored{Logprob: -2}, Top: top}}}},
	}
	const usage = `"created":5,"model":"m","usage":{"prompt_tokens":2,"completion_tokens":1,"total_tokens":3,"prompt_tokens_details":{"cached_tokens":1}}`
	const text = `{"id":"cmpl-7","object":"text_completion",` + usage + `,"choices":[{"index":0,"finish_reason":"stop","stop_reason":"x",`
	for line, want := range map[string]string{
		completion(`"prompt":"a"`): text + `"text":"<","logprobs":null}]}`,
		completion(`"prompt":"a","logprobs":1,"return_token_ids":true`): text + `"text":"<","token_ids":[0],"prompt_token_ids":[2,2],
			"logprobs":{"tokens":["<"],"token_logprobs":[-2],"text_offset":[0],"top_logprobs":[{"<":-2,"bytes:\\xe2\\x80":-0.5}]}}]}`,
		completion(`"prompt":"a","logprobs":0,"echo":true,"prompt_logprobs":1`): text + `"text":"éé<",
			"logprobs":{"tokens":["é","é","<"],"token_logprobs":[null,-3,-2],"text_offset":[0,1,2],"top_logprobs":[null,{"é":-3},{"<":-2}]},
			"prompt_logprobs":[null,{"2":{"logprob":-3,"rank":null,"decoded_token":"é"},"1":{"logprob":-0.5,"rank":1,"decoded_token":"bytes:\\xe2\\x80"}}]}]}`,
		chatWith(hello + `,"logprobs":true,"top_logprobs":1`): `{"id":"chatcmpl-7","object":"chat.completion",` + usage + `,"choices":[{"index":0,
			"finish_reason":"stop","stop_reason":"x","message":{"role":"assistant","content":"<","refusal":null},"logprobs":{"content":[{"token":"<",
			"logprob":-2,"bytes":[60],"top_logprobs":[{"token":"bytes:\\xe2\\x80","logprob":-0.5,"bytes":[226,128]}]}]}}]}`,
	} {
		request, _ := Parse([]byte(line))
		got, err := request.Respond(answer, vocabulary{"<", "\xe2\x80", "é"})
		if err != nil || !json.Valid(got) || canonical(string(got)) != canonical(want) {
			t.Errorf("got %s (%v)\nwant %s", got, err, want)
		}
	}
}

func TestRespondWritesOnlyJSONOnOneLine(t *testing.T) {
	const text = "\u2028\"\n\u2029—\x01\u0085…Å"
	request, _ := Parse([]byte(completion(`"prompt":"a","logprobs":0`)))
	answer := &Answer{Inputs: make([]Input, 1), Choices: []Choice{{Text: []byte(text), Tokens: make([]Token, 1)}}}
	got, err := request.Respond(answer, vocabulary{text})
	var body struct{ Choices []struct{ Text string } }
	if err != nil || json.Unmarshal(got, &body) != nil || body.Choices[0].Text != text || strings.ContainsAny(string(got), "\n\u0085\u2028\u2029") {
		t.Errorf("got %s (%v)", got, err)
	}
	answer.Choices[0].Tokens[0].Logprob = float32(math.Inf(-1))
	if got, err := request.Respond(answer, vocabulary{text}); err == nil {
		t.Errorf("got %s", got)
	}
}
