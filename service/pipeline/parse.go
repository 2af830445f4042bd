package pipeline

import (
	"encoding/json"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

const chatURL = "/v1/chat/completions"

var endpoints = []string{chatURL, "/v1/completions", "/v1/embeddings", "/classify", "/v1/score", "/v1/rerank"}

// draft is a stage whose inputs are still names.
type draft struct {
	Stage
	name           *node
	inputs, output []*node
	references     []*node // paths that its body reads
	needs          []*draft
	placed         bool
}

// source is what a name stands for: a stage's result, a file that a stage makes, or a file that the task brings.
type source struct {
	at    *node
	stage *draft
	file  bool
}

func (r *reader) pipeline(n *node, models []string) *Pipeline {
	fields := r.fields(n, "a pipeline", "name", "inputs", "stages")
	name := fields["name"]
	if name == nil {
		name = &node{Kind: yaml.ScalarNode, Line: n.Line, Column: n.Column, Value: strings.TrimSuffix(filepath.Base(r.file), filepath.Ext(r.file))}
	}
	p := &Pipeline{Name: r.name(name, "the pipeline's name", true)}

	sources := map[string]source{}
	declare := func(s source, what string) string {
		name := r.name(s.at, what, s.file)
		if first, taken := sources[name]; taken {
			r.fail(s.at, "the name %s is already used on line %d", name, first.at.Line)
		} else if name == paramsName {
			r.fail(s.at, "the name %s is kept for the task's params", name)
		}
		sources[name] = s
		return name
	}
	for _, input := range r.list(fields["inputs"], "inputs") {
		p.Inputs = append(p.Inputs, declare(source{input, nil, true}, "an input"))
	}
	var drafts []*draft
	for _, stage := range r.list(fields["stages"], "stages") {
		d := r.stage(stage, models)
		if r.err != nil {
			return nil
		}
		d.Name = declare(source{d.name, d, false}, "a stage's name")
		for _, output := range d.output {
			d.Outputs = append(d.Outputs, declare(source{output, d, true}, "an output"))
		}
		drafts = append(drafts, d)
	}
	r.checkSize(n, len(drafts))
	for _, d := range drafts {
		r.connect(d, sources)
	}
	var order []*draft
	for _, d := range drafts {
		order = r.place(order, d, nil)
	}
	for _, d := range order {
		for _, need := range d.needs {
			d.Needs = append(d.Needs, slices.Index(order, need))
		}
		slices.Sort(d.Needs)
		d.Needs = slices.Compact(d.Needs)
		p.Stages = append(p.Stages, d.Stage)
	}
	return p
}

func (r *reader) checkSize(n *node, stages int) {
	if stages < 1 || stages > MaxStages {
		r.fail(n, "a pipeline needs from 1 to %d stages, and this has %d", MaxStages, stages)
	}
}

func (r *reader) stage(n *node, models []string) *draft {
	f := r.fields(n, "a stage", "name", "model", "url", "body", "handler", "inputs", "outputs",
		"concurrency", "batch_size", "batch_deadline", "timeout", "retries")
	d := &draft{name: f["name"], inputs: r.list(f["inputs"], "inputs"), output: r.list(f["outputs"], "outputs"), Stage: Stage{
		URL:           r.text(f["url"], "url"),
		Concurrency:   r.count(f["concurrency"], "concurrency", 1),
		BatchSize:     r.count(f["batch_size"], "batch_size", 1),
		BatchDeadline: r.duration(f["batch_deadline"], "batch_deadline"),
		Timeout:       r.duration(f["timeout"], "timeout"),
		Retries:       DefaultRetries,
	}}
	if f["retries"] != nil {
		d.Retries = r.count(f["retries"], "retries", 0)
	}
	if body := f["body"]; body != nil {
		r.entries(body, "body")
		d.Body = r.template(nil, body, d)
	}
	model := r.text(f["model"], "model")
	switch {
	case d.name == nil:
		r.fail(n, "a stage needs a name")
	case (f["model"] == nil) == (f["handler"] == nil):
		r.fail(n, "stage %s needs either a model or a handler", d.name.Value)
	case d.BatchDeadline > 0 && d.BatchSize == 0:
		r.fail(f["batch_deadline"], "batch_deadline needs a batch_size")
	case d.Concurrency > 0 && d.BatchSize > d.Concurrency:
		r.fail(f["batch_size"], "a batch of %d could never fill, as concurrency allows %d subtasks at once", d.BatchSize, d.Concurrency)
	case f["handler"] != nil:
		d.Runner = Handler(r.name(f["handler"], "handler, which is a capability that workers announce and not a command,", true))
		if f["url"] != nil {
			r.fail(f["url"], "only a model's stage has a url")
		}
	case !slices.Contains(models, model):
		r.fail(f["model"], "the model %s is not one of the server's%s", model, choices(models))
	case f["url"] == nil || f["body"] == nil:
		r.fail(n, "stage %s needs a url and a body for its request to the model", d.name.Value)
	case !slices.Contains(endpoints, d.URL):
		r.fail(f["url"], "%s is not an endpoint%s", d.URL, choices(endpoints))
	case len(d.output) > 0:
		r.fail(f["outputs"], "a model makes no files; later stages read its response by the stage's name")
	default:
		d.Runner = Model(model)
	}
	return d
}

// template appends a body as JSON, in the file's order, and notes its references.
func (r *reader) template(out []byte, n *node, d *draft) []byte {
	switch n.Kind {
	case yaml.MappingNode:
		if f := r.fields(n, "body"); f[fromKey] != nil || f[defaultKey] != nil {
			r.fields(n, "a reference", fromKey, defaultKey)
			if path := f[fromKey]; path == nil || path.ShortTag() != "!!str" || slices.Contains(strings.Split(path.Value, "."), "") {
				r.fail(n, "a reference needs %s with a path, such as params.prompt or STAGE.choices.0.text", fromKey)
			} else {
				d.references = append(d.references, path)
			}
		}
		out = append(out, '{')
		for _, e := range r.entries(n, "body") {
			out = r.template(append(quote(separate(out), e.key.Value), ':'), e.value, d)
		}
		return append(out, '}')
	case yaml.SequenceNode:
		out = append(out, '[')
		for _, item := range n.Content {
			out = r.template(separate(out), item, d)
		}
		return append(out, ']')
	}
	switch tag := n.ShortTag(); tag {
	case "!!str", "!!timestamp":
		return quote(out, n.Value)
	case "!!int", "!!float", "!!bool", "!!null":
		var value any
		if n.Decode(&value) != nil {
			break
		} else if json.Valid([]byte(n.Value)) { // keeps every digit
			return append(out, n.Value...)
		} else if text, err := json.Marshal(value); err == nil {
			return append(out, text...)
		}
	}
	r.fail(n, "JSON has no such value as %s (%s); quote it if it is text", n.Value, n.ShortTag())
	return append(out, "null"...)
}

// connect finds what a stage's inputs and references name.
func (r *reader) connect(d *draft, sources map[string]source) {
	for i, input := range d.inputs {
		name := r.text(input, "an input")
		s, ok := sources[name]
		switch _, isModel := d.Runner.Model(); {
		case !ok:
			r.fail(input, "no stage, output or input of the pipeline is named %s%s", name, choices(slices.Sorted(maps.Keys(sources))))
		case slices.ContainsFunc(d.inputs[:i], func(n *node) bool { return n.Value == name }):
			r.fail(input, "the input %s is listed twice", name)
		case s.file && isModel:
			r.fail(input, "%s is a file, and a model reads none", name)
		case s.file:
			d.Inputs = append(d.Inputs, name)
		}
		if s.stage != nil {
			d.needs = append(d.needs, s.stage)
		}
	}
	for _, path := range d.references {
		name, _, _ := strings.Cut(path.Value, ".")
		if s, ok := sources[name]; ok && !s.file {
			d.needs = append(d.needs, s.stage)
		} else if name != paramsName {
			r.fail(path, "a path starts with %s or the name of a stage, and %s is neither", paramsName, name)
		}
	}
}

// place appends a stage to order, after all that it needs. path holds the stages that wait for it.
func (r *reader) place(order []*draft, d *draft, path []string) []*draft {
	if i := slices.Index(path, d.Name); i >= 0 {
		r.fail(d.name, "the stages form a cycle: %s needs %s", strings.Join(path[i:], " needs "), d.Name)
	}
	if d.placed || r.err != nil {
		return order
	}
	for _, need := range d.needs {
		order = r.place(order, need, append(path, d.Name))
	}
	d.placed = true
	return append(order, d)
}
