package batches

import (
	"bufio"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"lockstep/service/store"
	"lockstep/source/batchfile"
)

// PurposeOutput is the purpose of a batch's output and error files.
const PurposeOutput = "batch_output"

// record is a line of an output or error file.
type record struct {
	ID       string    `json:"id"`
	CustomID string    `json:"custom_id"`
	Response *response `json:"response"`
	Error    *fault    `json:"error"`
}

type response struct {
	StatusCode int    `json:"status_code"`
	RequestID  string `json:"request_id"`
	Body       any    `json:"body"`
}

type fault struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

// finish writes the files of a settled batch. Their ids follow from the batch's, so a repeat leaves nothing behind.
func (d *Driver) finish(ctx context.Context, b store.Batch) (err error) {
	var output, failures *store.File
	if b.Succeeded > 0 {
		if output, err = d.write(ctx, b, "output", true); err != nil {
			return err
		}
	}
	if b.Succeeded < b.Total {
		if failures, err = d.write(ctx, b, "error", false); err != nil {
			return err
		}
	}
	if err = d.Store.FinishBatch(ctx, b.ID, output, failures); err == nil {
		d.Log.Info("a batch has ended", "batch", b.ID, "succeeded", b.Succeeded, "failed", b.Failed, "cancelled", b.Total-b.Succeeded-b.Failed)
	}
	return err
}

// write streams either the successes or the rest to the data store.
func (d *Driver) write(ctx context.Context, b store.Batch, kind string, successes bool) (f *store.File, err error) {
	// An idempotency key can bring back the id of a pruned batch, whose files are still there.
	sum := sha256.Sum256(fmt.Append(nil, b.ID, b.Created.UnixMicro(), kind))
	stem := hex.EncodeToString(sum[:16])
	f = &store.File{ID: "file-" + stem, Name: b.ID + "_" + kind + ".jsonl", Purpose: PurposeOutput}
	r, w := io.Pipe()
	defer r.Close()
	go func() {
		buffered := bufio.NewWriterSize(w, 256<<10)
		encoder := jsontext.NewEncoder(buffered, jsontext.AllowInvalidUTF8(true), jsontext.AllowDuplicateNames(true), jsontext.PreserveRawStrings(true))
		index := 0
		err := d.results(ctx, b, !successes, func(line store.LineResult) error {
			if index++; (line.Status == store.Succeeded) != successes {
				return nil
			}
			return json.MarshalEncode(encoder, recordOf(fmt.Sprintf("%s_%d", stem, index), line), json.Deterministic(true))
		})
		w.CloseWithError(cmp.Or(err, buffered.Flush()))
	}()
	f.Size, err = d.Data.Put(ctx, f.Blob(), r, -1)
	return f, err
}

// results gives a batch's lines in input order. With all, that includes those that a cancel kept from being queued.
func (d *Driver) results(ctx context.Context, b store.Batch, all bool, visit func(store.LineResult) error) error {
	for line, err := range d.Store.Results(ctx, b.ID) {
		if err == nil {
			err = visit(line)
		}
		if err != nil {
			return err
		}
	}
	if !all || b.Ingested == b.Total {
		return nil
	}
	read := 0
	err := d.read(ctx, b, func(l batchfile.Line) error {
		if read++; read <= b.Ingested {
			return nil
		}
		return visit(store.LineResult{CustomID: l.ID, Status: store.Cancelled})
	})
	if _, lost := errors.AsType[*problem](err); lost { // the input is gone, which must not keep the results from their owner
		return nil
	}
	return err
}

func recordOf(unique string, line store.LineResult) record {
	r := record{ID: "batch_req_" + unique, CustomID: line.CustomID}
	switch f := line.Failure; {
	case line.Status == store.Succeeded:
		r.Response = &response{http.StatusOK, "req_" + unique, jsontext.Value(line.Output)}
	case f == nil:
		r.Error = &fault{"batch_cancelled", "the batch was cancelled before this request finished"}
	case f.Invalid:
		refusal := map[string]any{"message": f.Message, "type": "invalid_request_error", "param": nil, "code": f.Code}
		if f.Param != "" {
			refusal["param"] = f.Param
		}
		r.Response = &response{http.StatusBadRequest, "req_" + unique, map[string]any{"error": refusal}}
	default:
		r.Error = &fault{f.Code, f.Message}
	}
	return r
}
