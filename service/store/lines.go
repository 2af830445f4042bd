package store

import (
	"context"
	"errors"
	"iter"

	"lockstep/service/pipeline"
)

// maxPageBytes bounds the outputs that Results holds at once.
const maxPageBytes = 8 << 20

// Ingest queues lines of a started batch, of which lines[0] has the index from, and returns how many it has
// now. It skips those that it has already, so that any server can go on from where another was killed.
func (s *Store) Ingest(ctx context.Context, id string, from int, lines []Line) (ingested int, err error) {
	tasks := make([]newTask, len(lines))
	definitions := map[pipeline.Runner]*definition{}
	for i, line := range lines {
		if definitions[line.Runner] == nil {
			if definitions[line.Runner], err = define(pipeline.Single(line.Runner)); err != nil {
				return 0, err
			}
		}
		tasks[i] = newTask{definition: definitions[line.Runner], batch: id, label: []byte(line.CustomID), params: line.Payload, turn: line.Turn}
	}
	err = s.change(ctx, id, func(t *tx, b batchRow) error {
		switch end := from + len(lines); {
		case b.Status != BatchInProgress && b.Status != BatchFinalizing:
			return b.cannot("take lines")
		case from < 0 || from > b.Ingested || end > b.Total:
			return refuse(ErrInvalid, "batch %s has %d of its %d lines, so lines %d to %d cannot come next", id, b.Ingested, b.Total, from+1, end)
		default:
			ingested = max(b.Ingested, end)
		}
		fresh := tasks[min(b.Ingested-from, len(tasks)):]
		for i := range fresh {
			fresh[i].batchSerial, fresh[i].priority, fresh[i].created = b.serial, b.Priority, momentOf(b.Created)
		}
		t.exec(`UPDATE batches SET ingested = $2 WHERE id = $1`, id, ingested)
		return t.insert(fresh)
	})
	if err != nil {
		return 0, err
	}
	return ingested, nil
}

// Results gives the ingested lines of a batch in input order, reading a page at a time. An error ends it.
// That is ErrConflict if the lines have been erased, even in part.
func (s *Store) Results(ctx context.Context, id string) iter.Seq2[LineResult, error] {
	return func(yield func(LineResult, error) bool) {
		b, err := batch(ctx, s.engine, id)
		// The first page is short, and each is sized by the last, since PostgreSQL sends all that is asked for.
		for after, limit := int64(0), 16; err == nil; {
			var page []LineResult
			page, err = s.results(ctx, b, after, limit)
			if err == nil && page == nil {
				// Else a slow server would write a short output over the whole one of the server that finished the batch.
				if err = s.checkNotErased(ctx, b); err == nil {
					return
				}
			}
			for _, line := range page {
				if !yield(line, nil) {
					return
				}
				after = line.Task
			}
			limit = min(2*len(page), chunk)
		}
		yield(LineResult{}, err)
	}
}

const selectResults = `SELECT t.id, t.label, s.state, s.failure, s.output FROM tasks t LEFT JOIN subtasks s ON s.id = t.id * 64
	WHERE t.batch = $1 AND t.id > $2 ORDER BY t.id LIMIT $3`

func (s *Store) results(ctx context.Context, b batchRow, after int64, limit int) (page []LineResult, err error) {
	stopped, size := !b.Cancelling.IsZero() || b.Status == BatchFailed, 0
	err = s.engine.query(ctx, selectResults, []any{b.serial, after, limit}, func(r row) error {
		var line LineResult
		var label, failure []byte
		var at state
		err := r.Scan(&line.Task, &label, (*int64)(&at), &failure, &line.Output)
		if err == nil && at == failed {
			line.Failure, err = decodeFailure(failure)
		}
		if stopped && at <= running {
			at = cancelled
		}
		line.CustomID, line.Status = string(label), at.status()
		page = append(page, line)
		if size += len(line.Output); size >= maxPageBytes && err == nil {
			return errEnough
		}
		return err
	})
	if err != nil && !errors.Is(err, errEnough) {
		return nil, err
	}
	return page, nil
}
