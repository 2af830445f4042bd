package httpapi

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"lockstep/service/batches"
	"lockstep/service/dispatch"
	"lockstep/service/store"
	"lockstep/text/openai"
)

// window is the only completion_window that OpenAI has. No batch expires here.
const window = "24h"

// allowsADay reports whether a completion_window, in hours or days, asks for no more than OpenAI's does.
func allowsADay(text string) bool {
	for unit, day := range map[string]int{"h": 24, "d": 1} {
		if number, ok := strings.CutSuffix(text, unit); ok {
			n, err := strconv.Atoi(number)
			return err == nil && n >= day
		}
	}
	return text == ""
}

type batchObject struct {
	ID               string            `json:"id"`
	Object           string            `json:"object"`
	Endpoint         string            `json:"endpoint"`
	Errors           json.RawMessage   `json:"errors"`
	InputFileID      string            `json:"input_file_id"`
	CompletionWindow string            `json:"completion_window"`
	Status           store.BatchStatus `json:"status"`
	OutputFileID     *string           `json:"output_file_id"`
	ErrorFileID      *string           `json:"error_file_id"`
	CreatedAt        int64             `json:"created_at"`
	InProgressAt     *int64            `json:"in_progress_at"`
	FinalizingAt     *int64            `json:"finalizing_at"`
	CompletedAt      *int64            `json:"completed_at"`
	FailedAt         *int64            `json:"failed_at"`
	CancellingAt     *int64            `json:"cancelling_at"`
	CancelledAt      *int64            `json:"cancelled_at"`
	ExpiresAt        *int64            `json:"expires_at"`
	ExpiredAt        *int64            `json:"expired_at"`
	RequestCounts    map[string]int    `json:"request_counts"`
	Metadata         map[string]string `json:"metadata"`
	Priority         int               `json:"priority"`
}

func showBatch(b store.Batch) batchObject {
	info := batches.InfoOf(b)
	o := batchObject{
		ID: b.ID, Object: "batch", Endpoint: info.Endpoint, InputFileID: b.InputFile, CompletionWindow: window, Status: b.Status,
		OutputFileID: orNull(b.OutputFile), ErrorFileID: orNull(b.ErrorFile), Metadata: info.Metadata, Priority: b.Priority,
		CreatedAt: b.Created.Unix(), InProgressAt: unixOrNull(b.Started), CancellingAt: unixOrNull(b.Cancelling),
		RequestCounts: map[string]int{"total": b.Total, "completed": b.Succeeded, "failed": b.Failed},
	}
	switch ended := unixOrNull(b.Ended); b.Status {
	case store.BatchCompleted:
		o.FinalizingAt, o.CompletedAt = ended, ended
	case store.BatchFailed:
		o.FailedAt, o.Errors = ended, b.Errors
	case store.BatchCancelled:
		o.CancelledAt = ended
	}
	return o
}

type newBatch struct {
	InputFileID        string            `json:"input_file_id"`
	Endpoint           string            `json:"endpoint"`
	CompletionWindow   string            `json:"completion_window"`
	Metadata           map[string]string `json:"metadata"`
	Priority           int               `json:"priority"`
	OutputExpiresAfter *json.RawMessage  `json:"output_expires_after"` // only null is taken
}

func (n newBatch) check() error {
	endpoints := append([]string{openai.ChatURL, openai.CompletionsURL}, openai.PoolingURLs()...)
	switch {
	case n.InputFileID == "":
		return invalid("input_file_id", "input_file_id is missing; upload the requests to /v1/files first")
	case !slices.Contains(endpoints, n.Endpoint):
		return invalid("endpoint", "endpoint must be one of %s", strings.Join(endpoints, ", "))
	case !allowsADay(n.CompletionWindow):
		return invalid("completion_window", "completion_window must be %q or longer, since no batch has a deadline here", window)
	case n.OutputExpiresAfter != nil:
		return noExpiry("output_expires_after")
	}
	for key, value := range n.Metadata {
		if len(n.Metadata) > 16 || utf8.RuneCountInString(key) > 64 || utf8.RuneCountInString(value) > 512 {
			return invalid("metadata", "metadata may have 16 keys of up to 64 characters, with values of up to 512")
		}
	}
	return checkPriority(n.Priority)
}

// checkPriority keeps queued work behind interactive requests.
func checkPriority(priority int) error {
	if most := dispatch.Interactive - 1; priority < -most || priority > most {
		return invalid("priority", "priority must be from %d to %d", -most, most)
	}
	return nil
}

func (a *api) createBatch(_ http.ResponseWriter, r *http.Request) (any, error) {
	var n newBatch
	if err := a.readJSON(r, &n); err != nil {
		return nil, err
	}
	n.Endpoint = openai.Endpoint(n.Endpoint)
	if err := n.check(); err != nil {
		return nil, err
	}
	id := keyedID(r, "batch_")
	if id == "" {
		id = randomID("batch_")
	} else if b, err := a.repeatedBatch(r.Context(), id, n); !errors.Is(err, store.ErrNotFound) {
		return showBatch(b), err // though its input may have been deleted since
	}
	input, err := a.file(r.Context(), n.InputFileID)
	if err != nil {
		return nil, err
	} else if input.Purpose != purposeBatch {
		return nil, invalid("input_file_id", "the file %s has the purpose %q, and a batch needs %q", input.ID, input.Purpose, purposeBatch)
	}
	workers, err := a.workers(r.Context(), 0)
	if err != nil {
		return nil, err
	}
	info := batches.Info{Endpoint: n.Endpoint, Metadata: n.Metadata, Models: a.catalog(workers)}
	b, err := a.Store.CreateBatch(r.Context(), store.Batch{ID: id, InputFile: input.ID, Priority: n.Priority, Info: info.JSON()})
	if errors.Is(err, store.ErrConflict) { // a twin request was first
		b, err = a.repeatedBatch(r.Context(), id, n)
	}
	return showBatch(b), err
}

// repeatedBatch gives the batch that a key has made, if it is the one that n asks for.
func (a *api) repeatedBatch(ctx context.Context, id string, n newBatch) (store.Batch, error) {
	b, err := a.Store.Batch(ctx, id)
	if err != nil {
		return b, err
	}
	info := batches.InfoOf(b)
	if b.InputFile != n.InputFileID || b.Priority != n.Priority || info.Endpoint != n.Endpoint || !maps.Equal(info.Metadata, n.Metadata) {
		return b, keyTaken(id, "batch")
	}
	return b, nil
}

func (a *api) getBatch(_ http.ResponseWriter, r *http.Request) (any, error) {
	if err := checkID("batch", r.PathValue("id")); err != nil {
		return nil, err
	}
	b, err := a.Store.Batch(r.Context(), r.PathValue("id"))
	return showBatch(b), err
}

func (a *api) cancelBatch(w http.ResponseWriter, r *http.Request) (any, error) {
	if err := checkID("batch", r.PathValue("id")); err != nil {
		return nil, err
	}
	if err := a.Store.CancelBatch(r.Context(), r.PathValue("id")); err != nil {
		return nil, err
	}
	return a.getBatch(w, r)
}

func (a *api) listBatches(_ http.ResponseWriter, r *http.Request) (any, error) {
	page, limit, err := readPage(r, 20, 100)
	if err != nil {
		return nil, err
	}
	found, err := a.Store.Batches(r.Context(), page)
	return listOf(found, limit, showBatch).withIDs(func(b batchObject) string { return b.ID }), err
}
