package store

import (
	"context"
	"time"
)

// A batch's lines are a second copy of what its files hold, and nothing reads them once it has ended. They are
// erased when any of those files is deleted, or when the batch is pruned. The commit that decides it sets
// the batch's erasure, so that any server can finish the work.

// The values of a batch's erasure.
const (
	erasureNone = iota
	erasureBegun
	erasureDone
)

// erasePatience is how long a deletion waits for its lines to be erased.
const erasePatience = 5 * time.Second

// eraseSoon has tidyAll call eraseLines, and waits for that unless it takes long. Calls that wait share one erasure.
func (s *Store) eraseSoon() {
	s.erasers.Lock()
	if s.erased == nil {
		s.erased = make(chan struct{})
	}
	erased := s.erased
	s.erasers.Unlock()
	s.erasureDue.Raise()
	select {
	case <-erased:
	case <-time.After(erasePatience):
	}
}

// eraseNow answers the calls of eraseSoon so far.
func (s *Store) eraseNow(ctx context.Context) {
	s.erasers.Lock()
	erased := s.erased
	s.erased = nil
	s.erasers.Unlock()
	if erased == nil {
		return
	}
	defer close(erased)
	if _, err := s.eraseLines(ctx); err != nil && ctx.Err() == nil {
		s.options.Log.Warn("the lines of a deleted file's batches stay until the next prune", "error", err)
	}
}

// eraseLines deletes the lines of the batches whose erasure has begun, and returns how many there were.
func (s *Store) eraseLines(ctx context.Context) (deleted int, err error) {
	serials, err := collect(ctx, s.engine, column[int64], `SELECT serial FROM batches WHERE erasure = `+sqlErasureBegun)
	if err != nil || serials == nil {
		return 0, err
	}
	for _, serial := range serials {
		for more := true; more; {
			var n int
			err := s.deleteSome(ctx, func(t *tx, budget int) (err error) {
				n, err = t.eraseSome(serial, budget)
				return err
			})
			if err != nil {
				return deleted, err
			}
			deleted, more = deleted+n, n > 0
		}
	}
	if err := s.engine.tidy(ctx, true); err != nil {
		return deleted, err
	}
	return deleted, s.writeToFree(ctx, func(t *tx) error {
		t.exec(`UPDATE batches SET erasure = `+sqlErasureDone+` WHERE serial IN $1`, serials)
		return nil
	})
}

func (t *tx) eraseSome(batch int64, budget int) (int, error) {
	var tasks []int64
	err := t.query(t.ctx, `SELECT id, `+taskBytes+` FROM tasks t WHERE batch = $1 LIMIT $2`, []any{batch, chunk}, func(r row) error {
		var id int64
		var size int
		err := r.Scan(&id, &size)
		if budget > 0 {
			tasks = append(tasks, id)
			budget -= size + rowBytes
		}
		return err
	})
	t.deletePlain(tasks)
	return len(tasks), err
}

func (s *Store) checkNotErased(ctx context.Context, b batchRow) error {
	var whole int
	err := s.engine.query(ctx, `SELECT 1 FROM batches WHERE serial = $1 AND erasure = `+sqlErasureNone, []any{b.serial}, into(&whole))
	if err == nil && whole == 0 {
		return refuse(ErrConflict, "batch %s has ended, and its lines have been deleted", b.ID)
	}
	return err
}
