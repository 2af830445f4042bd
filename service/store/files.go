package store

import (
	"cmp"
	"context"
	"math"

	"lockstep/internal/blob"
)

// PurposeTask marks an upload that is an input of tasks. Prune deletes it once they are gone.
const PurposeTask = "task"

// ExpectFile comes before an upload's bytes are stored, so that Prune deletes them if AddFile never follows.
func (s *Store) ExpectFile(ctx context.Context, id string) error {
	return s.write(ctx, func(t *tx) error {
		t.exec(`INSERT INTO expected_files VALUES ($1, $2) ON CONFLICT (id) DO UPDATE SET since = $2`, id, t.now)
		t.exec(`DELETE FROM garbage WHERE name = $1`, File{ID: id}.Blob()) // an idempotency key can bring back a deleted file's id
		return nil
	})
}

// AddFile records a file whose bytes are in the data store already, and sets its Created.
func (s *Store) AddFile(ctx context.Context, f File) (File, error) {
	return written(ctx, s, func(t *tx) (File, error) {
		if err := t.checkNewFile(&f); err != nil {
			return f, err
		}
		return f, t.addFile(&f)
	})
}

func (t *tx) checkNewFile(f *File) error {
	same, err := files(t.ctx, t, `id = $1`, f.ID)
	if err != nil {
		return err
	} else if f.ID == "" || same != nil {
		return refuse(ErrConflict, "a new file cannot have the id %q", f.ID)
	}
	same, err = files(t.ctx, t, withKey, f.Key)
	if err == nil && same != nil {
		return refuse(ErrConflict, "the key belongs to the file %s", same[0].ID)
	}
	return err
}

func (t *tx) addFile(f *File) error {
	serial, err := t.serial()
	f.Created = t.now.time()
	t.exec(`INSERT INTO files VALUES ($1, $2, $3, $4, $5, $6, $7)`, serial, f.ID, []byte(f.Name), f.Purpose, f.Size, t.now, f.Key)
	t.exec(`DELETE FROM expected_files WHERE id = $1`, f.ID)
	return err
}

func files(ctx context.Context, q querier, where string, args ...any) ([]File, error) {
	return collect(ctx, q, func(r row, f *File) error {
		var name []byte
		var created moment
		err := r.Scan(&f.ID, &name, &f.Purpose, &f.Size, &created, &f.Key)
		f.Name, f.Created = string(name), created.time()
		return err
	}, `SELECT id, name, purpose, size, created, upload_key FROM files WHERE `+where, args...)
}

func file(ctx context.Context, q querier, id string) (File, error) {
	found, err := files(ctx, q, `id = $1`, id)
	if err != nil {
		return File{}, err
	} else if found == nil {
		return File{}, refuse(ErrNotFound, "there is no file %q", id)
	}
	return found[0], nil
}

// File returns the record of a file.
func (s *Store) File(ctx context.Context, id string) (File, error) { return file(ctx, s.engine, id) }

const withKey = `upload_key = $1 AND upload_key <> ''`

// KeyedFile returns the record of the file that has a Key.
func (s *Store) KeyedFile(ctx context.Context, key string) (File, error) {
	found, err := files(ctx, s.engine, withKey, key)
	if err != nil {
		return File{}, err
	} else if found == nil {
		return File{}, refuse(ErrNotFound, "no file has that key")
	}
	return found[0], nil
}

// Files lists the files that have a purpose, or all if it is empty.
func (s *Store) Files(ctx context.Context, purpose string, p Page) ([]File, error) {
	where, args, err := s.page(ctx, "files", p)
	if err != nil {
		return nil, err
	}
	return files(ctx, s.engine, `($3 = '' OR purpose = $3) AND `+where, append(args, purpose)...)
}

// page returns the end of a query of files or batches, and its two arguments.
func (s *Store) page(ctx context.Context, table string, p Page) (where string, args []any, err error) {
	var after int64
	if p.After != "" {
		err = s.engine.query(ctx, `SELECT COALESCE((SELECT serial FROM `+table+` WHERE id = $1), (SELECT serial FROM tombstones WHERE id = $1), 0)`,
			[]any{p.After}, into(&after))
		if err == nil && after == 0 {
			err = refuse(ErrNotFound, "cannot list the %s after %q, which is not one of them", table, p.After)
		}
	}
	limit := cmp.Or(p.Limit, math.MaxInt)
	if p.Ascending {
		return `serial > $1 ORDER BY serial LIMIT $2`, []any{after, limit}, err
	}
	return `serial < $1 ORDER BY serial DESC LIMIT $2`, []any{cmp.Or(after, math.MaxInt64), limit}, err
}

// DeleteFile deletes a file and its bytes, unless an unfinished task or batch needs them.
// The lines of the batches that read or wrote the file go too, as eraseSoon says. It works on a full disk.
func (s *Store) DeleteFile(ctx context.Context, id string, data blob.Store) error {
	var erasing []int64
	err := s.writeToFree(ctx, func(t *tx) error {
		if _, err := file(t.ctx, t, id); err != nil {
			return err
		}
		var user string
		err := t.query(t.ctx, `SELECT id FROM batches WHERE ended = 0 AND input_file = $1 UNION ALL
			SELECT 'task ' || t.id FROM task_files f JOIN tasks t ON t.id = f.task WHERE f.file = $1 AND t.ended = 0 LIMIT 1`, []any{id}, into(&user))
		if err != nil {
			return err
		} else if user != "" {
			return refuse(ErrConflict, "the file %s is an input of %s; wait for that to end, or cancel it", id, user)
		}
		t.deleteFile(id)
		erasing, err = collect(t.ctx, t, column[int64], `UPDATE batches SET erasure = `+sqlErasureBegun+`
			WHERE erasure < `+sqlErasureDone+` AND ended > 0 AND (input_file = $1 OR output_file = $1 OR error_file = $1) RETURNING serial`, id)
		return err
	})
	if err != nil {
		return err
	}
	ctx = context.WithoutCancel(ctx) // a caller that leaves still wants it gone
	if err := s.deleteData(ctx, data, File{ID: id}.Blob()); err != nil {
		s.options.Log.Warn("a deleted file's data stays until the next prune", "error", err)
	}
	if erasing != nil {
		s.eraseSoon()
	}
	return nil
}

func (t *tx) deleteFile(id string) {
	t.unlist("files", id)
	t.discard(File{ID: id}.Blob())
}

// unlist deletes a file's or a batch's row. Its tombstone lets a list that has reached it go on.
func (t *tx) unlist(table, id string) {
	t.exec(`DELETE FROM tombstones WHERE id = $1`, id)
	t.exec(`INSERT INTO tombstones SELECT id, serial, CAST($2 AS BIGINT) FROM `+table+` WHERE id = $1`, id, t.now)
	t.exec(`DELETE FROM `+table+` WHERE id = $1`, id)
}
