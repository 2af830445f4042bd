package generate_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/device/cpu"
	"lockstep/runner"
	"lockstep/runner/generate"
	"lockstep/test/fixture"
)

const personSchema = `{"type":"object","required":["name","age","pets"],"additionalProperties":false,"properties":{
	"name":{"type":"string","maxLength":6},"age":{"type":"integer","minimum":0,"maximum":120},
	"pets":{"type":"array","maxItems":2,"items":{"enum":["cat","émeu",null]}}}}`

func format(schema string) map[string]any {
	return map[string]any{"type": "json_schema", "json_schema": map[string]any{"name": "a", "schema": json.RawMessage(schema)}}
}

func TestAnswersFollowTheirFormat(t *testing.T) {
	document, err := jsonschema.UnmarshalJSON(strings.NewReader(personSchema))
	fixture.Must(t, err)
	compiler := jsonschema.NewCompiler()
	fixture.Must(t, compiler.AddResource("person.json", document))
	schema := compiler.MustCompile("person.json")

	options := []string{"the", "the people", "no", "größer"}
	body := map[string]any{"prompt": "the", "n": 40, "temperature": 2, "max_tokens": 200}
	for _, overlap := range []bool{false, true} {
		j := exact(fixture.Dir(sampled))
		j.ranks, j.limits.Overlap = 2, overlap
		j.run(t, bodies{
			"schema": with(body, map[string]any{"response_format": format(personSchema), "n": 12, "repetition_penalty": 1.1}),
			"object": with(body, map[string]any{"response_format": map[string]any{"type": "json_object"}, "n": 4, "max_tokens": 9}),
			"choice": with(body, map[string]any{"structured_outputs": map[string]any{"choice": options}, "logit_bias": map[int]int{2: 3}}),
			"free":   with(body, map[string]any{"n": 110, "max_tokens": 30}),
		})
		for _, c := range j.response(t, "schema").Choices {
			value, err := jsonschema.UnmarshalJSON(strings.NewReader(c.Text))
			if err != nil || schema.Validate(value) != nil || c.FinishReason != "stop" {
				t.Errorf("%q (%s) does not follow the schema", c.Text, c.FinishReason)
			}
		}
		for _, c := range j.response(t, "object").Choices {
			if !strings.HasPrefix(strings.TrimSpace(c.Text), "{") || json.Valid([]byte(c.Text)) != (c.FinishReason == "stop") {
				t.Errorf("%q (%s) does not start an object", c.Text, c.FinishReason)
			}
		}
		seen := map[string]bool{}
		for _, c := range j.response(t, "choice").Choices {
			if seen[c.Text] = true; !slices.Contains(options, c.Text) || c.FinishReason != "stop" {
				t.Errorf("%q (%s) is not an option", c.Text, c.FinishReason)
			}
		}
		if !seen["the"] || !seen["the people"] {
			t.Errorf("an option that starts another should leave both open; saw %v", seen)
		}
	}
}

// stepper drives one Runner by hand, so that each Step's events can be counted.
type stepper struct {
	*generate.Runner
	t          *testing.T
	collectors map[uint64]runner.Collector
	events     map[uint64]int
	rows       int // computed so far
}

func newStepper(t *testing.T, l generate.Limits) *stepper {
	return newStepperOf(t, fixture.Dir(sampled), l)
}

func newStepperOf(t *testing.T, dir string, l generate.Limits) *stepper {
	m, err := generate.OpenModel(dir, generate.Options{}, 1)
	fixture.Must(t, err)
	defer m.Close()
	d, err := cpu.New(cpu.Options{Float32: true})
	fixture.Must(t, err)
	t.Cleanup(func() { fixture.Must(t, d.Close()) })
	s := &stepper{t: t, collectors: map[uint64]runner.Collector{}, events: map[uint64]int{}}
	s.Runner, err = generate.New(m, rowCounter{d, &s.rows}, collective.Single(), l)
	fixture.Must(t, err)
	return s
}

// rowCounter counts the rows of all passes.
type rowCounter struct {
	device.Device
	rows *int
}

func (d rowCounter) Stage(b *device.Batch) {
	*d.rows += len(b.Tokens)
	d.Device.Stage(b)
}

func (s *stepper) admit(key uint64, priority int, body map[string]any) {
	work, collector, failure := s.Open(runner.Subtask{ID: fmt.Sprint(key), Priority: priority, Payload: fixture.Line("", body)})
	if failure != nil {
		s.t.Fatal(failure)
	}
	s.collectors[key] = collector
	fixture.Must(s.t, s.Admit(key, work))
}

func (s *stepper) steps(n int) {
	for range n {
		_, err := s.Step(func(key uint64, data []byte) {
			s.events[key]++
			s.collectors[key].Add(data)
		})
		fixture.Must(s.t, err)
	}
}

func (s *stepper) drain() {
	for s.Busy() {
		s.steps(1)
	}
}

func TestSchemasCostNoPasses(t *testing.T) {
	const steps = 21
	for _, c := range []struct {
		overlap    bool
		free, want int
	}{{false, 15, steps - 1}, {true, 1, steps - 1}, {true, 15, steps / 2}} {
		s := newStepper(t, generate.Limits{Overlap: c.overlap})
		s.admit(0, 0, map[string]any{"prompt": "the", "max_tokens": 99, "response_format": format(`{"type":"array","minItems":99}`)})
		s.admit(1, 0, map[string]any{"prompt": "the", "max_tokens": 99, "ignore_eos": true, "n": c.free})
		if s.steps(steps); s.events[0] != c.want || s.events[1] != c.free*(steps-1) {
			t.Errorf("%+v: got %d constrained picks and %d free ones", c, s.events[0], s.events[1])
		}
	}
}

func TestPriorityOvertakesRunningWork(t *testing.T) {
	s := newStepper(t, generate.Limits{MaxSeqs: 4})
	s.admit(0, 0, map[string]any{"prompt": "the", "max_tokens": 99, "ignore_eos": true, "n": 6})
	s.steps(3)
	s.admit(1, 1, map[string]any{"prompt": "the", "max_tokens": 99, "ignore_eos": true})
	if s.steps(2); s.events[1] != 1 || s.Stats().Running != 4 || s.Stats().Waiting != 3 || s.Stats().PagesInUse != 4 {
		t.Fatalf("the urgent request has %d picks, with %+v", s.events[1], s.Stats())
	}
}

func TestAStopFreesItsChoiceAlone(t *testing.T) {
	s := newStepper(t, generate.Limits{})
	c := fixture.Of(t, sampled).Cases[0]
	s.admit(0, 0, c.Body(map[string]any{"prompt": []string{c.Prompt, "another"}, "stop": c.Text, "max_tokens": 200}))
	if s.steps(len(c.TokenIDs) + 3); s.Stats().Running != 1 {
		t.Fatalf("got %+v, want one choice running", s.Stats())
	}
}
