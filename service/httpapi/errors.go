package httpapi

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"

	"lockstep/service/dispatch"
	"lockstep/service/store"
)

// Error is the "error" member of a response that is not a success.
type Error struct {
	Status  int     `json:"-"`
	Message string  `json:"message"`
	Type    string  `json:"type"`
	Param   *string `json:"param"`
	Code    string  `json:"code"`
}

func (e *Error) Error() string { return e.Message }

// ErrorBody is such a response.
type ErrorBody struct {
	Error *Error `json:"error"`
}

// ErrStopping is the cause with which to end the context of a request that a shutdown cuts short.
var ErrStopping error = &Error{
	Status: http.StatusServiceUnavailable, Type: "server_error", Code: "shutting_down", Message: "the server is shutting down; try again later",
}

func refuse(status int, code, param, format string, args ...any) *Error {
	e := &Error{Status: status, Message: fmt.Sprintf(format, args...), Type: "invalid_request_error", Param: orNull(param), Code: code}
	if status == http.StatusTooManyRequests {
		e.Type = "rate_limit_error"
	} else if status >= http.StatusInternalServerError {
		e.Type = "server_error"
	}
	return e
}

func invalid(param, format string, args ...any) *Error {
	return refuse(http.StatusBadRequest, "invalid_request", param, format, args...)
}

// unreadable is the error for a body that did not arrive whole.
func unreadable(err error) *Error {
	if e, ok := errors.AsType[*Error](err); ok {
		return e
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return refuse(http.StatusRequestTimeout, "request_timeout", "", "the body came too slowly")
	}
	return invalid("", "cannot read the body: %v", err)
}

// explain words an error for the client. What is no fault of the request goes to the log instead.
func (a *api) explain(r *http.Request, err error) *Error {
	if e, ok := errors.AsType[*Error](err); ok {
		return e
	}
	for _, kind := range []struct {
		err    error
		status int
		code   string
	}{
		{store.ErrInvalid, http.StatusBadRequest, "invalid_request"},
		{store.ErrNotFound, http.StatusNotFound, "not_found"},
		{store.ErrConflict, http.StatusConflict, "conflict"},
		{store.ErrLarge, http.StatusRequestEntityTooLarge, "request_too_large"},
		{store.ErrFull, http.StatusTooManyRequests, "queue_full"},
		{dispatch.ErrStreamBroken, http.StatusServiceUnavailable, "stream_broken"},
	} {
		if errors.Is(err, kind.err) {
			return refuse(kind.status, kind.code, "", "%v", err)
		}
	}
	if cause, ok := errors.AsType[*Error](context.Cause(r.Context())); ok {
		return cause
	}
	if r.Context().Err() == nil { // else the client has left
		a.Log.Error("a request failed", "route", r.Pattern, "error", err)
	}
	return refuse(http.StatusServiceUnavailable, "storage_failed", "", "the server's database or data store failed, and its log says why; try again later")
}

func (e *Error) write(w http.ResponseWriter) {
	switch e.Status {
	case http.StatusTooManyRequests, http.StatusServiceUnavailable:
		w.Header().Set("Retry-After", "1")
	case http.StatusConflict, http.StatusInternalServerError:
		// OpenAI's clients would take the one for a lock that timed out. The other comes after the last attempt.
		w.Header().Set("X-Should-Retry", "false")
	}
	_ = writeJSON(w, e.Status, ErrorBody{e}) // strings always encode
}
