package httpapi

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"time"

	"lockstep/internal/coordinator"
	"lockstep/internal/pipeline"
	"lockstep/internal/store"
)

// orphanWait is how long a request outlasts the last worker of its model, which may be only restarting.
const orphanWait = 10 * time.Second

// interact answers a request to a model, ahead of all queued work.
func (a *api) interact(w http.ResponseWriter, r *http.Request) (any, error) {
	body, err := readBody(r)
	if err != nil {
		return nil, err
	}
	var request struct { // the worker checks the rest
		Model  string `json:"model"`
		Stream bool   `json:"stream"`
	}
	if err := decode(body, &request); err != nil {
		return nil, err
	}
	model, err := a.route(r.Context(), request.Model)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancelCause(r.Context())
	defer cancel(nil)
	go func() { cancel(a.watch(ctx, model)) }()

	events := &eventStream{w: w}
	var partial func([]byte) error
	if request.Stream {
		partial = func(chunk []byte) error {
			err := events.send(chunk)
			if err != nil {
				cancel(invalid("", "the client does not take the stream"))
			}
			return err
		}
	}
	// The custom_id seeds a request that has no seed.
	payload := fmt.Appendf(nil, `{"custom_id":%q,"url":%q,"body":%s}`, rand.Text(), r.Pattern, body)
	task, err := a.Fleet.Call(ctx, store.Submission{Pipeline: pipeline.Single(pipeline.Model(model)), Params: payload}, partial)
	if err != nil {
		err = cmp.Or(context.Cause(ctx), err)
	} else {
		err = failureOf(task)
	}
	switch {
	case events.open && err != nil:
		last, _ := json.Marshal(ErrorBody{a.explain(r, err)}) // of strings
		_ = events.send(last)                                 // the client may have left
	case err != nil:
		return nil, err
	case request.Stream:
		_ = events.send([]byte("[DONE]"))
	default:
		writeBody(w, http.StatusOK, append(slices.Clip(task.Stages[0].Output), '\n'))
	}
	return nil, nil
}

func failureOf(task store.Task) error {
	switch f := task.Failure; {
	case task.Status == store.Succeeded:
		return nil
	case f == nil:
		return refuse(http.StatusGone, "cancelled", "", "someone cancelled the request, as task %d", task.ID)
	case f.Invalid:
		return refuse(http.StatusBadRequest, f.Code, f.Param, "%s", f.Message)
	default:
		return refuse(http.StatusInternalServerError, f.Code, f.Param, "%s", f.Message)
	}
}

// eventStream sends server-sent events. Its headers wait for the first, so that an earlier error has its own status.
type eventStream struct {
	w     http.ResponseWriter
	open  bool
	event []byte // scratch
}

// send takes one line.
func (s *eventStream) send(data []byte) error {
	if !s.open {
		s.open = true
		s.w.Header().Set("Content-Type", "text/event-stream")
		s.w.Header().Set("Cache-Control", "no-cache")
		s.w.Header().Set("X-Accel-Buffering", "no") // for nginx
	}
	s.event = append(append(append(s.event[:0], "data: "...), data...), "\n\n"...)
	if _, err := s.w.Write(s.event); err != nil {
		return err
	}
	return http.NewResponseController(s.w).Flush()
}

// prospect is how near a model is to having a worker.
type prospect int

const (
	unserved prospect = iota
	leaving           // its workers finish what they hold, and take no more
	coming            // a worker is loading it, or may be told to
	served
)

func (a *api) prospect(workers []coordinator.Worker, model string) (best prospect) {
	if name, starting := a.Starting(); starting && name == model {
		best = coming
	}
	for _, w := range workers {
		switch staying := !w.Orders.Drain && !w.Orders.Stop; {
		case w.Model == model && !w.Orders.Any():
			return served
		case staying && w.Assignable && slices.Contains(a.Models, model) && !slices.Contains(w.Unfit, model):
			best = coming
		case w.Model == model:
			best = max(best, leaving)
		}
	}
	return best
}

// route gives the model for a request, or refuses it if no worker is in prospect. Only a fresh list of workers can refuse.
func (a *api) route(ctx context.Context, name string) (model string, err error) {
	for _, age := range []time.Duration{recent, 0} {
		var workers []coordinator.Worker
		if workers, err = a.workers(ctx, age); err != nil {
			return "", err
		}
		if model, err = a.chooseModel(workers, name); err != nil {
			continue
		}
		if a.prospect(workers, model) >= coming {
			return model, nil
		}
		err = noWorker(model)
	}
	return "", err
}

func noWorker(model string) error {
	return refuse(http.StatusServiceUnavailable, "no_worker", "model", "no worker serves the model %q; start one with `lockstep worker`", model)
}

// watch returns an error once a model has gone too long without a worker, or nil when ctx ends.
func (a *api) watch(ctx context.Context, model string) error {
	lastServed, ticks := time.Now(), time.Tick(min(recent, a.WorkerWait))
	for lastComing := lastServed; ; {
		select {
		case <-ticks:
		case <-ctx.Done():
			return nil
		}
		workers, err := a.workers(ctx, recent)
		switch p := a.prospect(workers, model); {
		case p == served || p == leaving:
			lastServed, lastComing = time.Now(), time.Now()
		case p == coming && time.Since(lastServed) > a.WorkerWait:
			return refuse(http.StatusServiceUnavailable, "model_loading", "model", "no worker has loaded the model %q after %v; try again later", model, a.WorkerWait)
		case p == coming:
			lastComing = time.Now()
		case time.Since(lastComing) > min(orphanWait, a.WorkerWait):
			return cmp.Or(err, noWorker(model))
		}
	}
}
