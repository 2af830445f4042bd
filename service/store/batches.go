package store

import (
	"context"
	"encoding/json"
)

type batchRow struct {
	Batch
	serial int64
}

func batches(ctx context.Context, q querier, where string, args ...any) ([]batchRow, error) {
	sum := func(column string) string {
		return `, (SELECT CAST(COALESCE(SUM(` + column + `), 0) AS BIGINT) FROM lanes WHERE batch = b.id)`
	}
	return collect(ctx, q, func(r row, b *batchRow) error {
		var created, started, cancelling, ended moment
		err := r.Scan(&b.serial, &b.ID, &b.InputFile, &b.Priority, (*string)(&b.Status), &b.Total, &b.Ingested, &b.OutputFile, &b.ErrorFile,
			&created, &started, &cancelling, &ended, (*[]byte)(&b.Info), (*[]byte)(&b.Errors), &b.Succeeded, &b.Failed, &b.Cancelled)
		b.Created, b.Started, b.Cancelling, b.Ended = created.time(), started.time(), cancelling.time(), ended.time()
		if b.Status == BatchInProgress && b.Succeeded+b.Failed == b.Total {
			b.Status = BatchFinalizing
		}
		b.Settled = b.Status == BatchFinalizing || b.Status == BatchCancelling
		return err
	}, `SELECT serial, id, input_file, priority, status, total, ingested, output_file, error_file, created, started, cancelling, ended,
		info, errors`+sum("succeeded")+sum("failed")+sum("cancelled")+` FROM batches b WHERE `+where, args...)
}

func batch(ctx context.Context, q querier, id string) (batchRow, error) {
	found, err := batches(ctx, q, `id = $1`, id)
	if err != nil {
		return batchRow{}, err
	} else if found == nil {
		return batchRow{}, refuse(ErrNotFound, "there is no batch %q", id)
	}
	return found[0], nil
}

func (s *Store) batches(ctx context.Context, where string, args ...any) ([]Batch, error) {
	rows, err := batches(ctx, s.engine, where, args...)
	all := make([]Batch, len(rows))
	for i := range rows {
		all[i] = rows[i].Batch
	}
	return all, err
}

// Batch returns a batch with its counts.
func (s *Store) Batch(ctx context.Context, id string) (Batch, error) {
	b, err := batch(ctx, s.engine, id)
	return b.Batch, err
}

// Batches lists batches.
func (s *Store) Batches(ctx context.Context, p Page) ([]Batch, error) {
	where, args, err := s.page(ctx, "batches", p)
	if err != nil {
		return nil, err
	}
	return s.batches(ctx, where, args...)
}

// OpenBatches lists the batches that have not ended, oldest first. Any server may carry any of them on.
func (s *Store) OpenBatches(ctx context.Context) ([]Batch, error) {
	return s.batches(ctx, `ended = 0 ORDER BY serial`)
}

// CreateBatch records a batch with b's ID, InputFile, Priority and Info. StartBatch or FailBatch comes next.
func (s *Store) CreateBatch(ctx context.Context, b Batch) (Batch, error) {
	if err := checkPriority(b.Priority); err != nil {
		return Batch{}, err
	}
	return written(ctx, s, func(t *tx) (Batch, error) {
		if _, err := file(t.ctx, t, b.InputFile); err != nil {
			return b, err
		}
		var open, same int
		err := t.query(t.ctx, `SELECT (SELECT COUNT(*) FROM batches WHERE ended = 0), (SELECT COUNT(*) FROM batches WHERE id = $1)`,
			[]any{b.ID}, into(&open, &same))
		switch limit := s.options.MaxBatches; {
		case err != nil:
			return b, err
		case b.ID == "" || same > 0:
			return b, refuse(ErrConflict, "a new batch cannot have the id %q", b.ID)
		case limit > 0 && open >= limit:
			return b, refuse(ErrFull, "%d batches are unfinished, which is the limit; try again later", open)
		}
		serial, err := t.serial()
		t.exec(`INSERT INTO batches (serial, id, input_file, priority, status, created, info) VALUES ($1, $2, $3, $4, $5, $6, $7)`,
			serial, b.ID, b.InputFile, b.Priority, string(BatchValidating), t.now, []byte(b.Info))
		t.news.Batches = include(t.news.Batches, b.ID)
		return Batch{ID: b.ID, InputFile: b.InputFile, Priority: b.Priority, Info: b.Info, Status: BatchValidating, Created: t.now.time()}, err
	})
}

// change runs fn on a batch as it stands, with the counts of this transaction.
func (s *Store) change(ctx context.Context, id string, fn func(*tx, batchRow) error) error {
	return s.write(ctx, func(t *tx) error {
		t.saveLanes()
		b, err := batch(t.ctx, t, id)
		if err != nil {
			return err
		}
		return fn(t, b)
	})
}

func (b batchRow) cannot(what string) error {
	return refuse(ErrConflict, "batch %s cannot %s: its status is %s", b.ID, what, b.Status)
}

// StartBatch says that the input is good, and how many lines Ingest will bring. It may be repeated.
func (s *Store) StartBatch(ctx context.Context, id string, total int) error {
	return s.change(ctx, id, func(t *tx, b batchRow) error {
		switch {
		case b.Status == BatchValidating:
			t.exec(`UPDATE batches SET status = $2, total = $3, started = $4 WHERE id = $1`, id, string(BatchInProgress), total, t.now)
			t.news.Batches = include(t.news.Batches, id)
		case b.Status != BatchInProgress && b.Status != BatchFinalizing || b.Total != total:
			return b.cannot("start")
		}
		return nil
	})
}

// FailBatch ends a batch whose input is bad or cannot be read, and cancels any lines that it has.
func (s *Store) FailBatch(ctx context.Context, id string, errors json.RawMessage) error {
	return s.change(ctx, id, func(t *tx, b batchRow) error {
		if !b.Ended.IsZero() {
			return b.cannot("fail")
		}
		t.exec(`UPDATE batches SET status = $2, errors = $3, ended = $4 WHERE id = $1`, id, string(BatchFailed), []byte(errors), t.now)
		return t.cancelLines(id)
	})
}

// CancelBatch stops a batch at once, however many lines it has, and leaves it Settled. It may be repeated.
func (s *Store) CancelBatch(ctx context.Context, id string) error {
	return s.change(ctx, id, func(t *tx, b batchRow) error {
		switch b.Status {
		case BatchCancelling, BatchCancelled:
			return nil
		case BatchValidating, BatchInProgress:
			t.exec(`UPDATE batches SET status = $2, cancelling = $3 WHERE id = $1`, id, string(BatchCancelling), t.now)
			return t.cancelLines(id)
		}
		return b.cannot("be cancelled")
	})
}

// cancelLines rewrites only the lines that are running. A lane that counts no work is never
// claimed from, so the queued ones need only move in its counts.
func (t *tx) cancelLines(batch string) error {
	t.news.Batches = include(t.news.Batches, batch)
	if err := t.loadLanes(); err != nil {
		return err
	}
	var lanes []int64
	for _, l := range t.lanes {
		if l.batch == batch {
			lanes = append(lanes, l.id)
			t.news.CancelledLines += l.queued()
			l.count(cancelled, l.queued())
			l.counts[ready], l.counts[suspect] = 0, 0
		}
	}
	leases, err := t.subtasks(`worker > '' AND state = `+sqlRunning+` AND lane IN $1`, lanes)
	if err != nil {
		return err
	}
	t.news.CancelledLines += len(leases)
	for i := range leases {
		t.cancel(&leases[i])
	}
	return nil
}

// FinishBatch ends a Settled batch, and adds its files, either of which may be nil. Of several calls, one succeeds.
func (s *Store) FinishBatch(ctx context.Context, id string, output, errors *File) error {
	return s.change(ctx, id, func(t *tx, b batchRow) error {
		if !b.Settled {
			return b.cannot("finish")
		}
		files, ids := [...]*File{output, errors}, [2]string{}
		for _, step := range []func(*File) error{t.checkNewFile, t.addFile} {
			for i, f := range files {
				if f == nil {
					continue
				}
				if err := step(f); err != nil {
					return err
				}
				ids[i] = f.ID
			}
		}
		status := BatchCompleted
		if b.Status == BatchCancelling {
			status = BatchCancelled
		}
		t.exec(`UPDATE batches SET status = $2, output_file = $3, error_file = $4, ended = $5 WHERE id = $1`, id, string(status), ids[0], ids[1], t.now)
		return nil
	})
}
