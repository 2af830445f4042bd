package httpapi

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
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

	"lockstep/internal/store"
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
			return refuse(http.StatusBadRequest, "unsupported_parameter", param, "%s is not supported; remove it", quote(param))
		}
		return invalid(param, "%s must be %s", quote(param), describe(misfit.GoType))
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

// List is a page of a list.
type List[T any] struct {
	Object  string  `json:"object"`
	Data    []T     `json:"data"`
	FirstID *string `json:"first_id,omitempty"`
	LastID  *string `json:"last_id,omitempty"`
	HasMore bool    `json:"has_more"`
}

// listOf shows up to limit rows. One more says that the list goes on.
func listOf[Row, T any](rows []Row, limit int, show func(Row) T) *List[T] {
	list := &List[T]{Object: "list", Data: make([]T, min(len(rows), limit)), HasMore: len(rows) > limit}
	for i := range list.Data {
		list.Data[i] = show(rows[i])
	}
	return list
}

// withIDs adds the ids by which OpenAI's clients turn pages.
func (l *List[T]) withIDs(id func(T) string) *List[T] {
	if n := len(l.Data); n > 0 {
		l.FirstID, l.LastID = new(id(l.Data[0])), new(id(l.Data[n-1]))
	}
	return l
}

// number reads a query parameter from 1 to most.
func number(r *http.Request, name string, usual, most int) (int, error) {
	text := r.URL.Query().Get(name)
	if text == "" {
		return usual, nil
	}
	n, err := strconv.Atoi(text)
	if err != nil || n < 1 || n > most {
		return 0, invalid(name, "%s must be a whole number from 1 to %d", name, most)
	}
	return n, nil
}

// readPage asks for one row more than the limit that it returns.
func readPage(r *http.Request, usual, most int) (p store.Page, limit int, err error) {
	query := r.URL.Query()
	p.After, p.Ascending = query.Get("after"), query.Get("order") == "asc"
	if p.After != "" && !isName(p.After) {
		return p, 0, invalid("after", "after must be an id from this list")
	}
	if order := query.Get("order"); order != "" && order != "asc" && order != "desc" {
		return p, 0, invalid("order", "order must be asc or desc")
	}
	limit, err = number(r, "limit", usual, most)
	p.Limit = limit + 1
	return p, limit, err
}

// isName reports whether text could be an id or a handler's name. The database is asked for no others.
func isName(text string) bool {
	return text != "" && len(text) <= 200 && !strings.ContainsFunc(text, func(c rune) bool { return c <= ' ' || c > '~' })
}

func checkID(kind, id string) error {
	if !isName(id) {
		return refuse(http.StatusNotFound, "not_found", "", "there is no %s %s", kind, quote(id))
	}
	return nil
}

const keyHeader = "Idempotency-Key"

// newID names what a request creates. With an idempotency key, a repeat gets the same name.
func newID(r *http.Request, prefix string) (id string, keyed bool) {
	key := r.Header.Get(keyHeader)
	if keyed = key != ""; !keyed {
		key = rand.Text()
	}
	sum := sha256.Sum256([]byte(prefix + key))
	return prefix + hex.EncodeToString(sum[:16]), keyed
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
