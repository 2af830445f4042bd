package httpapi

import (
	"bytes"
	"encoding/json"
	"errors"
	"net/http"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	strict "github.com/go-json-experiment/json"

	"lockstep/internal/excerpt"
)

// readJSON reads a small body that has only the members of into.
func (a *api) readJSON(r *http.Request, into any) error {
	body, err := a.readBody(r, maxCallBytes)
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
