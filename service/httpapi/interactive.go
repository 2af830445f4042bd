package httpapi

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"

	"github.com/go-json-experiment/json/jsontext"

	"lockstep/service/pipeline"
	"lockstep/service/store"
	"lockstep/text/openai"
)

// interact answers a request to a model, ahead of all queued work.
func (a *api) interact(w http.ResponseWriter, r *http.Request) (any, error) {
	body, err := a.readBody(r, MaxBodyBytes)
	if err != nil {
		return nil, err
	}
	var request struct { // Check reads the rest
		Model  string `json:"model"`
		Stream bool   `json:"stream"`
	}
	// Looking for a repeated key among a million costs far more than Check needs to refuse them, so a large body is checked first.
	large := len(body) > largeBody
	if err := decode(body, &request, jsontext.AllowDuplicateNames(large)); err != nil {
		return nil, err
	}
	// The custom_id seeds a request that has no seed.
	payload := slices.Concat(fmt.Appendf(nil, `{"custom_id":%q,"url":%q,"body":`, rand.Text(), r.Pattern), body, []byte("}"))
	if f := openai.Check(payload); f != nil {
		return nil, refuse(http.StatusBadRequest, f.Code, f.Param, "%s", f.Message)
	}
	if large {
		if err := decode(body, &struct{}{}); err != nil {
			return nil, err
		}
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
		answer := task.Stages[0].Output
		if err := a.answers.claim(r).grow(int64(len(answer))); err != nil {
			return nil, err
		}
		writeBody(w, http.StatusOK, append(slices.Clip(answer), '\n'))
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
