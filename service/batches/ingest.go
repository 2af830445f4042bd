package batches

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"github.com/dustin/go-humanize"
	"github.com/tidwall/gjson"

	"lockstep/internal/excerpt"
	"lockstep/internal/permanent"
	"lockstep/runner"
	"lockstep/service/pipeline"
	"lockstep/service/store"
	"lockstep/source/batchfile"
	"lockstep/text/openai"
)

const (
	mostProblems = 100 // that a failed batch lists
	// Lines are queued this many at a time.
	chunkLines = 1000
	chunkBytes = 4 << 20
)

// problem is an entry in the errors of a failed batch.
type problem struct {
	Code    string  `json:"code"`
	Message string  `json:"message"`
	Param   *string `json:"param"`
	Line    *int64  `json:"line"`
}

func (p *problem) Error() string { return p.Message }

// ingest checks all of a batch's input, unless that has been done, and then queues the lines that are not yet queued.
func (d *Driver) ingest(ctx context.Context, b store.Batch) (err error) {
	var problems []*problem
	var plan planner
	if b.Status == store.BatchValidating {
		b.Total, problems, err = d.validate(ctx, b, &plan)
		if err == nil && problems == nil {
			err = d.Store.StartBatch(ctx, b.ID, b.Total)
		}
	} else {
		err = d.replan(ctx, b, &plan)
	}
	if err == nil && problems == nil {
		err = d.queue(ctx, b, plan.finish())
	}
	if p, ok := errors.AsType[*problem](err); ok {
		problems = append(problems, p)
	} else if problems == nil {
		return err
	}
	list, _ := json.Marshal(map[string]any{"object": "list", "data": problems}) // of strings and numbers
	if err = d.Store.FailBatch(ctx, b.ID, list); err == nil {
		d.Log.Info("a batch has failed", "batch", b.ID, "code", problems[0].Code)
	}
	return err
}

// read shows each line of a batch's input to visit. A fault of the whole file is a *problem.
func (d *Driver) read(ctx context.Context, b store.Batch, visit func(batchfile.Line) error) error {
	input, _, err := d.Data.Get(ctx, store.File{ID: b.InputFile}.Blob())
	if errors.Is(err, fs.ErrNotExist) {
		return &problem{Code: "file_not_found", Message: "the input file's bytes are not in the data store; all servers of a database need the same --data"}
	} else if err != nil {
		return err
	}
	defer input.Close()
	var maxBytes int64 // once a batch has been accepted, a lower limit does not fail it
	if b.Status == store.BatchValidating {
		maxBytes = d.MaxBytes
	}
	switch err = batchfile.ReadAtMost(ctx, "the input file", input, false, maxBytes, visit); {
	case errors.Is(err, batchfile.ErrTooLarge):
		return &problem{Code: "file_too_large", Message: fmt.Sprintf("the file unpacks to more than %s; split it", humanize.IBytes(uint64(maxBytes)))}
	case errors.Is(err, permanent.ErrUsage):
		return &problem{Code: "invalid_file", Message: err.Error()}
	}
	return err
}

// validate counts and checks the lines, and shows them to plan.
func (d *Driver) validate(ctx context.Context, b store.Batch, plan *planner) (total int, problems []*problem, err error) {
	info := InfoOf(b)
	err = d.read(ctx, b, func(l batchfile.Line) error {
		if total++; total > d.MaxLines {
			return &problem{Code: "too_many_requests", Message: fmt.Sprintf("the file has more than the limit of %d requests; split it", d.MaxLines)}
		}
		plan.add(l)
		if _, f := info.route(l); f != nil && len(problems) < mostProblems {
			p := &problem{Code: f.Code, Message: f.Message, Line: &l.Number}
			if problems = append(problems, p); f.Param != "" {
				p.Param = &f.Param
			}
		}
		return nil
	})
	if p, ok := errors.AsType[*problem](err); ok { // the fault of the file says more than those of its lines
		return 0, slices.Insert(problems, 0, p), nil
	} else if err != nil {
		return 0, nil, err
	}
	return total, problems, nil
}

// replan shows plan the lines of a batch that was validated before, perhaps by another server.
func (d *Driver) replan(ctx context.Context, b store.Batch, plan *planner) error {
	read := 0
	err := d.read(ctx, b, func(l batchfile.Line) error {
		if read++; read > b.Total {
			return changed()
		}
		plan.add(l)
		return nil
	})
	if err == nil && read < b.Total {
		return changed()
	}
	return err
}

// route gives the model of a line, or says why it cannot be in the batch.
func (i Info) route(l batchfile.Line) (string, *runner.Failure) {
	if l.Failure != nil {
		return "", l.Failure
	}
	if url := gjson.GetBytes(l.Payload, "url").Str; openai.Endpoint(url) != i.Endpoint {
		return "", openai.Refuse("mismatched_url", "url", "the url %s is not the batch's endpoint, %s; make a batch for each endpoint", excerpt.Quote(url), i.Endpoint)
	}
	return i.Models.Choose(gjson.GetBytes(l.Payload, "body.model").Str)
}

// queue ingests the lines that the store lacks. turns has an entry for each of the batch's lines.
func (d *Driver) queue(ctx context.Context, b store.Batch, turns []int32) error {
	info, read, size := InfoOf(b), 0, 0
	var chunk []store.Line
	err := d.read(ctx, b, func(l batchfile.Line) (err error) {
		if read++; read <= b.Ingested {
			return nil
		}
		model, failure := info.route(l)
		if failure != nil || read > b.Total {
			return changed()
		}
		chunk = append(chunk, store.Line{CustomID: l.ID, Runner: pipeline.Model(model), Payload: labelled(l), Turn: int(turns[read-1])})
		size += len(l.Payload)
		if len(chunk) == chunkLines || size >= chunkBytes || read == b.Total {
			b.Ingested, err = d.Store.Ingest(ctx, b.ID, read-len(chunk), chunk)
			chunk, size = nil, 0
		}
		return err
	})
	if err == nil && read < b.Total {
		return changed()
	}
	return err
}

func changed() error {
	return &problem{Code: "file_changed", Message: "the input file has changed in the data store since it was checked"}
}

// labelled is a line's payload with its custom_id, which seeds it as in `run`. A bare line's payload has none.
func labelled(l batchfile.Line) []byte {
	if gjson.GetBytes(l.Payload, "custom_id").Exists() {
		return l.Payload
	}
	id, _ := json.Marshal(l.ID) // a string
	return slices.Concat([]byte(`{"custom_id":`), id, []byte(","), l.Payload[1:])
}
