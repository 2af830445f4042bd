package pipeline

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"

	"lockstep/internal/excerpt"
	"lockstep/runner"
)

// CodeMissingValue is the failure of a stage whose body reads a value that an earlier stage did not give.
const CodeMissingValue = "missing_value"

// Names with a meaning of their own.
const (
	fromKey    = "$from"
	defaultKey = "$default"
	paramsName = "params"  // the start of a path into the task's params
	resultsKey = "results" // where a handler finds the outputs of earlier stages
)

// Check says why a task with these params and input files could not run.
func (p *Pipeline) Check(params []byte, inputs map[string]string) error {
	if text := bytes.TrimSpace(params); !json.Valid(text) || text[0] != '{' {
		return errors.New("the params must be a JSON object")
	}
	for _, name := range p.Inputs {
		if _, ok := inputs[name]; !ok {
			return fmt.Errorf("pipeline %s needs the input file %s", p.Name, name)
		}
	}
	if len(inputs) > len(p.Inputs) {
		for _, name := range slices.Sorted(maps.Keys(inputs)) {
			if !slices.Contains(p.Inputs, name) {
				return fmt.Errorf("the task takes no input file named %s%s", excerpt.Quote(name), choices(p.Inputs))
			}
		}
	}
	for i := range p.Stages {
		s := &p.Stages[i]
		if s.Body != nil {
			if _, err := (values{p: p, params: params}).fill(nil, gjson.ParseBytes(s.Body)); err != nil {
				return fmt.Errorf("stage %s %w", s.Name, err)
			}
		} else if len(s.Needs) > 0 && member(gjson.ParseBytes(params), resultsKey).Exists() {
			return fmt.Errorf("the params cannot have the key %q, which is where stage %s gets earlier results", resultsKey, s.Name)
		}
	}
	return nil
}

// Payload builds what a stage's runner gets, from params that passed Check. results holds, by index,
// the outputs of the stages that it needs.
func (p *Pipeline) Payload(stage int, params []byte, results [][]byte) ([]byte, *runner.Failure) {
	s := &p.Stages[stage]
	if s.Body == nil && len(s.Needs) == 0 {
		return params, nil
	}
	payload, err := values{p, params, results}.payload(s)
	if err != nil {
		return nil, &runner.Failure{Code: CodeMissingValue, Message: fmt.Sprintf("stage %s %v", s.Name, err), Invalid: true}
	}
	return payload, nil
}

// Dated gives a chat request to a model the UTC date of t, which its template may print. Any other payload stays as it is.
func (s *Stage) Dated(payload []byte, t time.Time) []byte {
	if _, model := s.Runner.Model(); !model || gjson.GetBytes(payload, "url").Str != chatURL {
		return payload
	}
	return runner.WithDate(payload, t.UTC().Format(time.DateOnly))
}

// values are what a body can read. With no results, what it reads of them is taken to be null.
type values struct {
	p       *Pipeline
	params  []byte
	results [][]byte
}

func (v values) payload(s *Stage) (out []byte, err error) {
	for _, need := range s.Needs {
		if result := v.results[need]; len(result) > 0 && !json.Valid(result) {
			return nil, fmt.Errorf("needs the result of stage %s, which is not JSON", v.p.Stages[need].Name)
		}
	}
	switch {
	case s.URL != "":
		out, err = v.fill(append(quote([]byte(`{"url":`), s.URL), `,"body":`...), gjson.ParseBytes(s.Body))
		return append(out, '}'), err
	case s.Body != nil:
		return v.fill(nil, gjson.ParseBytes(s.Body))
	}
	params := bytes.TrimSpace(v.params)
	out = bytes.Clone(bytes.TrimSpace(params[:len(params)-1]))
	out = append(quote(separate(out), resultsKey), ":{"...)
	for _, need := range s.Needs {
		out = append(quote(separate(out), v.p.Stages[need].Name), ':')
		if out = append(out, bytes.TrimSpace(v.results[need])...); len(v.results[need]) == 0 {
			out = append(out, "null"...)
		}
	}
	return append(out, "}}"...), nil
}

// fill appends a template to out, with a whole JSON value in place of each reference.
func (v values) fill(out []byte, template gjson.Result) (_ []byte, err error) {
	if !template.IsObject() && !template.IsArray() {
		return append(out, template.Raw...), nil
	}
	if path := member(template, fromKey); template.IsObject() && path.Exists() {
		if value := v.at(path.Str); value.Exists() {
			return append(out, value.Raw...), nil
		} else if fallback := member(template, defaultKey); fallback.Exists() {
			return v.fill(out, fallback)
		}
		return nil, fmt.Errorf("reads %s, which is missing", path.Str)
	}
	out = append(out, template.Raw[0])
	template.ForEach(func(key, value gjson.Result) bool {
		if out = separate(out); template.IsObject() {
			out = append(append(out, key.Raw...), ':')
		}
		out, err = v.fill(out, value)
		return err == nil
	})
	if template.IsObject() {
		return append(out, '}'), err
	}
	return append(out, ']'), err
}

// at follows a path of keys and list positions.
func (v values) at(path string) gjson.Result {
	steps := strings.Split(path, ".")
	text := v.params
	if steps[0] != paramsName {
		if v.results == nil {
			return gjson.Parse("null")
		}
		text = v.results[slices.IndexFunc(v.p.Stages, func(s Stage) bool { return s.Name == steps[0] })]
	}
	value := gjson.ParseBytes(bytes.TrimSpace(text))
	for _, step := range steps[1:] {
		value = member(value, step)
	}
	return value
}

// member returns the value at a key or position. Unlike gjson's paths, it gives no character a meaning.
func member(parent gjson.Result, name string) (found gjson.Result) {
	if !parent.IsObject() && !parent.IsArray() {
		return found
	}
	parent.ForEach(func(key, value gjson.Result) bool {
		if key.Type == gjson.String && key.Str == name || key.Type == gjson.Number && strconv.Itoa(int(key.Num)) == name {
			found = value // the last of repeated keys, as in most parsers
		}
		return true
	})
	return found
}

// separate adds a comma, unless out has just opened an object or a list.
func separate(out []byte) []byte {
	if last := out[len(out)-1]; last == '{' || last == '[' {
		return out
	}
	return append(out, ',')
}

func quote(out []byte, text string) []byte {
	quoted, _ := json.Marshal(text) // a string cannot fail
	return append(out, quoted...)
}

// choices ends a message about an unknown name.
func choices(names []string) string {
	if len(names) == 0 {
		return "; there are none"
	}
	return "; there are: " + strings.Join(names, ", ")
}
