package httpapi

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"net/http"
	"slices"
	"strconv"
	"time"

	"lockstep/internal/excerpt"
	"lockstep/runner"
	"lockstep/service/pipeline"
	"lockstep/service/store"
)

const maxWaitSeconds = 3600

// Task is a task as it stands. In a list it has no Params and no Outputs.
type Task struct {
	ID       int64           `json:"id"`
	Key      string          `json:"key,omitempty"`
	Pipeline string          `json:"pipeline,omitempty"`
	Priority int             `json:"priority"`
	Status   store.Status    `json:"status"`
	Error    *Failure        `json:"error,omitempty"`
	Params   json.RawMessage `json:"params,omitempty"`
	Stages   []Stage         `json:"stages"`
	Created  time.Time       `json:"created"`
	Ended    time.Time       `json:"ended,omitzero"`
}

// Stage is one step of a Task.
type Stage struct {
	Name     string          `json:"name"`
	Runner   pipeline.Runner `json:"runner"`
	Status   store.Status    `json:"status"`
	Attempt  int             `json:"attempt"`
	Worker   string          `json:"worker,omitempty"`
	Progress json.RawMessage `json:"progress,omitempty"` // the last that its handler told
	Output   json.RawMessage `json:"output,omitempty"`
	Files    []string        `json:"files,omitempty"`
	Error    *Failure        `json:"error,omitempty"`
	Started  time.Time       `json:"started,omitzero"`
	Ended    time.Time       `json:"ended,omitzero"`
}

// Failure is why a Task or a Stage failed.
type Failure struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

// Wait asks for tasks once all have ended, or as they stand after Seconds.
type Wait struct {
	IDs     []int64 `json:"ids"`
	Seconds int     `json:"seconds"`
}

func showFailure(f *runner.Failure) *Failure {
	if f == nil {
		return nil
	}
	return &Failure{Code: f.Code, Message: f.Message}
}

func showTask(t store.Task) Task {
	task := Task{
		ID: t.ID, Key: t.Key, Pipeline: t.Pipeline, Priority: t.Priority, Status: t.Status, Error: showFailure(t.Failure),
		Params: t.Params, Stages: make([]Stage, len(t.Stages)), Created: t.Created, Ended: t.Ended,
	}
	for i, s := range t.Stages {
		if len(s.Output) > 0 && !json.Valid(s.Output) { // a runner written in Go may give any bytes
			s.Output, _ = json.Marshal(string(s.Output))
		}
		task.Stages[i] = Stage{
			Name: s.Name, Runner: s.Runner, Status: s.Status, Attempt: s.Attempt, Worker: s.Worker, Output: s.Output,
			Files: slices.Sorted(maps.Keys(s.Files)), Error: showFailure(s.Failure), Started: s.Started, Ended: s.Ended,
		}
	}
	return task
}

// showTasks adds the progress that heartbeats have brought, if it can be had.
func (a *api) showTasks(ctx context.Context, tasks []store.Task, limit int) *List[Task] {
	list := listOf(tasks, limit, showTask)
	progress := map[string]json.RawMessage{}
	if slices.ContainsFunc(tasks, func(t store.Task) bool { return t.Status == store.Running }) {
		workers, _ := a.workers(ctx, recent)
		for _, w := range workers {
			maps.Copy(progress, w.Progress)
		}
	}
	for _, t := range list.Data {
		for i, s := range t.Stages {
			var told struct{ Progress json.RawMessage }
			if s.Status == store.Running && json.Unmarshal(progress[fmt.Sprintf("%d.%d", t.ID, i)], &told) == nil {
				t.Stages[i].Progress = told.Progress
			}
		}
	}
	return list
}

func taskID(r *http.Request) (int64, error) {
	id, err := strconv.ParseInt(r.PathValue("id"), 10, 56)
	if err != nil {
		return 0, refuse(http.StatusNotFound, "not_found", "", "there is no task %s; a task's id is a number", excerpt.Quote(r.PathValue("id")))
	}
	return id, nil
}

func (a *api) getTask(_ http.ResponseWriter, r *http.Request) (any, error) {
	id, err := taskID(r)
	if err != nil {
		return nil, err
	}
	seconds, err := number(r, "wait", 0, maxWaitSeconds)
	if err != nil {
		return nil, err
	}
	list, err := a.await(r, Wait{IDs: []int64{id}, Seconds: seconds})
	if err != nil {
		return nil, err
	}
	return list.Data[0], nil
}

func (a *api) waitForTasks(_ http.ResponseWriter, r *http.Request) (any, error) {
	var wait Wait
	switch err := a.readJSON(r, &wait); {
	case err != nil:
		return nil, err
	case len(wait.IDs) == 0:
		return nil, invalid("ids", "ids must list the tasks to wait for")
	case len(wait.IDs) > MaxTasks:
		return nil, tooManyTasks("ids")
	case wait.Seconds < 0 || wait.Seconds > maxWaitSeconds:
		return nil, invalid("seconds", "seconds must be from 0 to %d", maxWaitSeconds)
	}
	return a.await(r, wait)
}

// await gives the tasks in the order of their ids in wait.
func (a *api) await(r *http.Request, wait Wait) (*List[Task], error) {
	if wait.Seconds > 0 {
		running, release := a.untilStopping(r)
		defer release()
		ctx, cancel := context.WithTimeout(running, time.Duration(wait.Seconds)*time.Second)
		defer cancel()
		tasks, err := a.Store.Wait(ctx, wait.IDs...)
		if err == nil || ctx.Err() == nil {
			if err == nil {
				err = a.answers.claim(r).grow(dataSize(tasks))
			}
			return listOf(tasks, math.MaxInt, showTask), err
		} else if cause := context.Cause(ctx); !errors.Is(cause, context.DeadlineExceeded) {
			return nil, cause
		}
	}
	tasks, err := a.Store.Get(r.Context(), wait.IDs...)
	if err == nil {
		err = a.answers.claim(r).grow(dataSize(tasks))
	}
	return a.showTasks(r.Context(), tasks, math.MaxInt), err
}

// dataSize is about how long an answer with these tasks is, which a slow reader keeps in memory.
func dataSize(tasks []store.Task) (size int64) {
	for _, t := range tasks {
		size += int64(len(t.Params))
		for _, s := range t.Stages {
			size += int64(len(s.Output))
		}
	}
	return size
}

func (a *api) listTasks(_ http.ResponseWriter, r *http.Request) (any, error) {
	limit, err := number(r, "limit", 20, MaxTasks)
	if err != nil {
		return nil, err
	}
	after, err := number(r, "after", 0, math.MaxInt)
	if err != nil {
		return nil, err
	}
	if order := r.URL.Query().Get("order"); order != "" && order != "desc" {
		return nil, invalid("order", "tasks are listed newest first, so order must be desc")
	}
	tasks, err := a.Store.Tasks(r.Context(), store.Filter{Status: store.Status(r.URL.Query().Get("status")), Before: int64(after), Limit: limit + 1})
	return a.showTasks(r.Context(), tasks, limit), err
}

func (a *api) changeTask(change func(context.Context, int64) error) handler {
	return func(w http.ResponseWriter, r *http.Request) (any, error) {
		id, err := taskID(r)
		if err == nil {
			err = change(r.Context(), id)
		}
		if err != nil {
			return nil, err
		}
		return a.getTask(w, r)
	}
}

func (a *api) taskFile(w http.ResponseWriter, r *http.Request) (any, error) {
	id, err := taskID(r)
	if err != nil {
		return nil, err
	}
	task, err := a.Store.Task(r.Context(), id)
	if err != nil {
		return nil, err
	}
	name := r.PathValue("name")
	for _, stage := range task.Stages {
		if blob, ok := stage.Files[name]; ok {
			return nil, a.send(w, r, blob, name)
		}
	}
	return nil, refuse(http.StatusNotFound, "not_found", "", "task %d, whose status is %s, has made no file named %s", id, task.Status, excerpt.Quote(name))
}
