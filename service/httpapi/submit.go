package httpapi

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	strict "github.com/go-json-experiment/json"
	"github.com/tidwall/gjson"

	"lockstep/internal/excerpt"
	"lockstep/service/dispatch"
	"lockstep/service/pipeline"
	"lockstep/service/store"
	"lockstep/text/openai"
)

const maxKeyBytes = 1024

// Submission asks for one task, or for a list of Tasks, of a Pipeline or of a Handler.
type Submission struct {
	Pipeline string `json:"pipeline,omitempty"`
	Handler  string `json:"handler,omitempty"`
	Priority int    `json:"priority,omitempty"`
	NewTask
	Tasks []NewTask `json:"tasks,omitempty"`
}

// NewTask is all that a user can say about a task: values, and the ids of uploads.
type NewTask struct {
	Params json.RawMessage   `json:"params,omitempty"` // an object
	Inputs map[string]string `json:"inputs,omitempty"` // file ids, by name
	Key    string            `json:"key,omitempty"`    // submitting it again gives the same task
}

// Receipt answers a Submission, once all of it is durable.
type Receipt struct {
	IDs []int64 `json:"ids"`
	// Unserved is what the tasks need and no worker offers at present. They wait for it.
	Unserved []pipeline.Runner `json:"unserved,omitempty"`
}

func (a *api) submit(_ http.ResponseWriter, r *http.Request) (any, error) {
	s, err := a.readSubmission(r)
	if err != nil {
		return nil, err
	}
	if key := r.Header.Get(keyHeader); key != "" {
		if s.Tasks != nil || s.Key != "" {
			return nil, invalid("key", "the header %s stands for the key of a single task; give each task its own key instead", keyHeader)
		}
		s.Key = key
	}
	p, err := a.pipeline(s)
	if err != nil {
		return nil, err
	}
	tasks, err := s.list(p)
	if err != nil {
		return nil, err
	}
	var receipt Receipt
	if receipt.Unserved, err = a.unserved(r, p); err == nil {
		receipt.IDs, err = a.Store.Submit(r.Context(), tasks...)
	}
	return receipt, err
}

// readSubmission counts the tasks before it decodes them, since millions of empty ones fit in a body.
func (a *api) readSubmission(r *http.Request) (s Submission, err error) {
	body, err := a.readBody(r, MaxBodyBytes)
	if err != nil {
		return s, err
	}
	if len(body) > MaxTasks && gjson.GetBytes(body, "tasks.#").Int() > MaxTasks {
		return s, tooManyTasks("tasks")
	}
	err = decode(body, &s, strict.RejectUnknownMembers(true))
	return s, err
}

func (a *api) pipeline(s Submission) (*pipeline.Pipeline, error) {
	switch {
	case (s.Pipeline == "") == (s.Handler == ""):
		return nil, invalid("pipeline", "give either pipeline or handler")
	case s.Handler != "" && !isName(s.Handler):
		return nil, invalid("handler", "handler must be the name that a worker announces, as `lockstep status` shows it, and not a command")
	case s.Handler != "":
		return pipeline.Single(pipeline.Handler(s.Handler)), nil
	case len(a.Pipelines) == 0:
		return nil, refuse(http.StatusNotFound, "not_found", "pipeline", "the server has no pipelines; start it with --pipeline FILE")
	case a.Pipelines[s.Pipeline] == nil:
		return nil, refuse(http.StatusNotFound, "not_found", "pipeline", "there is no pipeline %s; there are: %s",
			excerpt.Quote(s.Pipeline), strings.Join(slices.Sorted(maps.Keys(a.Pipelines)), ", "))
	}
	return a.Pipelines[s.Pipeline], nil
}

func (s Submission) list(p *pipeline.Pipeline) ([]store.Submission, error) {
	switch {
	case s.Tasks == nil:
		s.Tasks = []NewTask{s.NewTask}
	case s.Params != nil || s.Inputs != nil || s.Key != "":
		return nil, invalid("tasks", "with a list of tasks, params, inputs and key go in each task")
	case len(s.Tasks) == 0:
		return nil, invalid("tasks", "the list of tasks is empty")
	}
	tasks := make([]store.Submission, len(s.Tasks))
	for i, t := range s.Tasks {
		if len(t.Key) > maxKeyBytes {
			return nil, invalid("key", "a key may have up to %d bytes", maxKeyBytes)
		}
		for _, id := range t.Inputs {
			if err := checkID("file", id); err != nil {
				return nil, err
			}
		}
		if t.Params == nil {
			t.Params = json.RawMessage("{}")
		}
		if err := checkRequests(p, t.Params); err != nil {
			if len(s.Tasks) > 1 {
				err.Message = fmt.Sprintf("task %d of %d: %s", i+1, len(s.Tasks), err.Message)
			}
			return nil, err
		}
		tasks[i] = store.Submission{Pipeline: p, Params: t.Params, Inputs: t.Inputs, Priority: s.Priority, Key: t.Key}
	}
	return tasks, checkPriority(s.Priority)
}

// checkRequests keeps large params out of the store if they make a request that no model would take. With small
// ones, or in a stage that waits for others, the worker makes the same checks, and the task fails alone.
func checkRequests(p *pipeline.Pipeline, params []byte) *Error {
	if len(params) <= ownBytes {
		return nil
	}
	for i, stage := range p.Stages {
		if stage.URL == "" || len(stage.Needs) > 0 {
			continue
		}
		payload, missing := p.Payload(i, params, nil)
		if missing != nil {
			return nil // the store refuses it
		}
		if f := openai.Check(payload); f != nil {
			return refuse(http.StatusBadRequest, f.Code, "params", "stage %s: %s", stage.Name, f.Message)
		}
	}
	return nil
}

func tooManyTasks(param string) error {
	return refuse(http.StatusRequestEntityTooLarge, "request_too_large", param, "a call takes up to %d tasks; send them in several", MaxTasks)
}

func (a *api) unserved(r *http.Request, p *pipeline.Pipeline) ([]pipeline.Runner, error) {
	var missing []pipeline.Runner
	workers, err := a.workers(r.Context(), recent)
	if err == nil && a.missing(workers, p) != nil {
		workers, err = a.workers(r.Context(), 0)
		missing = a.missing(workers, p)
	}
	return missing, err
}

func (a *api) missing(workers []dispatch.Worker, p *pipeline.Pipeline) (runners []pipeline.Runner) {
	for _, stage := range p.Stages {
		found := slices.ContainsFunc(workers, func(w dispatch.Worker) bool { return w.Runs(stage.Runner) })
		if model, ok := stage.Runner.Model(); ok {
			found = a.prospect(workers, model) >= coming
		}
		if !found && !slices.Contains(runners, stage.Runner) {
			runners = append(runners, stage.Runner)
		}
	}
	return runners
}
