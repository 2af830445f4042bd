package store

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

const (
	writeLock = "1819501424" // the advisory lock at which servers take turns
	// lockPatience is how long a server may hold that lock in silence before the others take it to be frozen.
	lockPatience     = "5s"
	lockNotAvailable = "55P03"
	connectTimeout   = 10 * time.Second
	// postgresReaders bounds a server's pool, which pgx would size by the host's cores.
	postgresReaders = 8
)

// Every statement has an index. Statistics lag far behind a queue that fills in seconds, so they get no say.
// A commit must be durable, but remote_apply is stricter still, and stays.
const postgresSettings = `SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_hashjoin = off;
	SET enable_mergejoin = off; SET enable_sort = off; SET jit = off; SET plan_cache_mode = force_generic_plan;
	SET lock_timeout = '` + lockPatience + `';
	SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') <> 'remote_apply'`

type postgres struct {
	name    string
	log     hclog.Logger
	readers *pgxpool.Pool
	config  *pgx.ConnConfig
	writer  *pgx.Conn // its own, so that reads cannot hold up leases; nil until needed
}

func openPostgres(ctx context.Context, address string, log hclog.Logger) (*postgres, error) {
	config, err := pgxpool.ParseConfig(address)
	if err != nil || !strings.HasPrefix(address, "postgres://") && !strings.HasPrefix(address, "postgresql://") {
		// The parser's message can quote the password.
		return nil, errors.New("the database address is not of the form postgres://USER@HOST:PORT/DATABASE?OPTIONS, or has an " +
			"option or certificate file that cannot be used; give the password in PGPASSWORD or ~/.pgpass")
	}
	if !strings.Contains(address, "pool_max_conns=") {
		config.MaxConns = postgresReaders
	}
	c := config.ConnConfig
	if c.ConnectTimeout == 0 {
		c.ConnectTimeout = connectTimeout
	}
	if c.RuntimeParams["application_name"] == "" {
		c.RuntimeParams["application_name"] = "lockstep"
	}
	e := &postgres{log: log, config: c,
		name: fmt.Sprintf("postgres://%s@%s/%s", c.User, net.JoinHostPort(c.Host, strconv.Itoa(int(c.Port))), c.Database)}
	if err := checkSessions(ctx, &c.Config); err != nil {
		return nil, fmt.Errorf("open %s: %w", e, err)
	}
	c.AfterConnect = func(ctx context.Context, conn *pgconn.PgConn) error { return conn.Exec(ctx, postgresSettings).Close() }
	e.readers, err = pgxpool.NewWithConfig(ctx, config)
	return e, err
}

// checkSessions fails behind a pooler that moves its clients from session to session. Our settings and prepared
// statements would go astray there. Such a pooler either gives two clients one session, or one client two.
func checkSessions(ctx context.Context, config *pgconn.Config) error {
	var sessions []string
	for range 2 {
		conn, err := pgconn.ConnectConfig(ctx, config)
		if err != nil {
			return err
		}
		defer conn.Close(ctx) // not before the other has been asked
		for range 2 {
			results, err := conn.Exec(ctx, `SELECT concat(inet_server_addr(), ' ', pg_backend_pid())`).ReadAll()
			if err != nil {
				return err
			}
			sessions = append(sessions, string(results[0].Rows[0][0]))
		}
	}
	if sessions[0] != sessions[1] || sessions[2] != sessions[3] || sessions[0] == sessions[2] {
		return errors.New("the address leads to a pooler in transaction mode; connect directly, or through a pooler in session mode")
	}
	return nil
}

func (e *postgres) String() string { return e.name }

// PostgreSQL looks after its own disk.
func (*postgres) checkRoom() error                 { return nil }
func (*postgres) makeRoom() bool                   { return false }
func (*postgres) tidy(context.Context, bool) error { return nil }

func (e *postgres) close() error {
	e.readers.Close()
	e.hangUp()
	return nil
}

// hangUp ends the writer's connection, and with it any transaction.
func (e *postgres) hangUp() {
	if e.writer != nil {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		e.writer.Close(ctx)
		e.writer = nil
	}
}

func postgresText(text string) string {
	if !strings.Contains(text, "IN $") {
		return text
	}
	return listArgument().ReplaceAllString(text, "= ANY($1)")
}

// postgresArgs makes text that PostgreSQL would refuse into text that matches nothing.
func postgresArgs(args []any) []any {
	for i, arg := range args {
		if text, ok := arg.(string); ok {
			args[i] = strings.ReplaceAll(strings.ToValidUTF8(text, "\uFFFD"), "\x00", "\uFFFD")
		}
	}
	return args
}

func eachRow(rows pgx.Rows, each func(row) error) error {
	defer rows.Close()
	for rows.Next() {
		if err := each(rows); err != nil {
			return err
		}
	}
	return rows.Err()
}

func (e *postgres) query(ctx context.Context, text string, args []any, each func(row) error) error {
	rows, err := e.readers.Query(ctx, postgresText(text), postgresArgs(args)...)
	if err != nil {
		return err
	}
	return eachRow(rows, each)
}

// begin tries again after finding its connection dead, or the lock held by a frozen server.
func (e *postgres) begin(ctx context.Context) (_ transaction, err error) {
	for range 3 {
		if e.writer == nil {
			if e.writer, err = pgx.ConnectConfig(ctx, e.config); err != nil {
				return nil, err
			}
		}
		_, err = e.writer.Exec(ctx, `BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(`+writeLock+`)`)
		if err == nil {
			return &postgresTransaction{postgres: e}, nil
		}
		e.hangUp()
		if cause, ok := errors.AsType[*pgconn.PgError](err); ok && cause.Code == lockNotAvailable {
			e.evict(ctx)
		}
	}
	return nil, err
}

// evict ends the connection of a server that holds the lock and has stopped sending statements. Its transaction rolls back.
func (e *postgres) evict(ctx context.Context) {
	ended, err := collect(ctx, e, column[bool], `SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
		WHERE locktype = 'advisory' AND classid = 0 AND objid = `+writeLock+` AND granted AND datname = current_database()
		AND wait_event_type = 'Client' AND state_change < clock_timestamp() - interval '`+lockPatience+`'`)
	if err != nil {
		e.log.Warn("another server holds the database's write lock, and cannot be disconnected", "error", err)
	} else if len(ended) > 0 {
		e.log.Warn("disconnected another server, which held the database's write lock and was silent for " + lockPatience)
	}
}

// postgresTransaction sends many statements in one round trip.
type postgresTransaction struct {
	*postgres
	batch pgx.Batch
}

func (t *postgresTransaction) exec(text string, args ...any) {
	t.batch.Queue(postgresText(text), postgresArgs(args)...)
}

func (t *postgresTransaction) query(ctx context.Context, text string, args []any, each func(row) error) error {
	t.batch.Queue(postgresText(text), postgresArgs(args)...).Query(func(rows pgx.Rows) error { return eachRow(rows, each) })
	return t.flush(ctx)
}

func (t *postgresTransaction) flush(ctx context.Context) error {
	batch := t.batch
	if t.batch = (pgx.Batch{}); batch.Len() == 0 {
		return nil
	}
	return t.writer.SendBatch(ctx, &batch).Close()
}

func (t *postgresTransaction) define(ctx context.Context, text string) error {
	if err := t.flush(ctx); err != nil {
		return err
	}
	_, err := t.writer.Exec(ctx, strings.NewReplacer("INTEGER", "BIGINT", "BLOB", "BYTEA").Replace(text))
	return err
}

func (t *postgresTransaction) end(ctx context.Context, commit bool) (err error) {
	if commit {
		_, err = t.writer.Exec(ctx, "COMMIT")
	}
	if !commit || err != nil {
		t.hangUp()
	}
	return err
}
