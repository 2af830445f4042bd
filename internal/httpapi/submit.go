package httpapi

import (
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"strings"

	"lockstep/internal/coordinator"
	"lockstep/internal/excerpt"
	"lockstep/internal/pipeline"
	"lockstep/internal/store"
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
	var s Submission
	if err := readJSON(r, &s); err != nil {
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
	case len(s.Tasks) > MaxTasks:
		return nil, tooManyTasks("tasks")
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
		tasks[i] = store.Submission{Pipeline: p, Params: t.Params, Inputs: t.Inputs, Priority: s.Priority, Key: t.Key}
	}
	return tasks, checkPriority(s.Priority)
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

func (a *api) missing(workers []coordinator.Worker, p *pipeline.Pipeline) (runners []pipeline.Runner) {
	for _, stage := range p.Stages {
		found := slices.ContainsFunc(workers, func(w coordinator.Worker) bool { return w.Runs(stage.Runner) })
		if model, ok := stage.Runner.Model(); ok {
			found = a.prospect(workers, model) >= coming
		}
		if !found && !slices.Contains(runners, stage.Runner) {
			runners = append(runners, stage.Runner)
		}
	}
	return runners
}
