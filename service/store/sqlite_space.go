package store

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"

	"lockstep/internal/blob"
)

const (
	// sparePages is how many unused pages of 4 KiB the file may keep, so that steady work does not shrink and grow it.
	sparePages = 2048
	// shrinkStep is the pages that are given back in one turn at the writer.
	shrinkStep = 1024
	// On a disk with less than tightDiskBytes free, the log is emptied whenever it passes smallLogBytes.
	tightDiskBytes, smallLogBytes = 64 << 20, 1 << 20

	reserveSuffix = "-reserve"
	reserveBytes  = 1 << 20
	reserveStep   = 128 << 10 // enough for the deletion of a file's record
)

// makeShrinkable rewrites a database that cannot give pages back, as one of schema 1 cannot.
// That also wipes the rows that were deleted from it.
func (e *sqlite) makeShrinkable(ctx context.Context, log hclog.Logger) error {
	const incremental = 2
	var mode, pages int
	err := e.writer.QueryRowContext(ctx, `SELECT * FROM pragma_auto_vacuum, pragma_page_count`).Scan(&mode, &pages)
	if err != nil || mode == incremental {
		return err
	}
	if pages == 0 {
		_, err = e.writer.ExecContext(ctx, `PRAGMA auto_vacuum = INCREMENTAL`)
		return err
	}
	log.Info("compacting the database, which is needed only once", "database", e.path)
	// The copy that VACUUM makes may not fit in memory.
	_, err = e.writer.ExecContext(ctx, `PRAGMA auto_vacuum = INCREMENTAL; PRAGMA temp_store = FILE; VACUUM`)
	_, err2 := e.writer.ExecContext(ctx, `PRAGMA temp_store = MEMORY`)
	return errors.Join(err, err2, e.emptyLog())
}

func (e *sqlite) tidy(ctx context.Context, scrub bool) error {
	e.tidying.Lock()
	defer e.tidying.Unlock()
	if scrub {
		if err := e.wipeGaps(ctx); err != nil {
			return err
		}
	}
	unused, err := e.unusedPages(ctx)
	if err != nil || unused <= sparePages && !scrub && !e.logIsInTheWay() {
		return err
	}
	for ; unused > 0 && ctx.Err() == nil && err == nil; unused -= shrinkStep {
		err = e.shrink()
	}
	return errors.Join(err, e.emptyLog())
}

// logIsInTheWay reports whether the log, which SQLite keeps at its largest size, takes room that the disk is short of.
func (e *sqlite) logIsInTheWay() bool {
	log, err := os.Stat(e.path + walSuffix)
	return err == nil && log.Size() > smallLogBytes && blob.FreeBytes(filepath.Dir(e.path)) < tightDiskBytes
}

// unusedPages counts the pages that shrink can give back.
func (e *sqlite) unusedPages(ctx context.Context) (pages int, err error) {
	err = e.query(ctx, `SELECT freelist_count FROM pragma_freelist_count, pragma_auto_vacuum WHERE auto_vacuum > 0`, nil, into(&pages))
	return pages, err
}

func (e *sqlite) shrink() error {
	e.turn.Lock()
	defer e.turn.Unlock()
	rows, err := e.writer.QueryContext(context.Background(), fmt.Sprintf(`PRAGMA incremental_vacuum(%d)`, shrinkStep))
	if err != nil {
		return err
	}
	defer rows.Close()
	for rows.Next() { // each row is a page
	}
	return rows.Err()
}

// emptyLog moves the log, which holds old copies of pages, into the database. Only then does that shrink.
func (e *sqlite) emptyLog() error {
	e.turn.Lock()
	defer e.turn.Unlock()
	ctx := context.Background()
	if err := e.checkRoomToGrow(ctx); err != nil {
		return err
	}
	// Another program may read for hours, as a backup does, and writes wait while this does.
	if _, err := e.writer.ExecContext(ctx, `PRAGMA busy_timeout = 500`); err != nil {
		return err
	}
	var busy bool
	err := e.writer.QueryRowContext(ctx, `PRAGMA wal_checkpoint(TRUNCATE)`).Scan(&busy, new(int), new(int))
	if err == nil && busy {
		err = errors.New("a reader keeps the database's log from being emptied")
	}
	_, err2 := e.writer.ExecContext(ctx, `PRAGMA busy_timeout = `+busyTimeout)
	return errors.Join(err, err2)
}

// checkRoomToGrow fails unless the database's file can take the new pages in the log.
// A move that stopped half way would free nothing, and leave no room for any write.
func (e *sqlite) checkRoomToGrow(ctx context.Context) error {
	var size int64
	if err := e.writer.QueryRowContext(ctx, `SELECT page_count * page_size FROM pragma_page_count, pragma_page_size`).Scan(&size); err != nil {
		return err
	}
	file, err := os.Stat(e.path)
	if err == nil && size > file.Size() && uint64(size-file.Size()) > blob.FreeBytes(filepath.Dir(e.path)) {
		return errors.New("the disk has no room to move the database's log into it")
	}
	return err
}

func (e *sqlite) checkRoom() error { return e.reserve.check() }

func (e *sqlite) makeRoom() bool {
	if e.checkInPlace() != nil {
		return false
	}
	_ = e.emptyLog() // which fails if the database has to grow
	return e.reserve.release()
}

// reserve is a file that only takes up space. A deletion has to be logged before
// it frees anything, so on a full disk it could never begin without one.
type reserve struct {
	mu   sync.Mutex
	file *os.File
	size int64
}

func (r *reserve) open(path string) (err error) {
	if r.file, err = os.OpenFile(path, os.O_CREATE|os.O_RDWR|unix.O_NOFOLLOW, 0o600); err != nil {
		return err
	}
	info, err := r.file.Stat()
	if err == nil {
		r.size = info.Size()
	}
	return err
}

func (r *reserve) close() { r.file.Close() }

// check fails if the disk is full, and otherwise refills the reserve.
func (r *reserve) check() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := blob.CheckRoom(filepath.Dir(r.file.Name())); err != nil {
		return err
	}
	// This fails under a quota that is used up, and on a filesystem that cannot set space aside.
	if r.size < reserveBytes && unix.Fallocate(int(r.file.Fd()), 0, 0, reserveBytes) == nil {
		r.size = reserveBytes
	}
	return nil
}

// release gives up a part of the reserve, so that other writes cannot use up all of it. It reports whether there was any.
func (r *reserve) release() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.size == 0 {
		return false
	}
	r.size = max(r.size-reserveStep, 0)
	return r.file.Truncate(r.size) == nil
}
