package store

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"

	"github.com/gofrs/flock"
	"github.com/hashicorp/go-hclog"
	_ "modernc.org/sqlite" // the driver
)

const (
	sqliteReaders = 4
	busyTimeout   = "60000" // milliseconds
	// The endings that SQLite adds to the database's path for its log, and for the log's index.
	walSuffix, shmSuffix = "-wal", "-shm"
)

type sqlite struct {
	path    string
	lock    *flock.Flock
	opened  map[string]os.FileInfo // the files that hold the data, by path
	reserve reserve
	db      *sql.DB
	reads   sync.Map // text to *sql.Stmt

	tidying sync.Mutex // so that no page moves behind the back of wipeGaps

	turn   sync.Mutex // at the writer: of a transaction, or of tidy
	writer *sql.Conn
	writes map[string]*sql.Stmt
}

func openSQLite(ctx context.Context, dir string, log hclog.Logger) (_ *sqlite, err error) {
	if dir == "" {
		return nil, errors.New("the state needs a folder or a PostgreSQL address")
	}
	if dir, err = filepath.Abs(dir); err == nil {
		err = os.MkdirAll(dir, 0o700)
	}
	if err != nil {
		return nil, fmt.Errorf("make the state folder: %w", err)
	}
	if kind := networkFilesystem(dir); kind != "" {
		return nil, fmt.Errorf("the state folder %s is on a network filesystem (%s), where SQLite can lose data; "+
			"give --state a folder on a local disk, or use --db postgres://HOST/DATABASE", dir, kind)
	}
	e := &sqlite{path: filepath.Join(dir, "queue.db"), writes: map[string]*sql.Stmt{},
		lock: flock.New(filepath.Join(dir, "queue.lock"), flock.SetPermissions(0o600))}
	if locked, err := e.lock.TryLock(); err != nil {
		return nil, fmt.Errorf("lock the state folder: %w", err)
	} else if !locked {
		return nil, fmt.Errorf("another server is using the state folder %s; stop it, give --state another folder, "+
			"or share a queue with --db postgres://HOST/DATABASE", dir)
	}
	if err := e.connect(ctx, log); err != nil {
		return nil, errors.Join(fmt.Errorf("open %s: %w", e.path, err), e.close())
	}
	return e, nil
}

func (e *sqlite) connect(ctx context.Context, log hclog.Logger) error {
	// SQLite would make the file readable by all. Its log takes the mode of the file.
	file, err := os.OpenFile(e.path, os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return err
	}
	file.Close()
	if err := e.reserve.open(e.path + reserveSuffix); err != nil {
		return err
	}
	if e.reserve.check() != nil {
		e.reserve.release() // so that a server can start, and delete files
	}
	address := url.URL{Scheme: "file", Path: e.path, RawQuery: "mode=rw&_pragma=busy_timeout(" + busyTimeout + ")&_pragma=temp_store(MEMORY)"}
	if e.db, err = sql.Open("sqlite", address.String()); err != nil {
		return err
	}
	e.db.SetMaxOpenConns(1 + sqliteReaders)
	e.db.SetMaxIdleConns(sqliteReaders)
	if e.writer, err = e.db.Conn(ctx); err != nil {
		return err
	}
	var foreign bool
	err = e.writer.QueryRowContext(ctx, `SELECT COUNT(*) > 0 AND SUM(name = 'lockstep_schema') = 0 FROM sqlite_schema`).Scan(&foreign)
	if err != nil {
		return err
	} else if foreign {
		return errors.New("it is another program's database; give --state another folder")
	}
	if err := e.makePrivate(); err != nil {
		log.Warn("other users may be able to read the state", "error", err)
	}
	_, err = e.writer.ExecContext(ctx, `PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; PRAGMA cache_size = -32768;
		PRAGMA wal_autocheckpoint = 4096; PRAGMA journal_size_limit = 67108864`)
	if err != nil {
		return err
	}
	if err := e.makeShrinkable(ctx, log); err != nil {
		log.Warn("cannot compact the database, so it will not shrink; the next start tries again", "error", err)
	}
	// The log is made by the first statement that reads.
	if _, err := e.writer.ExecContext(ctx, `PRAGMA journal_mode = WAL; SELECT COUNT(*) FROM sqlite_schema`); err != nil {
		return err
	}
	e.opened = map[string]os.FileInfo{}
	for _, path := range []string{e.path, e.path + walSuffix} {
		if e.opened[path], err = os.Stat(path); err != nil {
			return err
		}
	}
	return nil
}

// makePrivate mends the modes of a state that was copied or restored.
func (e *sqlite) makePrivate() error {
	for _, suffix := range []string{"", walSuffix, shmSuffix} {
		if err := os.Chmod(e.path+suffix, 0o600); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// checkInPlace fails if the files have been removed or replaced. SQLite would go on with those
// that it has open, and no later server would find what it wrote.
func (e *sqlite) checkInPlace() error {
	for path, opened := range e.opened {
		if now, err := os.Stat(path); err != nil || !os.SameFile(now, opened) {
			return fmt.Errorf("%s has been removed or replaced since the server started; restart the server", path)
		}
	}
	return nil
}

func (e *sqlite) String() string { return e.path }

func (e *sqlite) close() (err error) {
	e.turn.Lock()
	defer e.turn.Unlock()
	for _, statement := range e.writes {
		statement.Close()
	}
	e.reserve.close()
	if e.writer != nil {
		err = e.writer.Close()
	}
	if e.db != nil {
		err = errors.Join(err, e.db.Close())
	}
	return errors.Join(err, e.lock.Unlock())
}

var listArgument = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`IN (\$\d+)`) })

func sqliteText(text string) string {
	text = listArgument().ReplaceAllString(text, "IN (SELECT value FROM json_each($1))")
	return strings.ReplaceAll(text, "$", "?")
}

func sqliteArgs(args []any) []any {
	for i, arg := range args {
		switch v := arg.(type) {
		case []int64:
			list, _ := json.Marshal(v)
			args[i] = string(list)
		case moment: // spares database/sql its reflection
			args[i] = int64(v)
		case state:
			args[i] = int64(v)
		}
	}
	return args
}

// sqliteQuery takes no context: the driver would start a goroutine for each statement to watch it.
func sqliteQuery(statement *sql.Stmt, args []any, each func(row) error) error {
	rows, err := statement.Query(sqliteArgs(args)...)
	if err != nil {
		return err
	}
	defer rows.Close()
	for rows.Next() {
		if err := each(rows); err != nil {
			return err
		}
	}
	return rows.Err()
}

func (e *sqlite) query(ctx context.Context, text string, args []any, each func(row) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := e.checkInPlace(); err != nil {
		return err
	}
	statement, ok := e.reads.Load(text)
	if !ok {
		prepared, err := e.db.PrepareContext(ctx, sqliteText(text))
		if err != nil {
			return err
		}
		if statement, ok = e.reads.LoadOrStore(text, prepared); ok {
			prepared.Close()
		}
	}
	return sqliteQuery(statement.(*sql.Stmt), args, each)
}

type sqliteTransaction struct {
	*sqlite
	err error // of the first exec that failed
}

func (e *sqlite) begin(context.Context) (transaction, error) {
	e.turn.Lock()
	t := &sqliteTransaction{sqlite: e}
	if t.exec("BEGIN IMMEDIATE"); t.err != nil {
		e.turn.Unlock()
	}
	return t, t.err
}

// prepare returns nil once the transaction has failed.
func (t *sqliteTransaction) prepare(text string) *sql.Stmt {
	if t.err == nil && t.writes[text] == nil {
		var statement *sql.Stmt
		if statement, t.err = t.writer.PrepareContext(context.Background(), sqliteText(text)); t.err == nil {
			t.writes[text] = statement
		}
	}
	if t.err != nil {
		return nil
	}
	return t.writes[text]
}

func (t *sqliteTransaction) exec(text string, args ...any) {
	if statement := t.prepare(text); statement != nil {
		_, t.err = statement.Exec(sqliteArgs(args)...)
	}
}

func (t *sqliteTransaction) query(_ context.Context, text string, args []any, each func(row) error) error {
	if statement := t.prepare(text); statement != nil {
		return sqliteQuery(statement, args, each)
	}
	return t.err
}

func (t *sqliteTransaction) flush(context.Context) error { return t.err }

func (t *sqliteTransaction) define(ctx context.Context, text string) error {
	if t.err == nil {
		_, t.err = t.writer.ExecContext(ctx, text)
	}
	return t.err
}

func (t *sqliteTransaction) end(_ context.Context, commit bool) error {
	defer t.turn.Unlock()
	if commit && t.err == nil {
		t.err = t.checkInPlace()
		if t.exec("COMMIT"); t.err == nil {
			return nil
		}
	}
	_, _ = t.writer.ExecContext(context.Background(), "ROLLBACK") // some errors have done so already
	return t.err
}
