package httpapi

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	strict "github.com/go-json-experiment/json"
	"golang.org/x/sync/semaphore"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"lockstep/internal/excerpt"
)

// heldBody counts what is read of it against the memory that all bodies share.
type heldBody struct {
	io.ReadCloser
	room *semaphore.Weighted
	held int64
}

func (b *heldBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if !b.room.TryAcquire(int64(n)) {
		return 0, refuse(http.StatusTooManyRequests, "too_many_requests", "", "the requests in progress fill the server's memory for bodies; try again later, or send a batch")
	}
	b.held += int64(n)
	return n, err
}

func (b *heldBody) release() { b.room.Release(b.held) }

// readBody returns a request's body as UTF-8.
func readBody(r *http.Request) (body []byte, err error) {
	if r.ContentLength <= MaxBodyBytes {
		if body, err = io.ReadAll(io.LimitReader(r.Body, MaxBodyBytes+1)); err != nil {
			return nil, unreadable(err)
		}
	}
	if r.ContentLength > MaxBodyBytes || len(body) > MaxBodyBytes {
		return nil, refuse(http.StatusRequestEntityTooLarge, "request_too_large", "", "the body is larger than the limit of %d MiB", MaxBodyBytes>>20)
	}
	if body, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), body); err != nil {
		return nil, unreadable(err)
	}
	return body, nil
}

// readJSON reads a body that has only the members of into.
func readJSON(r *http.Request, into any) error {
	body, err := readBody(r)
	if err != nil {
		return err
	}
	return decode(body, into, strict.RejectUnknownMembers(true))
}

// decode takes exactly one object, in valid UTF-8 and with no key twice, so that whoever reads it later sees the same.
func decode(body []byte, into any, options ...strict.Options) error {
	if !bytes.HasPrefix(bytes.TrimSpace(body), []byte("{")) {
		return refuse(http.StatusBadRequest, "invalid_json", "", "the body must be a JSON object")
	}
	err := strict.Unmarshal(body, into, options...)
	if misfit, ok := errors.AsType[*strict.SemanticError](err); ok {
		param := strings.Join(slices.Collect(misfit.JSONPointer.Tokens()), ".")
		if errors.Is(err, strict.ErrUnknownName) {
			return refuse(http.StatusBadRequest, "unsupported_parameter", param, "%s is not supported; remove it", excerpt.Quote(param))
		}
		return invalid(param, "%s must be %s", excerpt.Quote(param), describe(misfit.GoType))
	} else if err != nil {
		return refuse(http.StatusBadRequest, "invalid_json", "", "the body is not valid JSON: %.300s", strings.TrimPrefix(err.Error(), "jsontext: "))
	}
	return nil
}

func describe(t reflect.Type) string {
	switch t.Kind() {
	case reflect.String:
		return "a string"
	case reflect.Bool:
		return "true or false"
	case reflect.Int, reflect.Int64:
		return "a whole number"
	case reflect.Slice:
		return "a list"
	default:
		return "an object"
	}
}

// writeJSON fails only if it has written nothing.
func writeJSON(w http.ResponseWriter, status int, v any) error {
	var body bytes.Buffer
	encoder := json.NewEncoder(&body)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(v); err != nil {
		return err
	}
	writeBody(w, status, body.Bytes())
	return nil
}

func writeBody(w http.ResponseWriter, status int, body []byte) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Content-Length", strconv.Itoa(len(body)))
	w.WriteHeader(status)
	_, _ = w.Write(body) // the client may have left
}

func orNull[T comparable](v T) *T {
	var zero T
	if v == zero {
		return nil
	}
	return &v
}

func unixOrNull(t time.Time) *int64 {
	if t.IsZero() {
		return nil
	}
	return new(t.Unix())
}
